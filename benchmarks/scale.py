"""How time and memory grow with ten times the bytes, leaves or blocks, and with 16 workers."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import click

from benchmarks import blocks, report, trials, workloads
from benchmarks.harness import Reading, Readings, in_turns
from benchmarks.report import Row

UNITS = {
    "batch_ms": "ms per batch",
    "cpu_ms": "trainer CPU, ms/batch",
    "locked_mib": "locked MiB",
    "resident_mib": "resident MiB, all processes",
    "replace_us": "median microseconds per replacement",
    "calls_per_1000": "driver allocations per 1,000, warm",
}
LOADER_FIGURES = ("batch_ms", "cpu_ms", "locked_mib", "resident_mib")


@dataclasses.dataclass(frozen=True)
class Axis:
    """One thing that grows. The `bounded` figures may grow only as fast as it does."""

    what: str
    usual: int
    large: int
    trial: Callable[[str, int, float], Reading]
    bounded: tuple[str, ...]
    shown: tuple[str, ...] = ()


def _loader(contender: str, make: Callable, workers: int, seconds: float) -> Reading:
    reading = trials.steady(contender, make, workers, seconds)
    return {**reading, "batch_ms": 1e3 / reading["batches_per_s"]}


def _bytes(contender: str, size: int, seconds: float) -> Reading:
    return _loader(contender, partial(workloads.images, size), 2, seconds)


def _leaves(contender: str, size: int, seconds: float) -> Reading:
    return _loader(contender, partial(workloads.features, size), 2, seconds)


def _blocks(contender: str, size: int, seconds: float) -> Reading:
    return blocks.churn(contender, size, seed=0)


def _workers(contender: str, size: int, seconds: float) -> Reading:
    return _loader(contender, workloads.images, size, seconds)


AXES = {
    "bytes": Axis("images a batch", 64, 640, _bytes, LOADER_FIGURES),
    "leaves": Axis("leaves a batch", 50, 500, _leaves, LOADER_FIGURES),
    # More blocks or workers make no single replacement or batch more work, so there is no factor
    # to hold those times to: they should stay near 1.
    "blocks": Axis(
        "live blocks", 64, 640, _blocks, ("locked_mib",), ("replace_us", "calls_per_1000")
    ),
    "workers": Axis("workers", 2, 16, _workers, LOADER_FIGURES[2:], LOADER_FIGURES[:2]),
}


def _rows(readings: Readings, name: str) -> Iterator[Row]:
    axis = AXES[name]
    for figure in axis.bounded + axis.shown:
        (usual, large), (stock_usual, stock_large) = (
            [readings.median(f"{name}/{size}/{side}", figure) for size in (axis.usual, axis.large)]
            for side in ("pinlane", "stock")
        )
        yield Row(
            f"{axis.large} {axis.what}",
            UNITS[figure],
            large,
            f"itself with {axis.usual}",
            usual,
            at_most=axis.large / axis.usual if figure in axis.bounded else None,
            note=f"stock's ratio: {stock_large / stock_usual:.3g}" if stock_usual else "",
        )


@click.command(help=__doc__)
@report.choose("-g", "--rows", "axes", among=AXES)
@click.option("--stock/--no-stock", default=True, help="Measure stock's growth too.")
@report.options(rounds=3, seconds=3.0)  # less would time the first mapping of large slots
def main(axes, stock, rounds, seconds, fresh, json_path):
    plan = {
        f"{name}/{size}/{contender}": partial(AXES[name].trial, contender, size, seconds)
        for name in axes
        for contender in (["pinlane", "stock"] if stock else ["pinlane"])
        for size in (AXES[name].usual, AXES[name].large)
    }
    readings = in_turns(plan, rounds, fresh)
    rows = [row for name in axes for row in _rows(readings, name)]
    report.publish({"Scale": rows}, readings, json_path)


if __name__ == "__main__":
    main()
