"""Run the benchmarks one after another, and keep their results for `make bench-docs`."""

import json
import sys
import time
from pathlib import Path

import click

from benchmarks.quiet import DISTURBED, run_watched

PARTS = ("pipelines", "images", "waiting", "options", "loader", "overhead", "memory", "ray")
ON_REQUEST = ("scale", "advice")


@click.command(help=f"{__doc__} The default is: {' '.join(PARTS)}.")
@click.argument("parts", nargs=-1, type=click.Choice(PARTS + ON_REQUEST))
@click.option("-r", "--rounds", type=click.IntRange(min=1), help="In place of each part's default.")
@click.option("--results", type=click.Path(file_okay=False, path_type=Path), default="build/bench")
@click.option("--vision-python", default=sys.executable, help="One that has torchvision.")
@click.option("--chart", type=click.Path(dir_okay=False), help="Draw the loader's part here.")
def main(parts, rounds, results, vision_python, chart):
    results.mkdir(parents=True, exist_ok=True)
    failed = []
    for part in parts or PARTS:
        path = results / f"{part}.json"
        began = time.monotonic()
        path.unlink(missing_ok=True)  # so that an earlier run's figures never pass for this one's
        python = vision_python if part in ("pipelines", "images", "ray") else sys.executable
        command = [python, "-m", f"benchmarks.{part}", "--json", path]
        command += ["--rounds", str(rounds)] if rounds else []
        command += ["--chart", chart] if chart and part == "loader" else []
        status, others = run_watched(command)
        if status:
            failed.append(part)
        else:
            path.write_text(json.dumps(json.loads(path.read_text()) | {"others": others}))
        verdict = " That is TOO MUCH to publish." if others > DISTURBED else ""
        click.echo(
            f"benchmarks.{part} took {time.monotonic() - began:.0f} s. "
            f"Other programs used {others:.1%} of the cores.{verdict}\n"
        )
    if failed:
        raise click.ClickException(f"These parts failed, for the reasons above: {' '.join(failed)}")


if __name__ == "__main__":
    main()
