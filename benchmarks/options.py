"""What `seed=` and `num_workers="auto"` cost and save, and how fast workers start."""

import functools
import itertools
import os
import time
from collections.abc import Iterator

import click
import numpy as np
import psutil
import torch

import pinlane
from benchmarks import report, trials, workloads
from benchmarks.figure import Figure
from benchmarks.harness import Reading, Readings, Trial, in_turns
from benchmarks.report import Row
from benchmarks.waiting import contenders, shares
from benchmarks.waiting.datasets import Sleeping
from benchmarks.waiting.workloads import WORKLOADS as WAITING
from benchmarks.workloads import MAIN, Workload

SEED_WORKERS = 2
MANY_WORKERS = 16
SETTLE_FACTOR = 3  # "auto" may search for this many times as long as it is then timed
COUNTS = (0, 1, 2, 3, 4, 8)
START_METHODS = ("spawn", "forkserver")
MODES = {"seed": {"seed": 0}, "default": {}}


def even_sleeps() -> Workload:
    """Samples of 256 KiB that each sleep for 4 ms, so that all 16 workers can be busy at once."""
    return Workload(Sleeping(np.array([0.004]), items=65_536), 16)


_SEED_WORKLOADS = {name: MAIN[name] for name in ("images", "jpegs", "tokens")}
_EVEN_WORKLOADS = {"images": workloads.images, "sleeps": even_sleeps}
_AUTO_WORKLOADS = ("tokens", "jpegs", "uneven")


def _both_modes(group: str, makers: dict, workers: int, seconds: float) -> dict[str, Trial]:
    return {
        f"{group}/{name}/{mode}": functools.partial(
            trials.steady, "pinlane", make, workers, seconds, **options
        )
        for name, make in makers.items()
        for mode, options in MODES.items()
    }


def _seed_rows(readings: Readings, name: str) -> Iterator[Row]:
    seeded, default = (readings.median(f"seed/{name}/{mode}", "batches_per_s") for mode in MODES)
    target = None if name == "tokens" else 0.9
    yield Row(f"seed= on {name}", "batches/s", seeded, "the default", default, at_least=target)
    if name == "tokens":
        extra = 1e6 * (1 / seeded - 1 / default) / workloads.tokens().batch_size
        note = f"elapsed; {SEED_WORKERS * extra:.1f} summed over the {SEED_WORKERS} workers"
        unit = "microseconds more per sample"
        yield Row("seed= on tokens", unit, extra, "allowed", 20, at_most=1, note=note)


def _locked_rows(readings: Readings, name: str) -> Iterator[Row]:
    seeded, default = (
        [r["locked_mib"] / r["batch_mib"] for r in readings[f"locked/{name}/{mode}"]]
        for mode in MODES
    )
    # Rounded, because a slot is a little larger than its batch.
    peak = Figure(round(max(seeded), 1), seeded)
    title = f"seed=, {MANY_WORKERS} workers, {name}"
    yield Row(title, "peak locked batches", peak, "allowed", 24, at_most=1)
    yield Row(title, "peak locked batches", peak, "no seed", Figure(max(default), default))


def _auto_trial(name: str, workers: int | str, seconds: float) -> Trial:
    """Fixed counts get the seed that "auto" implies, so that only the count differs."""
    options = {"num_workers": workers, "seed": 0}
    settle = SETTLE_FACTOR * seconds if workers == "auto" else 0
    if name == "uneven":
        setup = functools.partial(contenders.loader, "pinlane", **options)
        return functools.partial(shares.measure, setup, WAITING[name], seconds, settle)
    turn = 1 if workers == "auto" else workers
    return functools.partial(
        trials.steady, "pinlane", MAIN[name], turn, seconds, settle=settle, **options
    )


def _auto_rows(readings: Readings, name: str, counts: tuple[int, ...]) -> Iterator[Row]:
    figure, unit = ("share", shares.UNIT) if name == "uneven" else ("batches_per_s", "batches/s")
    best, fixed = readings.best(f"auto/{name}", map(str, counts), figure)
    ours = readings.median(f"auto/{name}/auto", figure)
    note = f"the best of {', '.join(map(str, counts))}"
    yield Row(f"auto on {name}", unit, ours, f"{best} workers", fixed, at_least=0.9, note=note)


class Files(torch.utils.data.Dataset):
    """A list of paths, whose pickle is too large for a pipe's buffer, as most datasets' are."""

    def __init__(self) -> None:
        self.paths = [f"train/{number:08}.jpg" for number in range(100_000)]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> str:
        return self.paths[index]


def _family_cpu_seconds() -> float:
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (me, *me.children(recursive=True)))


def start(contender: str, method: str, workers: int) -> Reading:
    """Seconds until every worker has delivered a batch, and the least that the CPU work allows."""
    loader_class = pinlane.DataLoader if contender == "pinlane" else torch.utils.data.DataLoader
    dataset = Files()
    loader = loader_class(dataset, None, num_workers=workers, multiprocessing_context=method)
    cpu = _family_cpu_seconds()
    began = time.perf_counter()
    batches = iter(loader)
    first = list(itertools.islice(batches, workers))  # batch k comes from worker k
    seconds = time.perf_counter() - began
    cpu = _family_cpu_seconds() - cpu
    if first != dataset.paths[:workers]:
        raise RuntimeError(f"The first batches are not what the dataset gives: {first}")
    return {"seconds": seconds, "cpu_bound": cpu / min(workers, len(os.sched_getaffinity(0)))}


def _start_rows(readings: Readings, method: str, workers: int) -> Iterator[Row]:
    ours, theirs = (f"start/{method}/{contender}" for contender in ("pinlane", "torch"))
    row = functools.partial(
        Row, f"{workers} workers, {method}", "seconds to start", readings.median(ours, "seconds")
    )
    yield row("torch", readings.median(theirs, "seconds"), at_most=1)
    bound = readings.median(ours, "cpu_bound")
    yield row("the CPU work", bound, at_most=1.25, note="its CPU time divided among the cores")


@click.command(help=__doc__)
@report.choose("-g", "--rows", "groups", among=("seed", "locked", "auto", "start"))
@report.choose(
    "-w",
    "--workload",
    "names",
    among=dict.fromkeys([*_SEED_WORKLOADS, *_EVEN_WORKLOADS, *_AUTO_WORKLOADS, *START_METHODS]),
)
@click.option(
    "--count",
    "counts",
    type=click.IntRange(min=0),
    multiple=True,
    default=COUNTS,
    help="A fixed count of workers that auto is held against. Repeatable.",
)
@click.option("--workers", type=click.IntRange(min=1), default=4, help="How many to start.")
@report.options(rounds=2, seconds=0.8)
def main(groups, names, counts, workers, rounds, seconds, fresh, json_path):
    def chosen(group: str, among: dict) -> dict:
        return {name: among[name] for name in among if group in groups and name in names}

    seed = chosen("seed", _SEED_WORKLOADS)
    locked = chosen("locked", _EVEN_WORKLOADS)
    auto = chosen("auto", dict.fromkeys(_AUTO_WORKLOADS))
    methods = chosen("start", dict.fromkeys(START_METHODS))
    if not (seed or locked or auto or methods):
        raise click.UsageError("None of those rows has those workloads.")
    plan = _both_modes("seed", seed, SEED_WORKERS, seconds)
    plan |= _both_modes("locked", locked, MANY_WORKERS, seconds)
    for name, count in itertools.product(auto, ["auto", *counts]):
        plan[f"auto/{name}/{count}"] = _auto_trial(name, count, seconds)
    rivals = [[f"auto/{name}/{count}" for count in counts] for name in auto]
    readings = in_turns(plan, rounds, fresh, rivals)
    starts = {
        f"start/{method}/{contender}": functools.partial(start, contender, method, workers)
        for method, contender in itertools.product(methods, ("pinlane", "torch"))
    }
    # Always fresh: a forked trial would inherit our fork server, which has imported torch already.
    readings.update(in_turns(starts, rounds, fresh=True))
    rows = [
        *(row for name in seed for row in _seed_rows(readings, name)),
        *(row for name in locked for row in _locked_rows(readings, name)),
        *(row for name in auto for row in _auto_rows(readings, name, counts)),
        *(row for method in methods for row in _start_rows(readings, method, workers)),
    ]
    report.publish({"Seeds, automatic workers and starting": rows}, readings, json_path)


if __name__ == "__main__":
    main()
