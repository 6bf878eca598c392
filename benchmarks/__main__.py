"""`python -m benchmarks`: the loader's tables, then the allocator's."""

import click

from benchmarks import loader, memory


@click.command(help="Run benchmarks.loader and benchmarks.memory with their defaults.")
@click.option("--chart", type=click.Path(dir_okay=False), help="Draw the speeds into this file.")
@click.pass_context
def main(context, chart):
    context.invoke(loader.main, chart=chart)
    context.invoke(memory.main)


if __name__ == "__main__":
    main()
