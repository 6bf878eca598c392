"""Time training steps and driver calls on a GPU, and write one Markdown table.

The exit status is 1 if any row failed or was not reached; the table is written all the same.
"""

import time
from functools import partial
from pathlib import Path

import click

from benchmarks.gpu import plan
from benchmarks.gpu.driver import RealGpu
from benchmarks.gpu.stand_in import StandInGpu
from benchmarks.gpu.table import Result, Row, markdown


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), default="build/bench-gpu.md"
)
@click.option("-k", "--only", default="", help="Run only the rows whose name contains this text.")
@click.option("--budget", type=click.FloatRange(min=1), default=450, help="Seconds for everything.")
@click.option("--tiny", is_flag=True, help="Rehearse at a tiny size on fakes, without a GPU.")
def main(output: Path, only: str, budget: float, tiny: bool) -> None:
    deadline = time.monotonic() + budget
    rows = [
        *plan.driver_rows(StandInGpu if tiny else RealGpu),
        *plan.training_rows((2,) if tiny else (4, 12), tiny),
    ]
    if not (rows := [row for row in rows if only in row.name]):
        raise click.UsageError(f"No row's name contains {only!r}. Try 'ResNet-50' or 'fence'.")
    environments = {}
    if tiny:
        from tests.backends.rigs import environment  # builds the stand-in driver

        environments[plan.DRIVER] = environment("cuda")

    output.parent.mkdir(parents=True, exist_ok=True)
    about = Row("machine", "", "", partial(plan.in_training, "machine", tiny), "machine")
    [(_, machine)] = plan.run([about], deadline, {})
    if machine.value is None:
        raise click.ClickException(machine.note)
    results: dict[str, Result] = {}
    for row, result in plan.run(rows, deadline, environments):
        results[row.name] = result
        figure = "" if result.value is None else f"{result.value:.4g} {row.unit}"
        elapsed = budget - (deadline - time.monotonic())
        click.echo(f"{elapsed:4.0f} s  {row.name}: {figure} {result.note}", err=True)
        # After every row, so that even a run that is killed leaves its table.
        output.write_text(markdown(machine.note, rows, results), encoding="utf-8")
    click.echo(markdown(machine.note, rows, results))
    if missing := sum(results.get(row.name, Result()).value is None for row in rows):
        raise click.ClickException(f"{missing} of {len(rows)} rows have no figure; see {output}.")


if __name__ == "__main__":
    main()
