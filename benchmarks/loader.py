"""The DataLoader against stock torch and its peers, all of them really pinning."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator

import click

from benchmarks import report, trials
from benchmarks.contenders import CONTENDERS, PEERS, imports_of
from benchmarks.harness import Readings, Trial, in_turns
from benchmarks.report import Row
from benchmarks.workloads import EDGES, MAIN, SHAPES, WORKLOADS

OVER_STOCK = {"images": 8, "tokens": 10, "features": 12, "audio": 4, "jpegs": 1.5}
OVER_PEERS = {"images": 6, "tokens": 2, "features": 2, "audio": 1.3}
CUSTOM_COLLATE = ("audio", "cutmix", "detection", "graphs")  # both sides copy each batch once
OF_LIMIT = {"jpegs": 0.92}
ENTRANTS = (*CONTENDERS, "limit")
NEIGHBOURS = ("stock", "limit", "pinlane", "stock-0", "pinlane-0", "grain-threads")
UNITS = {
    "batches_per_s": "batches/s",
    "cpu_ms": "trainer CPU, ms/batch",
    "locked_mib": "locked MiB",
    "first_batch_ms": "ms to the first batch",
    "epoch_ms": f"ms per epoch of {trials.SHORT_EPOCH_BATCHES}",
}


def _row(readings: Readings, name: str, figure: str, ours: str, theirs: str, **target) -> Row:
    mine, other = (readings.median(f"{name}/{side}", figure) for side in (ours, theirs))
    return Row(name, UNITS[figure], mine, theirs.partition("/")[0], other, **target)


def _speed(readings: Readings, name: str) -> Iterator[Row]:
    yield _row(
        readings, name, "batches_per_s", "pinlane", "stock", at_least=OVER_STOCK.get(name, 1)
    )


def _speed_and_cost(readings: Readings, name: str) -> Iterator[Row]:
    yield from _speed(readings, name)
    yield _row(readings, name, "cpu_ms", "pinlane", "stock", at_most=1 / 8)
    if ours := readings.get(f"{name}/pinlane"):
        locked = readings.median(f"{name}/pinlane", "locked_mib")
        allowed = 8 * max(1, *(reading["batch_mib"] for reading in ours))
        yield Row(name, UNITS["locked_mib"], locked, "8 batches, or 8 MiB", allowed, at_most=1)


def _peers(readings: Readings, name: str) -> Iterator[Row]:
    row = functools.partial(_row, readings, name, "batches_per_s", "pinlane")
    ran = [peer for peer in PEERS if f"{name}/{peer}" in readings]
    if ran:
        fastest, _ = readings.best(name, ran, "batches_per_s")
        note = "the fastest peer" if len(ran) == len(PEERS) else f"the fastest of {len(ran)} run"
        yield row(fastest, at_least=OVER_PEERS.get(name), note=note)
    if name in OF_LIMIT:
        yield row("limit", at_least=OF_LIMIT[name], note="__getitem__ alone")


def _grain(readings: Readings, name: str) -> Iterator[Row]:
    yield _row(readings, name, "batches_per_s", "pinlane", "grain-threads")


def _no_workers(readings: Readings, name: str) -> Iterator[Row]:
    sides = ("pinlane-0", "stock-0")
    least = 0.95 if name in CUSTOM_COLLATE else 1
    yield _row(readings, name, "batches_per_s", *sides, at_least=least, note="both without workers")


def _start(readings: Readings, name: str) -> Iterator[Row]:
    for figure in ("first_batch_ms", "epoch_ms"):
        yield _row(readings, name, figure, "pinlane/start", "stock/start", at_most=1)


@dataclasses.dataclass(frozen=True)
class Group:
    """Rows of one kind, and the trials that they need of each workload."""

    table: str
    rows: Callable[[Readings, str], Iterator[Row]]
    workloads: Collection[str]
    trials: tuple[str, ...]


GROUPS = {
    "stock": Group("Against stock", _speed_and_cost, MAIN, ("pinlane", "stock")),
    "peers": Group("Against peers", _peers, MAIN, ("pinlane", *PEERS, "limit")),
    "no-workers": Group("Against peers", _no_workers, WORKLOADS, ("pinlane-0", "stock-0")),
    "edges": Group("Against peers", _speed, EDGES, ("pinlane", "stock")),
    "start": Group("Against peers", _start, MAIN, ("pinlane/start", "stock/start")),
    "grain": Group(
        "Other batches, against Grain", _grain, EDGES | SHAPES, ("pinlane", "grain-threads")
    ),
    "shapes": Group("Other batches, against stock", _speed_and_cost, SHAPES, ("pinlane", "stock")),
}


def _trial(workload: str, name: str, workers: int, seconds: float) -> Trial:
    contender, _, start = name.partition("/")
    arguments = (WORKLOADS[workload], workers, seconds)
    if contender == "limit":
        return functools.partial(trials.limit, *arguments)
    if start:
        return functools.partial(trials.start, contender, *arguments)
    # A buffer is slow the first time it is written, and a few batches do not reach every buffer.
    return functools.partial(trials.steady, contender, *arguments, settle=seconds / 2)


def _place(side: str) -> int:
    """The machine's speed drifts, so the sides that are compared run one after the other."""
    return NEIGHBOURS.index(side) if side in NEIGHBOURS else len(NEIGHBOURS)


def _show_medians(readings: Readings) -> None:
    for figure in ("batches_per_s", "cpu_ms", "locked_mib"):
        ran = {name for name, rounds in readings.items() if figure in rounds[0]}
        columns = [c for c in ENTRANTS if any(f"{w}/{c}" in ran for w in WORKLOADS)]
        rows = [
            [w, *(report.number(readings.median(f"{w}/{c}", figure)) for c in columns)]
            for w in WORKLOADS
            if any(f"{w}/{c}" in ran for c in columns)
        ]
        report.show(f"Medians: {UNITS[figure]}", ["", *columns], rows, left={0})


@click.command(help=f"{__doc__} A name that ends in -0 has num_workers=0.")
@report.choose("-w", "--workload", "workloads", among=WORKLOADS)
@report.choose("-c", "--contender", "contenders", among=ENTRANTS)
@report.choose("-g", "--rows", "groups", among=GROUPS)
@click.option("--workers", type=click.IntRange(min=1), default=2)
@click.option("--chart", type=click.Path(dir_okay=False), help="Draw the speeds into this file.")
@report.options(rounds=3, seconds=0.5)
def main(workloads, contenders, groups, workers, chart, rounds, seconds, fresh, json_path):
    pairs = [(GROUPS[g], w) for g in groups for w in workloads if w in GROUPS[g].workloads]
    wanted = dict.fromkeys((workload, name) for group, workload in pairs for name in group.trials)
    plan = {
        f"{workload}/{name}": _trial(workload, name, workers, seconds)
        for workload, name in sorted(wanted, key=lambda w: (workloads.index(w[0]), _place(w[1])))
        if name.partition("/")[0] in contenders and (name != "limit" or workload in OF_LIMIT)
    }
    if not plan:
        raise click.UsageError("None of those rows has those workloads and contenders.")
    if chart:
        from benchmarks.publish.chart import (
            draw,
            transport,
        )  # before the run, in case Matplotlib is missing

    others = [peer for peer in PEERS if not peer.startswith("stock")]
    rivals = [[f"{workload}/{peer}" for peer in others] for workload in MAIN]
    readings = in_turns(plan, rounds, fresh, rivals, imports_of(contenders))
    tables: dict[str, list[Row]] = {}
    for group, workload in pairs:
        tables.setdefault(group.table, []).extend(group.rows(readings, workload))
    if json_path != "-":
        _show_medians(readings)
    report.publish(tables, readings, json_path)
    if chart:
        draw([transport(readings)], report.machine(), chart)


if __name__ == "__main__":
    main()
