"""Each loader, set up to deliver a workload's batches in order and pinned.

All but pinlane pin through `lockdev`, which cannot be removed again, so a process runs one
contender only. Each peer has the fastest arrangement that we found among those it documents, and
gets whole batches as its tasks, which costs it less than a task per sample.
"""

import collections
import contextlib
import functools
import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

import pinlane
from benchmarks import grain_peer, lockdev
from benchmarks.workloads import Workload
from pinlane.cli.bench.measure import tensors

Batches = Iterator[Iterator[Any]]
PREFETCH = 2  # batches per worker; torch's default


def drop_in(contender: str) -> type[torch.utils.data.DataLoader]:
    """Make this process able to pin for stock or pinlane, and return that DataLoader class."""
    if contender.startswith("pinlane"):
        return pinlane.DataLoader
    lockdev.install()
    return torch.utils.data.DataLoader


@contextlib.contextmanager
def _loader(contender: str, workload: Workload, workers: int, **options: Any) -> Batches:
    options = {"num_workers": workers} | options
    loader = drop_in(contender)(
        workload.dataset,
        workload.batch_size,
        collate_fn=workload.collate_fn,
        pin_memory=True,
        persistent_workers=workers > 0,
        **options,
    )
    yield iter(loader)


def imports_of(contenders: Iterable[str]) -> list[str]:
    """The modules that take these contenders longer to import than to time."""
    return ["grain"] if any(name.startswith("grain") for name in contenders) else []


def prepare_peer() -> None:
    """Let this process pin through torch's allocator."""
    lockdev.install()
    torch.set_num_threads(1)  # as in stock's workers; otherwise they fight over the cores


@contextlib.contextmanager
def _nodes(workload: Workload, workers: int) -> Batches:
    """Pinning in the mapper's threads is faster than a PinMemory node behind them."""
    from torchdata import nodes

    prepare_peer()
    node = nodes.ParallelMapper(
        nodes.IterableWrapper(itertools.count()),
        lambda position: pin_memory(workload.batch(position)),
        workers,
        method="thread",
        snapshot_frequency=0,
    )
    yield iter(nodes.Loader(node))


class Stoppable:
    """A source that can be ended, even in a forked process.

    An SPDL pipeline that is stopped in mid-stream takes seconds to end, and prints tracebacks.
    """

    def __init__(self, items: Iterable[int]) -> None:
        self._items = items
        self._stopped = multiprocessing.RawValue("b")

    def __iter__(self) -> Iterator[int]:
        return itertools.takewhile(lambda _: not self._stopped.value, self._items)

    def stop_and_drain(self, outputs: Iterable[Any]) -> None:
        """End the source, and take what is still on its way to `outputs`."""
        self._stopped.value = True
        collections.deque(outputs, maxlen=0)


@contextlib.contextmanager
def _spdl_threads(workload: Workload, workers: int) -> Batches:
    from spdl.pipeline import PipelineBuilder

    prepare_peer()
    source = Stoppable(itertools.count())
    pipeline = (
        PipelineBuilder()
        .add_source(source)
        .pipe(workload.batch, concurrency=workers, output_order="input")
        .pipe(pin_memory)
        .add_sink(PREFETCH * workers)
        .build(
            num_threads=workers + 1, use_thread_output_queue=True, task_hook_factory=lambda _: []
        )
    )
    with pipeline.auto_stop():
        yield iter(pipeline)
        source.stop_and_drain(pipeline)


@contextlib.contextmanager
def _spdl_processes(workload: Workload, workers: int) -> Batches:
    """A shared-memory arena for each process is two to five times as fast as a process pool."""
    from spdl.pipeline import SharedMemorySegmentPool, _arena, iterate_in_subprocess

    prepare_peer()
    # SPDL unregisters each segment twice, and Python prints a traceback for every one.
    _arena._pool._attach = SharedMemory
    nbytes = 2 * sum(tensor.nbytes for tensor in tensors(workload.batch(0))) + 2**20
    positions = [Stoppable(itertools.count(worker, workers)) for worker in range(workers)]
    sources = [
        iterate_in_subprocess(
            functools.partial(map, workload.batch, each),
            arena=SharedMemorySegmentPool(nbytes, PREFETCH + 1),
            buffer_size=PREFETCH,
        )
        for each in positions
    ]
    streams = [iter(source) for source in sources]
    yield map(pin_memory, map(next, itertools.cycle(streams)))
    for each, stream in zip(positions, streams, strict=True):
        each.stop_and_drain(stream)


def _grain(setup: Callable, workload: Workload, workers: int) -> contextlib.AbstractContextManager:
    prepare_peer()
    return setup(workload, workers)


CONTENDERS = {
    "pinlane": functools.partial(_loader, "pinlane"),
    "stock": functools.partial(_loader, "stock"),
    "pinlane-0": lambda workload, _: _loader("pinlane", workload, 0),
    "stock-0": lambda workload, _: _loader("stock", workload, 0),
    "nodes": _nodes,
    "spdl-threads": _spdl_threads,
    "spdl-processes": _spdl_processes,
    "grain-threads": functools.partial(_grain, grain_peer.threads),
    "grain-processes": functools.partial(_grain, grain_peer.processes),
}
GRAIN = ("grain-threads", "grain-processes")
PEERS = ("stock", "stock-0", "nodes", "spdl-threads", "spdl-processes", *GRAIN)
