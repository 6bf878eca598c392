"""What is measured of a loader, inside that contender's own process."""

import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch

from benchmarks import contenders
from benchmarks.harness import MIB, Reading, locked_bytes, locked_ranges
from benchmarks.workloads import Workload, build
from pinlane.cli.bench.measure import digest, tensors, time_batches, touch
from pinlane.system.mappings import keep_freed_memory

SHORT_EPOCH_BATCHES = 8


def _keys_sorted(batch: Any) -> Any:
    """Grain's processes sort a dict's keys, which makes no batch wrong."""
    return dict(sorted(batch.items())) if type(batch) is dict else batch


def check(workload: Workload, position: int, batch: Any) -> None:
    """Raise unless the batch is the right one, and the kernel holds all of it locked."""
    if digest(_keys_sorted(batch)) != digest(_keys_sorted(workload.batch(position))):
        raise RuntimeError(f"Batch {position} is not what the dataset and collate_fn give.")
    require_pinned(batch)


def require_pinned(batch: Any) -> None:
    """Raise unless the kernel holds all of the batch locked."""
    locked = locked_ranges()
    for tensor in tensors(batch):
        first = tensor.data_ptr()
        last = tensor.data_ptr() + tensor.nbytes - 1
        if not any(first in span and last in span for span in locked):
            raise RuntimeError("A batch is not pinned. Is `ulimit -l` high enough?")


def resident_bytes() -> int:
    trainer = psutil.Process()
    return sum(p.memory_full_info().pss for p in (trainer, *trainer.children(recursive=True)))


def _settle(batches: Iterator[Any], seconds: float) -> int:
    """Consume batches for this long after the first, which includes starting. Returns how many."""
    deadline = math.inf
    for count, batch in enumerate(batches, 1):
        touch(batch)
        deadline = min(deadline, time.perf_counter() + seconds)
        if time.perf_counter() >= deadline:
            return count
    raise RuntimeError("The loader ended during its warm-up.")


def steady(
    contender: str,
    make: Callable[[], Workload],
    workers: int,
    seconds: float,
    settle: float = 0,
    **options: Any,
) -> Reading:
    """Speed, trainer CPU and memory in the middle of a long epoch.

    `settle` is seconds of extra warm-up, and `options` go to the DataLoader.
    """
    workload = build(make)
    locked = []
    sizes = []

    def watch(batch: Any) -> None:
        locked.append(locked_bytes())
        sizes.append(sum(tensor.nbytes for tensor in tensors(batch)))

    with contenders.CONTENDERS[contender](workload, workers, **options) as batches:
        settled = _settle(batches, settle) if settle else 0
        speed = time_batches(batches, seconds, workers, watch)
        resident = resident_bytes()
        # Checked last, once memory has been reused many times, and so that the reference
        # batch leaves no mark on the heap that is being measured.
        check(workload, settled + speed.consumed, next(batches))
    return {
        "batches_per_s": speed.batches_per_s,
        "cpu_ms": speed.cpu_ms,
        "locked_mib": max(locked) / MIB,
        "resident_mib": resident / MIB,
        "batch_mib": max(sizes) / MIB,
    }


def start(contender: str, make: Callable[[], Workload], workers: int, seconds: float) -> Reading:
    """Time to the process's very first batch, and of short epochs that start their own workers."""
    workload = make()
    loader_class = contenders.drop_in(contender)
    began = epoch_began = time.perf_counter()
    loader = loader_class(
        workload.dataset,
        workload.batch_size,
        sampler=range(SHORT_EPOCH_BATCHES * workload.batch_size),
        num_workers=workers,
        collate_fn=workload.collate_fn,
        pin_memory=True,
    )
    first = None
    epochs = []
    while len(epochs) < 2 or epoch_began - began < seconds / 2:
        for batch in loader:
            touch(batch)
            first = first or time.perf_counter() - began
        epochs.append(time.perf_counter() - epoch_began)
        epoch_began += epochs[-1]
    check(workload, SHORT_EPOCH_BATCHES - 1, batch)
    return {"first_batch_ms": 1e3 * first, "epoch_ms": 1e3 * statistics.median(epochs)}


def _rate(steps: Iterator[None], seconds: float, rates: multiprocessing.SimpleQueue) -> None:
    torch.set_num_threads(1)
    keep_freed_memory()  # as pinlane's workers do: page faults are no part of a limit
    for duration in (seconds / 5, seconds):
        began = time.perf_counter()
        count = 0
        while not count or time.perf_counter() - began < duration:
            next(steps)
            count += 1
    rates.put(count / (time.perf_counter() - began))


def rate_on_all(steps: Iterator[None], workers: int, seconds: float) -> Reading:
    """Steps per second, summed over forked processes that each run their own copy of `steps`."""
    rates = multiprocessing.SimpleQueue()
    processes = [
        multiprocessing.Process(target=_rate, args=(steps, seconds, rates)) for _ in range(workers)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            raise RuntimeError("The dataset failed; its traceback is above.")
    return {"batches_per_s": sum(rates.get() for _ in processes)}


def _fetch_only(workload: Workload) -> Iterator[None]:
    for position in itertools.count():
        for index in workload.indices(position):
            workload.dataset[index]
        yield


def limit(make: Callable[[], Workload], workers: int, seconds: float) -> Reading:
    """The rate at which the workers could call `__getitem__` if they did nothing else."""
    return rate_on_all(_fetch_only(make()), workers, seconds)
