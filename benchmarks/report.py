"""Figures beside their targets, as tables or JSON, and the options that the benchmarks share."""

import dataclasses
import json
import math
import os
import platform
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import click
import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.figure import Figure
from benchmarks.harness import STEADY_SPREAD, Readings

PACKAGES = (
    *("torch", "torchdata", "spdl", "grain"),
    *("torchvision", "timm", "transformers", "h5py", "webdataset", "nvidia-dali-cuda130"),
    *("pillow", "numba", "ray"),
)


@dataclasses.dataclass(frozen=True)
class Row:
    """pinlane's figure, the one it is held against, and the bounds on their ratio."""

    name: str
    unit: str
    ours: float | None
    against: str
    theirs: float | None
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        return None if self.ours is None or not self.theirs else self.ours / self.theirs

    @property
    def met(self) -> bool | None:
        """None if there is no target, or one side was not measured."""
        if self.ratio is None or (self.at_least is None and self.at_most is None):
            return None
        return (self.at_least or -math.inf) <= self.ratio <= (self.at_most or math.inf)


def number(value: float | None) -> str:
    """Three significant digits, or the whole number."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def machine() -> str:
    """The hardware and the versions that the figures belong to."""
    model = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    processor = model.strip(": \t") or platform.machine()
    parts = [f"{len(os.sched_getaffinity(0))} cores of {processor}"]
    parts.append(torch.backends.cpu.get_cpu_capability())
    parts.append(f"Python {platform.python_version()}")
    for package in PACKAGES:
        try:
            parts.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return ", ".join(parts)


def show(title: str, header: list[str], rows: Iterable[list[str]], left: set[int]) -> None:
    """Print a table that is also valid Markdown. Columns not in `left` align right."""
    table = Table(box=box.MARKDOWN)
    for position, column in enumerate(header):
        table.add_column(column, justify="left" if position in left else "right")
    for row in rows:
        table.add_row(*row)
    if table.row_count:
        console = Console(width=200, highlight=False)
        console.print(f"[bold]{title}")
        console.print(table)


def _cells(row: Row) -> list[str]:
    bounds = {">=": row.at_least, "<=": row.at_most}
    target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None)
    verdict = {True: "[green]met", False: "[red]MISSED", None: ""}[row.met]
    ours = number(row.ours)
    theirs = number(row.theirs)
    ratio = number(row.ratio)
    return [row.name, row.unit, ours, row.against, theirs, ratio, target, verdict, row.note]


def _record(row: Row) -> dict:
    sides = {"ours": row.ours, "theirs": row.theirs}
    rounds = {side: value.rounds for side, value in sides.items() if isinstance(value, Figure)}
    return {**dataclasses.asdict(row), "ratio": row.ratio, "met": row.met, "rounds": rounds}


def publish(tables: Mapping[str, list[Row]], readings: Readings, json_path: str | None) -> None:
    """Print the rows of which both sides were measured, and write the JSON if it was asked for."""
    tables = {
        title: [r for r in rows if None not in (r.ours, r.theirs)] for title, rows in tables.items()
    }
    if json_path:
        records = {title: [_record(row) for row in rows] for title, rows in tables.items()}
        with click.open_file(json_path, "w") as file:
            json.dump({"machine": machine(), "tables": records, "readings": readings}, file)
    if json_path == "-":
        return
    header = ["", "unit", "pinlane", "against", "its figure", "ratio", "target", "", "note"]
    for title, rows in tables.items():
        shown = [_cells(row) for row in rows]
        width = len(header) - (not any(cells[-1] for cells in shown))
        show(title, header[:width], (cells[:width] for cells in shown), left={0, 1, 3, 7, 8})
    verdicts = [row.met for rows in tables.values() for row in rows]
    click.echo(f"{verdicts.count(True)} met, {verdicts.count(False)} missed on {machine()}")
    if names := ", ".join(readings.unsteady()):
        click.echo(f"Rounds differ by over {STEADY_SPREAD}x (is the machine busy?): {names}")


def choose(*flags: str, among: Iterable[str]) -> Callable[[Callable], Callable]:
    """An option that narrows the run to some of these names."""
    names = list(among)
    return click.option(
        *flags, type=click.Choice(names), multiple=True, default=names, help="Repeatable."
    )


def options(rounds: int, seconds: float) -> Callable[[Callable], Callable]:
    """The options of every benchmark: `rounds`, `seconds`, `fresh` and `json_path`."""
    shared = [
        click.option("-r", "--rounds", type=click.IntRange(min=1), default=rounds),
        click.option(
            "-s", "--seconds", type=click.FloatRange(min=0), default=seconds, help="Per timing."
        ),
        click.option("--fresh", is_flag=True, help="Start a new interpreter for every trial."),
        click.option(
            "--json",
            "json_path",
            is_flag=False,
            flag_value="-",
            metavar="[FILE]",
            help="Write every row and reading to FILE, or print them instead of the tables.",
        ),
    ]

    def decorate(function: Callable) -> Callable:
        for option in reversed(shared):
            function = option(function)
        return function

    return decorate
