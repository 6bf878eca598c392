"""The options of `pinlane tune`, and its printed report."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from pinlane.errors import PinlaneError
from pinlane.system.sizes import parse_limit

if TYPE_CHECKING:
    from pinlane.compute.tunable import TunedGemm

_FILE = click.Path(dir_okay=False, path_type=Path)


def _speed_up(entry: "TunedGemm") -> str:
    if entry.default_ms and entry.time_ms:
        return f"{entry.default_ms / entry.time_ms:.2f}x"
    return "kept" if entry.reused else ""


def _show(report: list["TunedGemm"]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("GEMM", overflow="fold")
    table.add_column("kernel", overflow="fold")
    table.add_column("ms", justify="right", no_wrap=True)
    table.add_column("speed-up", justify="right", no_wrap=True)
    for entry in report:
        time_ms = "" if entry.time_ms is None else f"{entry.time_ms:.4g}"
        name = f"{entry.op} {entry.params}"
        table.add_row(name, entry.solution or "skipped", time_ms, _speed_up(entry))
    Console(markup=False, highlight=False).print(table)
    for entry in report:
        if entry.skipped:
            click.echo(f"Skipped {entry.op},{entry.params}: {entry.skipped}")
        for reason in entry.rejected:
            click.echo(f"Rejected for {entry.op},{entry.params}: {reason}")


def _check_size(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text is not None:
        try:
            parse_limit(text, "it")
        except ValueError as error:
            raise click.BadParameter(str(error)) from error
    return text


@click.command("tune")
@click.argument("untuned", type=_FILE)
@click.argument("results", type=_FILE)
@click.option("--device", help="cpu, cuda or cuda:N.  [default: the GPU, if torch has one]")
@click.option(
    "--threads",
    type=click.IntRange(min=1, max=4096),
    help="CPU threads of the run that will apply the results.  [default: torch's]",
)
@click.option(
    "--max-memory",
    metavar="SIZE",
    callback=_check_size,
    help="Skip GEMMs that need more, such as 4GiB.  [default: half of the free memory]",
)
@click.option(
    "--duration-ms",
    type=click.FloatRange(min=0, max=math.inf, min_open=True, max_open=True),
    default=30,
    show_default=True,
    help="Time to spend on each candidate.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(
    untuned: Path,
    results: Path,
    device: str | None,
    threads: int | None,
    max_memory: str | None,
    duration_ms: float,
    as_json: bool,
) -> None:
    """Find the fastest kernel for each recorded GEMM.

    UNTUNED comes from pinlane.compute.tunable.record. Each winner is added to RESULTS as soon as
    it is known, so the same command resumes an interrupted run. Fails if no GEMM has a result.
    """
    # These caches keep about 1 MiB for each shape that oneDNN has seen, outside any memory limit.
    # Their sizes are read once in a process, so only the command can set them.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")

    import torch

    from pinlane.compute.tunable import tune_gemm_in_file

    if threads:
        torch.set_num_threads(threads)
    console = Console(stderr=True)
    # The bar is drawn between GEMMs only: a thread of its own would disturb the timings.
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    with bar:
        task = bar.add_task("Tuning", total=None)

        def draw(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total, refresh=True)

        try:
            report = tune_gemm_in_file(
                untuned,
                results,
                device=device,
                max_memory=max_memory,
                duration_ms=duration_ms,
                progress=draw,
            )
        except ValueError as error:
            raise click.UsageError(str(error)) from error

    reused = sum(entry.reused for entry in report)
    skipped = sum(entry.skipped is not None for entry in report)
    tuned = len(report) - reused - skipped
    if as_json:
        counts = {"tuned": tuned, "reused": reused, "skipped": skipped}
        gemms = [dataclasses.asdict(entry) for entry in report]
        click.echo(json.dumps({"results": str(results), **counts, "gemms": gemms}, indent=2))
    elif report:
        _show(report)
        click.echo(f"{results}: {tuned} tuned, {reused} kept from before, {skipped} skipped.")
    if not report:
        raise PinlaneError(f"{untuned} lists no GEMMs. Run your model inside a record block first.")
    if skipped == len(report):
        raise PinlaneError("Every GEMM was skipped; the report gives the reasons.")
