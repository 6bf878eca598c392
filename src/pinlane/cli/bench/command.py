"""The options of `pinlane bench`, and its printed report."""

import dataclasses
import json
import warnings
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import pinlane
from pinlane.errors import PinlaneError
from pinlane.system import limits

_EQUAL = {True: "equal", False: "DIFFER", None: "unrepeatable"}
_OPTIONS = {
    "fuse_transforms": "fuse_transforms=True",
    "cache": "cache=, from the second epoch",
    "both": "both, from the second epoch",
}


def _recommendation(report: dict[str, Any]) -> str:
    """The last line of the report, with any caveat."""
    workers = report["recommended_num_workers"]
    if report["still_rising"]:
        return (
            f"Recommended: more than {workers} workers. Speed was still rising there: try "
            f"--workers {2 * workers}, or the loader's concurrency= if samples wait for storage."
        )
    if workers == 0:
        return (
            "Recommended: num_workers=0. But loading then blocks the training step, which this "
            "race does not have. In training, a worker that loads meanwhile may be faster."
        )
    return f"Recommended: num_workers={workers}"


def _notes(report: dict[str, Any]) -> list[str]:
    """The lines that follow the table."""
    if report["stock_pinned"]:
        notes = ["torch's loader pinned its batches."]
    elif report["torch_has_accelerator"]:
        notes = ["torch's loader did not pin these batches, so it was spared that copy."]
    else:
        notes = [
            "torch's loader could not pin: torch finds no accelerator, so it was spared that copy."
        ]
    if report["pinlane_pinned"]:
        notes.append(f"pinlane pinned its batches for the {report['accelerator']} accelerator.")
    else:
        notes.append("pinlane did not pin every batch.")
    notes += [f"Warning: {message}" for message in report["warnings"]]
    if any(row["equal"] is None for row in report["heats"]):
        notes.append(
            "Unrepeatable: torch's loader gave other batches on a second run with the same "
            "seeds, so there is nothing to compare with. Draw from torch's, NumPy's or Python's "
            "global generator to get the check."
        )
    return [*notes, _recommendation(report)]


def _show(report: dict[str, Any]) -> None:
    table = Table(title=f"{report['source']}, batches of {report['batch_size']}")
    for column in ("workers", "torch\nbatches/s", "pinlane\nbatches/s", "speed-up"):
        table.add_column(column, justify="right")
    table.add_column("trainer CPU, ms\ntorch / pinlane", justify="right")
    table.add_column("batches")
    for row in report["heats"]:
        theirs = row["stock"]
        ours = row["pinlane"]
        table.add_row(
            str(row["num_workers"]),
            f"{theirs['batches_per_s']:,.1f}",
            f"{ours['batches_per_s']:,.1f}",
            f"{ours['batches_per_s'] / theirs['batches_per_s']:.2f}x",
            f"{theirs['trainer_cpu_ms']:.2f} / {ours['trainer_cpu_ms']:.2f}",
            _EQUAL[row["equal"]],
        )
    Console(markup=False).print(table)
    if report["image_options"]:
        _show_options(report["image_options"])
    click.echo("\n".join(_notes(report)))


def _show_options(found: dict[str, Any]) -> None:
    can_fuse = found["recipe"] == "imagenet"
    what = "The ImageNet recipe" if can_fuse else "Crops"
    title = f"{what} on {found['files']:,} of the images, num_workers={found['num_workers']}"
    table = Table("", title=title)
    for column in ("batches/s", "speed-up"):
        table.add_column(column, justify="right")
    table.add_column("batches")
    stock = found["stock_batches_per_s"]
    table.add_row("torch", f"{stock:,.1f}")
    for row in found["options"]:
        speed = row["batches_per_s"]
        figures = (f"{speed:,.1f}", f"{speed / stock:.2f}x", _EQUAL[row["equal"]])
        table.add_row(_OPTIONS[row["name"]], *figures)
    Console(markup=False).print(table)
    if not can_fuse:
        click.echo("To try fuse_transforms=True too, install torchvision and the extra `vision`.")


@click.command("bench")
@click.argument("source", required=False, metavar="[FOLDER | module:dataset]")
@click.option("--batch-size", type=click.IntRange(min=1), default=64, show_default=True)
@click.option("--collate", metavar="module:function", help="Your collate_fn.")
@click.option(
    "--workers",
    "counts",
    type=click.IntRange(min=0),
    multiple=True,
    help="A num_workers to try; repeatable.  [default: 0, 1, 2, 4... to the cores, and on while "
    "the speed rises]",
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

    Loads the images under FOLDER (needs Pillow), or module:dataset (a dataset, or a function
    that makes one), or else built-in 224x224 images. On a folder, it also tries the options
    fuse_transforms and cache. Fails if the loaders' batches differ.
    """
    import torch

    from pinlane.cli.bench.data import open_dataset, resolve
    from pinlane.cli.bench.images import compare_options
    from pinlane.cli.bench.race import Race, is_still_rising, recommend, search

    collate_fn = resolve(collate) if collate else None
    if collate and not callable(collate_fn):
        raise PinlaneError(f"--collate needs a function, and {collate} is not one.")
    dataset, folder = open_dataset(source)
    if folder and not as_json:
        click.echo(str(folder))
    race = Race(dataset, batch_size, collate_fn, seconds, rounds)
    console = Console(stderr=True)
    # The bar is drawn between timings only: a thread of its own would count as trainer CPU.
    bar = Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    with bar, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        task = bar.add_task("", total=None)

        def step(description: str) -> None:
            bar.update(task, description=description, refresh=True)

        if counts:  # in falling order, so that no workers comes last, as in `search`
            results = [race.compare(n, step) for n in sorted(set(counts), reverse=True)][::-1]
        else:
            results = search(lambda workers: race.compare(workers, step), limits.usable_cores())
        image_options = compare_options(race, recommend(results), step) if folder else None

    report = {
        "source": click.format_filename(source) if source else "built-in images",
        "batch_size": batch_size,
        "accelerator": pinlane.current_accelerator().name,
        "torch_has_accelerator": torch.accelerator.is_available(),
        "stock_pinned": all(row.stock.pinned for row in results),
        "pinlane_pinned": all(row.pinlane.pinned for row in results),
        "heats": [dataclasses.asdict(row) for row in results],
        "recommended_num_workers": recommend(results),
        "still_rising": is_still_rising(results),
        "folder": dataclasses.asdict(folder) if folder else None,
        "image_options": image_options,
        "warnings": list({(w.filename, w.lineno): str(w.message) for w in caught}.values()),
    }
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _show(report)
    for row in image_options["options"] if image_options else ():
        if row["equal"] is False:
            raise PinlaneError(
                f"pinlane's batches differ from torch's with {_OPTIONS[row['name']]}. That is a "
                "bug to report."
            )
    if differing := [row.num_workers for row in results if row.equal is False]:
        raise PinlaneError(
            f"pinlane's batches differ from torch's with num_workers in {differing}. The "
            "migration guide lists the deliberate differences; anything else is a bug to report."
        )
