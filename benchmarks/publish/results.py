"""The results of one part of the benchmarks, read back from its JSON file, and their cells."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

import click

from benchmarks.figure import Figure
from benchmarks.harness import Readings
from benchmarks.quiet import DISTURBED
from benchmarks.report import Row, number

NAMES = {
    "stock": "torch",
    "stock-0": "torch without workers",
    "nodes": "torchdata",
    "dali": "DALI",
    "limit": "the limit",
    **{f"grain-{kind}": "Grain" for kind in ("threads", "processes")},
    **{f"torchdata-{kind}": "torchdata" for kind in ("threads", "processes")},
    **{f"spdl-{kind}": "SPDL" for kind in ("threads", "processes")},
}


def shown(value: float | None, form: Callable[[float], str] = number) -> str:
    """A cell: the number and, if it was measured, its spread over the rounds."""
    if value is None:
        return "-"
    if not isinstance(value, Figure):
        return form(value)
    if len(value.rounds) < 2:
        raise click.ClickException("A figure comes from one round. Run its part with two or more.")
    return f"{form(value)}±{value.spread:.0%}"


def over(ours: float | None, theirs: float | None) -> float | None:
    return None if ours is None or not theirs else ours / theirs


def _row(record: dict) -> Row:
    fields = {key: value for key, value in record.items() if key in Row.__dataclass_fields__}
    figures = {side: Figure(record[side], rounds) for side, rounds in record["rounds"].items()}
    return Row(**fields | figures)


class Results:
    """A part's readings, its rows with their verdicts, and the machine that they came from."""

    def __init__(self, path: Path) -> None:
        content = json.loads(path.read_text())
        self.part = path.stem
        again = f"Run `make bench BENCH={self.part}` with nothing else running."
        if "others" not in content:
            raise click.ClickException(f"{path} does not say how quiet the machine was. {again}")
        if content["others"] > DISTURBED:
            raise click.ClickException(
                f"{self.part} was disturbed: other programs used {content['others']:.0%} of the "
                f"cores, and {DISTURBED:.0%} is the most that may be published. {again}"
            )
        self.machine: str = content["machine"]
        self.readings = Readings(content["readings"])
        self.rows = [_row(record) for rows in content["tables"].values() for record in rows]

    def figure(self, name: str, contender: str, figure: str = "batches_per_s") -> Figure | None:
        return self.readings.median(f"{name}/{contender}", figure)

    def best_peer(
        self, name: str, peers: Iterable[str], figure: str = "batches_per_s"
    ) -> tuple[str, Figure | None]:
        """The fastest peer's everyday name, and its speed."""
        peer, speed = self.readings.best(name, peers, figure)
        return NAMES.get(peer, peer), speed

    def label(self, row: Row) -> str:
        """The row's name, with its note if that is all that tells it from another row."""
        kinds = [(each.name, each.unit, each.against) for each in self.rows]
        is_unique = kinds.count((row.name, row.unit, row.against)) == 1
        return row.name if is_unique or not row.note else f"{row.name} ({row.note})"

    def marked(self, text: str, name: str, **fields: str) -> str:
        """The text, in bold if a row with this name and these fields missed its target."""
        wanted = {"name": name, **fields}.items()
        missed = any(row.met is False and wanted <= vars(row).items() for row in self.rows)
        return f"**{text}**" if missed else text
