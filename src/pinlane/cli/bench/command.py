"""The options of `pinlane bench`, and its printed report."""

import dataclasses
import json
import os
import warnings
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import pinlane
from pinlane.errors import PinlaneError

MOST_WORKERS = 16
_EQUAL = {True: "equal", False: "DIFFER", None: "unrepeatable"}


def _worker_counts() -> list[int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    most = min(cores or 1, MOST_WORKERS)
    return [0, *(2**power for power in range(most.bit_length())), most]


def _notes(report: dict[str, Any]) -> list[str]:
    if report["stock_pinned"]:
        notes = ["Stock pinned its batches."]
    elif report["torch_has_accelerator"]:
        notes = ["Stock did not pin these batches, so it was spared that copy."]
    else:
        notes = ["Stock could not pin: torch finds no accelerator, so it was spared that copy."]
    if report["pinlane_pinned"]:
        notes.append(f"pinlane pinned its batches for the {report['accelerator']} accelerator.")
    else:
        notes.append("pinlane did not pin every batch.")
    notes += [f"Warning: {message}" for message in report["warnings"]]
    if any(heat["equal"] is None for heat in report["heats"]):
        notes.append(
            "Unrepeatable: stock gave other batches on a second run with the same seeds, so "
            "there is nothing to compare with. Draw from torch's, NumPy's or Python's global "
            "generator to get the check."
        )
    return [*notes, f"Recommended: num_workers={report['recommended_num_workers']}"]


def _show(report: dict[str, Any]) -> None:
    table = Table(title=f"{report['source']}, batches of {report['batch_size']}")
    for column in ("workers", "stock\nbatches/s", "pinlane\nbatches/s", "speed-up"):
        table.add_column(column, justify="right")
    table.add_column("trainer CPU, ms\nstock / pinlane", justify="right")
    table.add_column("batches")
    for heat in report["heats"]:
        stock, ours = heat["stock"], heat["pinlane"]
        table.add_row(
            str(heat["num_workers"]),
            f"{stock['batches_per_s']:,.1f}",
            f"{ours['batches_per_s']:,.1f}",
            f"{ours['batches_per_s'] / stock['batches_per_s']:.2f}x",
            f"{stock['trainer_cpu_ms']:.2f} / {ours['trainer_cpu_ms']:.2f}",
            _EQUAL[heat["equal"]],
        )
    Console(markup=False).print(table)
    click.echo("\n".join(_notes(report)))


@click.command("bench")
@click.argument("source", required=False, metavar="[FOLDER | module:dataset]")
@click.option("--batch-size", type=click.IntRange(min=1), default=64, show_default=True)
@click.option("--collate", metavar="module:function", help="Your collate_fn.")
@click.option(
    "--workers",
    "counts",
    type=click.IntRange(min=0),
    multiple=True,
    help=f"A num_workers to try; repeatable.  [default: 0, 1, 2, 4... to the cores, or "
    f"{MOST_WORKERS}]",
)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, max=3600),
    default=1.0,
    show_default=True,
    help="Length of each timing.",
)
@click.option(
    "--rounds",
    type=click.IntRange(min=1),
    default=3,
    show_default=True,
    help="Timings of each loader; the median is reported.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(
    source: str | None,
    batch_size: int,
    collate: str | None,
    counts: tuple[int, ...],
    seconds: float,
    rounds: int,
    as_json: bool,
) -> None:
    """Race torch's DataLoader against pinlane's, and recommend num_workers.

    Loads the images under FOLDER (needs Pillow), or module:dataset (a data set, or a function
    that makes one), or else built-in 224x224 images. Fails if the loaders' batches differ.
    """
    import torch

    from pinlane.cli.bench.data import open_dataset, resolve
    from pinlane.cli.bench.race import LOADERS, Race, recommend

    collate_fn = resolve(collate) if collate else None
    if collate and not callable(collate_fn):
        raise PinlaneError(f"--collate needs a function, and {collate} is not one.")
    race = Race(open_dataset(source), batch_size, collate_fn, seconds, rounds)
    # No workers comes last: a data set that opens files on first use may not survive a fork.
    order = sorted(set(counts or _worker_counts()), reverse=True)
    console = Console(stderr=True)
    # The bar is drawn between timings only: a thread of its own would count as trainer CPU.
    bar = Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    with bar, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        task = bar.add_task("", total=len(order) * (1 + len(LOADERS) * rounds))

        def step(description: str) -> None:
            bar.update(task, description=description, refresh=True)
            bar.advance(task)

        heats = [race.heat(workers, step) for workers in order][::-1]

    report = {
        "source": source or "built-in images",
        "batch_size": batch_size,
        "accelerator": pinlane.current_accelerator().name,
        "torch_has_accelerator": torch.accelerator.is_available(),
        "stock_pinned": all(heat.stock.pinned for heat in heats),
        "pinlane_pinned": all(heat.pinlane.pinned for heat in heats),
        "heats": [dataclasses.asdict(heat) for heat in heats],
        "recommended_num_workers": recommend(heats),
        "warnings": list({(w.filename, w.lineno): str(w.message) for w in caught}.values()),
    }
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _show(report)
    if differing := [heat.num_workers for heat in heats if heat.equal is False]:
        raise PinlaneError(
            f"pinlane's batches differ from stock's with num_workers in {differing}. The "
            "migration guide lists the deliberate differences; anything else is a bug to report."
        )
