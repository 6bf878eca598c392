"""What is measured of workers on Ray, in a trainer's process of its own on the first core."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch.utils.data import RandomSampler

import pinlane
from benchmarks import contenders, trials
from benchmarks.harness import Reading
from benchmarks.pipelines.workloads import imagefolder
from benchmarks.ray.cluster import on_core
from benchmarks.ray.sleepers import BATCH_SIZE, Sleepers, sleep_on_row

_ENDLESS = 10**8
_MOST_AHEAD = 8  # batches of one worker that may be ready before the timing begins


class Plan(NamedTuple):
    """How long a trial is, and which processes beside its own count as the trainer's host."""

    rounds: int
    batches: int
    """In each round, for each worker."""
    untimed: int = 1
    """Rounds of warming up."""
    head_pids: Sequence[int] = ()
    address: str = ""


def _host_seconds(plan: Plan) -> float:
    others = [psutil.Process(pid).cpu_times() for pid in plan.head_pids]
    return time.process_time() + sum(times.user + times.system for times in others)


def _time(batches: Iterator[Any], workers: int, plan: Plan) -> list[Reading]:
    """Time whole turns of all workers, since their batches come in bursts."""
    count = plan.batches * workers
    # Only one is checked. That is slow, and batches that piled up meanwhile would be timed.
    trials.require_pinned(next(batches))
    for _ in range(max(plan.untimed * count, _MOST_AHEAD * workers) - 1):
        next(batches)
    readings = []
    for _ in range(plan.rounds):
        host = _host_seconds(plan)
        own = time.thread_time()
        began = time.perf_counter()
        for _ in range(count):
            next(batches)
        readings.append(
            {
                "batches_per_s": count / (time.perf_counter() - began),
                "thread_ms": 1e3 * (time.thread_time() - own) / count,
                "host_ms": 1e3 * (_host_seconds(plan) - host) / count,
            }
        )
    return readings


@contextlib.contextmanager
def _trainer(plan: Plan) -> Iterator[None]:
    os.environ["RAY_AUTH_MODE"] = "token"  # as the cluster has it
    import ray

    with on_core(0):
        ray.init(plan.address, logging_level="ERROR")
        try:
            yield
        finally:
            ray.shutdown()


def _ours(dataset: Any, batch_size: int, workers: int, plan: Plan) -> list[Reading]:
    sampler = RandomSampler(dataset, num_samples=_ENDLESS)
    options: Any = {"num_workers": workers, "worker_method": "ray", "pin_memory": True}
    loader = pinlane.DataLoader(dataset, batch_size, sampler=sampler, **options)
    with _trainer(plan), loader:
        batches = iter(loader)
        while not all(worker.pid for worker in loader.stats().workers):  # some are still starting
            next(batches)
        if len(loader.stats().workers) != workers:
            raise RuntimeError(f"The cluster had no room for {workers} workers.")
        return _time(batches, workers, plan)


def _ray_data(make: Callable[[Any], Any], batch_size: int, workers: int, plan: Plan) -> Any:
    contenders.prepare_peer()
    with _trainer(plan):
        import ray.data

        ray.data.DataContext.get_current().enable_progress_bars = False
        batches = make(ray.data).iter_torch_batches(batch_size=batch_size, pin_memory=True)
        with contextlib.closing(iter(batches)) as batches:
            return _time(batches, workers, plan)


def images(root: Path, batch_size: int, plan: Plan) -> list[Reading]:
    return _ours(imagefolder(root).dataset, batch_size, 1, plan)


def images_in_ray_data(root: Path, batch_size: int, plan: Plan) -> list[Reading]:
    """As its guide to images has it: `read_images`, then `map` with torchvision's transforms."""
    from PIL import Image

    dataset = imagefolder(root).dataset
    transform = dataset.transform
    labels = dataset.class_to_idx
    needed = batch_size * (plan.batches * (plan.rounds + plan.untimed) + 2 * _MOST_AHEAD)
    paths = list(itertools.islice(itertools.cycle(path for path, _ in dataset.samples), needed))

    def augment(row: dict[str, Any]) -> dict[str, Any]:
        image = transform(Image.fromarray(row["image"]))
        return {"image": image.numpy(), "label": np.int64(labels[Path(row["path"]).parent.name])}

    def make(data: Any) -> Any:
        files = data.read_images(paths, mode="RGB", include_paths=True, shuffle="files")
        return files.map(augment)

    return _ray_data(make, batch_size, 1, plan)


def images_limit(root: Path, batch_size: int, plan: Plan) -> list[Reading]:
    """The rate of the dataset's own code on the node's core, with nothing collated or sent."""
    dataset = imagefolder(root).dataset
    torch.set_num_threads(1)
    indices = itertools.cycle(range(len(dataset)))
    readings = []
    with on_core(1):
        dataset[0]
        for _ in range(plan.rounds):
            began = time.perf_counter()
            for index in itertools.islice(indices, plan.batches * batch_size):
                dataset[index]
            readings.append({"batches_per_s": plan.batches / (time.perf_counter() - began)})
    return readings


def sleepers(workers: int, plan: Plan) -> list[Reading]:
    return _ours(Sleepers(), BATCH_SIZE, workers, plan)


def sleepers_in_ray_data(workers: int, plan: Plan) -> list[Reading]:
    """A block for each batch, so that its batches come as steadily as the loader's."""
    blocks = workers * (plan.batches * (plan.rounds + plan.untimed) + 30)

    def make(data: Any) -> Any:
        return data.range(blocks * BATCH_SIZE, override_num_blocks=blocks).map(sleep_on_row)

    return _ray_data(make, BATCH_SIZE, workers, plan)
