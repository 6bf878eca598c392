"""How near each loader comes to the limit on workloads that mostly wait."""

import functools
import itertools
import statistics
import time
from collections.abc import Iterable, Iterator

import click

from benchmarks import report
from benchmarks.contenders import imports_of
from benchmarks.figure import Figure
from benchmarks.harness import Reading, Readings, in_turns
from benchmarks.report import Row
from benchmarks.waiting.contenders import CONTENDERS, PEERS, Setup, setups
from benchmarks.waiting.workloads import WORKLOADS, Reference, Workload, open_dataset

TITLE = "Waiting workloads"
UNIT = "share of the limit"


def measure(setup: Setup, workload: Workload, seconds: float, settle: float = 0) -> Reading:
    """The share of the limit that a contender reaches once it is warm. Every batch is checked.

    After each turn of the workers, or each epoch, we note the clock and the time that the limit
    allows so far. The share is the slope of the line through those points, which depends less
    on where the slow samples happen to fall than the two end points would.
    """
    period = workload.epoch_batches or workload.workers
    with open_dataset(workload) as dataset:
        reference = Reference(workload, dataset)
        with setup(workload, dataset) as batches:
            numbered = enumerate(batches)

            def consume() -> float:
                allowed = 0.0
                for position, batch in itertools.islice(numbered, period):
                    step_ends = time.perf_counter() + workload.step_seconds
                    reference.check(position, batch)
                    allowed += reference.limit_seconds(position)
                    if (rest := step_ends - time.perf_counter()) > 0:
                        time.sleep(rest)
                return allowed

            consume()  # includes starting the workers
            warm = time.perf_counter() + max(seconds / 5, settle)
            while time.perf_counter() < warm:
                consume()
            clock = [time.perf_counter()]
            limit = [0.0]
            while len(clock) < 2 or clock[-1] - clock[0] < seconds:
                limit.append(limit[-1] + consume())
                clock.append(time.perf_counter())
    return {"share": 1 / statistics.linear_regression(limit, clock).slope}


def best(readings: Readings, name: str, contenders: Iterable[str]) -> tuple[str, Figure | None]:
    """The best setup of any of these contenders, and its share."""
    sides = [side for contender in contenders for side in setups(contender, WORKLOADS[name])]
    return readings.best(name, sides, "share")


def share(readings: Readings, name: str, contender: str) -> Figure | None:
    """The share of the contender's best setup, or None if it was not run."""
    return best(readings, name, [contender])[1]


def _rows(readings: Readings, name: str) -> Iterator[Row]:
    workload = WORKLOADS[name]
    ours = share(readings, name, "pinlane-options")
    yield Row(name, UNIT, ours, "the limit", 1.0, at_least=workload.required, note=workload.option)
    peer, theirs = best(readings, name, PEERS)
    yield Row(
        name, UNIT, ours, peer, theirs, at_least=workload.required and 1, note="the best peer"
    )


@click.command(help=__doc__)
@report.choose("-w", "--workload", "workloads", among=WORKLOADS)
@report.choose("-c", "--contender", "contenders", among=CONTENDERS)
@report.options(rounds=2, seconds=2.0)
def main(workloads, contenders, rounds, seconds, fresh, json_path):
    plan = {
        f"{name}/{label}": functools.partial(measure, setup, WORKLOADS[name], seconds)
        for name in workloads
        for contender in contenders
        for label, setup in setups(contender, WORKLOADS[name]).items()
    }
    rivals = [
        [f"{name}/{label}" for peer in PEERS for label in setups(peer, WORKLOADS[name])]
        for name in workloads
    ]
    readings = in_turns(plan, rounds, fresh, rivals, preload=imports_of(contenders))
    if json_path != "-":
        rows = [[w, *(f"{share(readings, w, c):.3f}" for c in contenders)] for w in workloads]
        report.show("Medians: shares of the limit", ["", *contenders], rows, left={0})
    rows = [row for name in workloads for row in _rows(readings, name)]
    report.publish({TITLE: rows}, readings, json_path)
