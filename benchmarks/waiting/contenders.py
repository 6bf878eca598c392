"""Each loader, set up to deliver a waiting workload's batches in order, epoch after epoch.

Every peer fetches as many samples at once as the workload allows, and may run WINDOW samples
ahead of a slow one. torch and pinlane also pin their batches; the peers are spared that.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.contenders import Stoppable, drop_in
from benchmarks.grain_peer import prepare_processes
from benchmarks.waiting.datasets import LENGTH, Sleeping
from benchmarks.waiting.workloads import Workload

Batches = Iterator[Iterator[Any]]
WINDOW = 500  # Grain's default
# With a task for each sample, a peer's own Python holds the GIL for much of the time. Grain also
# looks at every finished task whenever it hands one out, so once it is behind it stays behind.
TASK_SAMPLES = 4


def _epochs(epoch: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(epoch))


def _collate(samples: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    arrays, indices = zip(*samples, strict=True)
    return np.stack(arrays), np.array(indices)


def _collate_tasks(tasks: list[list[Any]]) -> tuple[np.ndarray, np.ndarray]:
    return _collate([sample for task in tasks for sample in task])


def _fetch(dataset: Sleeping, indices: list[int]) -> list[Any]:
    return [dataset[index] for index in indices]


class _Indices:
    """The indices that a peer reads in one pass: of one epoch, or of all if it may read ahead."""

    def __init__(self, workload: Workload) -> None:
        self._epoch = workload.epoch_samples
        self._length = LENGTH if workload.reads_ahead else self._epoch

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> int:
        if position >= self._length:
            raise IndexError(position)
        return position % self._epoch

    def __iter__(self) -> Iterator[int]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        return "indices"


@contextlib.contextmanager
def loader(name: str, workload: Workload, dataset: Sleeping, **options: Any) -> Batches:
    """torch's DataLoader or pinlane's, with the workload's workers unless `options` differ."""
    options = {"num_workers": workload.workers} | options
    yield _epochs(
        drop_in(name)(
            dataset,
            workload.batch_size,
            sampler=range(workload.epoch_samples),
            pin_memory=True,
            persistent_workers=options["num_workers"] != 0,
            **options,
        )
    )


def _dealt_task(workload: Workload, number: int) -> list[int]:
    """Grain deals tasks to its workers in turn. Number them so that each makes whole batches."""
    turn, worker = divmod(number, workload.workers)
    own_batch, part = divmod(turn * TASK_SAMPLES, workload.batch_size)
    first = (own_batch * workload.workers + worker) * workload.batch_size + part
    return list(range(first, first + TASK_SAMPLES))


@contextlib.contextmanager
def _grain(workload: Workload, dataset: Sleeping, processes: bool) -> Batches:
    import grain

    if processes:
        numbers = grain.MapDataset.range(LENGTH // TASK_SAMPLES)
        tasks = numbers.map(functools.partial(_dealt_task, workload))
        reading = grain.ReadOptions(
            workload.concurrency, WINDOW // TASK_SAMPLES // workload.workers
        )
    else:
        tasks = grain.MapDataset.source(_Indices(workload)).batch(TASK_SAMPLES, batch_fn=list)
        reading = grain.ReadOptions(workload.fetchers, WINDOW // TASK_SAMPLES)
    stream = tasks.map(functools.partial(_fetch, dataset)).to_iter_dataset(reading)
    batches = stream.batch(workload.batch_size // TASK_SAMPLES, batch_fn=_collate_tasks)
    if processes:
        prepare_processes()
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(workload.workers, 4))
    if workload.step_seconds:  # or Grain would gather and stack each batch between two steps
        batches = grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=4)

    def epochs() -> Iterator[Any]:
        while True:
            yield from batches

    with contextlib.closing(epochs()) as iterator:  # which closes Grain's iterator too
        yield iterator


def _spdl_builder(indices: Iterable[int], dataset: Sleeping, size: int, threads: int) -> Any:
    """The executor bounds the fetches. An ordered stage's `concurrency` is only its window."""
    from spdl.pipeline import PipelineBuilder

    executor = ThreadPoolExecutor(threads)
    fetch = functools.partial(_fetch, dataset)
    return (
        PipelineBuilder()
        .add_source(indices)
        .aggregate(TASK_SAMPLES)
        .pipe(fetch, concurrency=WINDOW // TASK_SAMPLES, executor=executor, output_order="input")
        .aggregate(size // TASK_SAMPLES)
        .pipe(_collate_tasks)
        .add_sink(4)
    )


_SPDL_OPTIONS = {"num_threads": 2, "use_thread_output_queue": True}


def _no_hooks(stage: object) -> list:
    return []


@contextlib.contextmanager
def _spdl_threads(workload: Workload, dataset: Sleeping) -> Batches:
    def epochs() -> Iterator[Any]:
        while True:
            source = Stoppable(_Indices(workload))
            builder = _spdl_builder(source, dataset, workload.batch_size, workload.fetchers)
            pipeline = builder.build(**_SPDL_OPTIONS, task_hook_factory=_no_hooks)
            with pipeline.auto_stop():
                try:
                    yield from pipeline
                finally:
                    source.stop_and_drain(pipeline)

    with contextlib.closing(epochs()) as batches:
        yield batches


@contextlib.contextmanager
def _spdl_processes(workload: Workload, dataset: Sleeping) -> Batches:
    """A pipeline in each process, which makes every `workers`-th batch."""
    from spdl.pipeline import run_pipeline_in_subprocess

    size = workload.batch_size
    sources = []
    streams = []
    for worker in range(workload.workers):
        firsts = range(worker * size, LENGTH, workload.workers * size)
        indices = itertools.chain.from_iterable(range(first, first + size) for first in firsts)
        sources.append(Stoppable(indices))
        config = _spdl_builder(sources[-1], dataset, size, workload.concurrency).get_config()
        streams.append(
            run_pipeline_in_subprocess(config, **_SPDL_OPTIONS, task_hook_factory=_no_hooks)
        )
    outputs = [iter(stream) for stream in streams]
    yield map(next, itertools.cycle(outputs))
    for source, output in zip(sources, outputs, strict=True):
        source.stop_and_drain(output)


@contextlib.contextmanager
def _torchdata(workload: Workload, dataset: Sleeping, method: str) -> Batches:
    """Its window is two tasks per fetcher, which only `prebatch` can widen.

    It cannot run threads inside its processes, so with those each fetcher is a process.
    """
    from torchdata import nodes

    if workload.epoch_batches:  # all threads share an epoch's first batch
        prebatch = workload.batch_size // workload.fetchers
    else:
        prebatch = -(-WINDOW // (2 * workload.fetchers))
    samples = nodes.ParallelMapper(
        nodes.IterableWrapper(_Indices(workload)),
        dataset.__getitem__,
        workload.fetchers,
        method=method,
        snapshot_frequency=0,
        prebatch=prebatch,
    )
    batches = nodes.Mapper(nodes.Batcher(samples, workload.batch_size), _collate)
    if workload.reads_ahead:  # stack during the trainer's step, as for Grain
        batches = nodes.Prefetcher(batches, 4, snapshot_frequency=0)
    yield _epochs(nodes.Loader(batches))


Setup = Callable[[Workload, Sleeping], contextlib.AbstractContextManager[Iterator[Any]]]


def setups(contender: str, workload: Workload) -> dict[str, Setup]:
    """The ways to set a contender up for a workload, by name. The best one counts."""
    if contender == "torch":
        return {contender: functools.partial(loader, contender)}
    if contender == "pinlane-options":
        return {contender: functools.partial(loader, "pinlane", **workload.options)}
    threads, processes = {
        "grain": [functools.partial(_grain, processes=flag) for flag in (False, True)],
        "spdl": [_spdl_threads, _spdl_processes],
        "torchdata": [functools.partial(_torchdata, method=each) for each in ("thread", "process")],
    }[contender]
    # Processes can help only where samples need the GIL, which plain sleeps do not.
    extra = {f"{contender}-processes": processes} if workload.concurrency > 1 else {}
    return {f"{contender}-threads": threads} | extra


PEERS = ("grain", "spdl", "torchdata")
CONTENDERS = ("torch", "pinlane-options", *PEERS)
