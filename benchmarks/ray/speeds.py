"""Workers on Ray against the limits of their nodes and against Ray Data, on this machine alone."""

import functools
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing import forkserver
from pathlib import Path
from typing import Any

import click

from benchmarks import report
from benchmarks.harness import MIB, Readings, isolated
from benchmarks.images.workloads import JPEGS, Files
from benchmarks.pipelines.speeds import is_installed
from benchmarks.ray import trials
from benchmarks.ray.cluster import add_node, cluster, on_core
from benchmarks.ray.isolation import ISOLATED, is_isolated
from benchmarks.ray.sleepers import BATCH_SIZE, SAMPLE_SECONDS
from benchmarks.report import Row

CONTENDERS = ("pinlane", "ray_data")
FILES = Files("jpegs", "jpg", JPEGS.sizes, batch_size=64, batches=2)
IMAGE_BYTES = 3 * 224 * 224 * 4
HOST_MS = 40
THREAD_MS = 2
_STORE_BYTES = 1024 * MIB  # Ray Data's blocks take up to 128 MiB each
_AS_IN_RAY: Any = {"worker_niceness": 15}  # its default, which the tests change


def _head_pids(nodes: Any) -> list[int]:
    """The raylet, the control store and the rest of what Ray runs on the trainer's host."""
    processes = nodes.head_node.all_processes.values()
    return [each.process.pid for kind in processes for each in kind if each.process.poll() is None]


def _nodes(count: int) -> str:
    return "1 node" if count == 1 else f"{count} nodes"


def _run(readings: Readings, name: str, trial: Callable[..., Any], *arguments: Any) -> None:
    readings[name] = isolated(name, functools.partial(trial, *arguments))


def _images(readings: Readings, sides: list[str], files: Files, plan: trials.Plan) -> None:
    """The trainer and the head have the first core, and a node with one CPU has the second."""
    with tempfile.TemporaryDirectory(prefix="pinlane-bench-") as folder:
        files.write(Path(folder))
        work = (Path(folder, files.name), files.batch_size)
        _run(readings, "imagefolder/limit", trials.images_limit, *work, plan)
        cores = os.sched_getaffinity(0)
        with on_core(0), cluster(_STORE_BYTES, **_AS_IN_RAY) as nodes:
            os.sched_setaffinity(0, cores)
            with on_core(1):
                add_node(nodes, 1, _STORE_BYTES)
            plan = plan._replace(head_pids=_head_pids(nodes), address=nodes.address)
            runs = {"pinlane": trials.images, "ray_data": trials.images_in_ray_data}
            for side in sides:
                _run(readings, f"imagefolder/{side}", runs[side], *work, plan)


def _sleepers(readings: Readings, sides: list[str], sizes: dict[int, int], plan: Any) -> None:
    """`sizes` has the number of workers for each number of nodes. All share the cores."""
    runs = {"pinlane": trials.sleepers, "ray_data": trials.sleepers_in_ray_data}
    with cluster(**_AS_IN_RAY) as nodes:
        plan = plan._replace(head_pids=_head_pids(nodes), address=nodes.address)
        for count, workers in sizes.items():
            while len(nodes.worker_nodes) < count:
                add_node(nodes, workers // count)
            # Ray Data is slow to start, and comes closest on one node, so it runs only there.
            for side in (side for side in sides if side == "pinlane" or count == 1):
                _run(readings, f"{_nodes(count)}/{side}", runs[side], workers, plan)


def _image_rows(readings: Readings, batch_size: int) -> Iterator[Row]:
    def figure(side: str, name: str = "batches_per_s") -> float | None:
        return readings.median(f"imagefolder/{side}", name)

    speed = functools.partial(Row, "imagefolder", "batches/s", figure("pinlane"))
    yield speed("limit", figure("limit"), 0.9, note="the dataset's own code on the node's core")
    yield speed("ray_data", figure("ray_data"))
    size = f"a batch of {batch_size * IMAGE_BYTES / 1e6:.1f} MB"
    for name, who, most in ("host_ms", "host", HOST_MS), ("thread_ms", "loop's thread", THREAD_MS):
        cost = functools.partial(Row, f"imagefolder, {who}", "ms of CPU", figure("pinlane", name))
        yield cost("target", most, at_most=1, note=size)
        yield cost("ray_data", figure("ray_data", name), note=size)


def _sleeper_rows(readings: Readings, sizes: dict[int, int]) -> Iterator[Row]:
    for count, workers in sizes.items():
        name = _nodes(count)
        ours = functools.partial(readings.median, f"{name}/pinlane")
        speed = functools.partial(Row, name, "batches/s", ours("batches_per_s"))
        yield speed("linear", workers / (BATCH_SIZE * SAMPLE_SECONDS), 0.9)
        if count == 1:
            yield speed("ray_data", readings.median(f"{name}/ray_data", "batches_per_s"))
        for figure, who in ("host_ms", "host"), ("thread_ms", "loop's thread"):
            if count > 1:
                alone = readings.median("1 node/pinlane", figure)
                yield Row(f"{name}, {who}", "ms of CPU", ours(figure), "1 node", alone, at_most=1.1)


def _estimates(readings: Readings, batch_size: int) -> Iterator[Row]:
    """On paper: what one core of the trainer's host could receive, against what a link carries."""
    if host_ms := readings.median("imagefolder/pinlane", "host_ms"):
        for gigabits in (10, 100):
            link = gigabits * 1e9 / 8 / IMAGE_BYTES
            one_core = batch_size * 1e3 / host_ms
            note = f"an estimate: filling the link takes {link / one_core:.1f} cores"
            yield Row("one core", "images/s", one_core, f"{gigabits} Gbit/s", link, note=note)


@click.command(help=f"{__doc__} It runs itself through benchmarks.ray.isolation.")
@report.choose("-w", "--workload", "names", among=("imagefolder", "sleepers"))
@report.choose("-c", "--contender", "sides", among=CONTENDERS)
@click.option("--tiny", is_flag=True, help="Small batches and two workers, to try the code.")
@report.options(rounds=3, seconds=1.5)
def main(names, sides, tiny, rounds, seconds, fresh, json_path):
    if not (is_installed("ray") and is_installed("torchvision")):
        raise click.ClickException("This needs Ray and torchvision: `make bench BENCH=ray`.")
    if not is_isolated():
        os.execv(sys.executable, [*ISOLATED, sys.executable, "-m", __package__, *sys.argv[1:]])
    multiprocessing.set_forkserver_preload([] if fresh else ["benchmarks.ray.trials"])
    forkserver.ensure_running()  # now, while this process may use every core
    files = FILES.tiny() if tiny else FILES
    sizes = {1: 1, 2: 2} if tiny else {1: 4, 2: 8, 4: 16}
    readings = Readings()
    if "imagefolder" in names:  # at some five batches a second
        # The first twenty or so go to pages of the object stores that have never been written.
        plan = trials.Plan(rounds, max(round(8 * seconds), 1), untimed=2)
        _images(readings, sides, files, plan)
    if "sleepers" in names:
        turns = max(round(seconds / (BATCH_SIZE * SAMPLE_SECONDS)), 1)
        _sleepers(readings, sides, sizes, trials.Plan(rounds, turns))
    tables = {
        "ImageFolder on another node": list(_image_rows(readings, files.batch_size)),
        "Samples that sleep": list(_sleeper_rows(readings, sizes)),
        "Where one trainer binds": list(_estimates(readings, files.batch_size)),
    }
    report.publish(tables, readings, json_path)
