"""Grain, set up to deliver a workload's batches in order and pinned by torch's allocator."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from benchmarks.workloads import Workload
from pinlane.cli.bench.measure import tensors

BATCHES = 10**8  # no timing reaches the end
PREFETCH = 2
LARGE_BYTES = 2**18  # a smaller array is faster in a pickle than in a segment of its own


def _convert(kind: type, function: Callable, nest: Any) -> Any:
    """Convert the leaves of one kind. torch's pytree would miss those of a BatchEncoding."""
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, Mapping):
        return {key: _convert(kind, function, value) for key, value in nest.items()}
    if isinstance(nest, list | tuple) and nest and not isinstance(nest[0], str):
        return type(nest)(_convert(kind, function, value) for value in nest)
    if dataclasses.is_dataclass(nest):
        return type(nest)(**_convert(kind, function, vars(nest)))
    return nest


def _as_arrays(nest: Any) -> Any:
    """Grain moves only NumPy arrays through shared memory."""
    return _convert(torch.Tensor, torch.Tensor.numpy, nest)


def _sample(workload: Workload, number: int) -> Any:
    sample = _as_arrays(workload.dataset[workload.index(number)])
    return list(sample) if isinstance(sample, tuple) else sample  # as default_collate does


def _batch(workload: Workload, position: int) -> Any:
    return _as_arrays(workload.batch(position))


def _pinned(batch: Any) -> Any:
    return pin_memory(_convert(np.ndarray, torch.from_numpy, batch))


def _one_torch_thread(worker: int, workers: int) -> None:
    torch.set_num_threads(1)


def prepare_processes() -> None:
    """Let Grain's worker processes start from this program, and end soon after it is timed."""
    from absl import flags
    from grain._src.python.dataset.transformations import process_prefetch

    flags.FLAGS.mark_as_parsed()  # they read flags, which only absl's main() parses
    # One that is writing to a full pipe never ends, and Grain would wait 25 s before killing it.
    process_prefetch._PROCESS_KILL_TIMEOUT_S = 1


@contextlib.contextmanager
def threads(workload: Workload, workers: int) -> Iterator[Iterator[Any]]:
    """Each thread makes and pins whole batches."""
    import grain

    batches = grain.MapDataset.range(BATCHES).map(lambda n: pin_memory(workload.batch(n)))
    stream = batches.to_iter_dataset(grain.ReadOptions(workers, PREFETCH * workers))
    with contextlib.closing(iter(stream)) as iterator:
        yield iterator


@contextlib.contextmanager
def processes(workload: Workload, workers: int) -> Iterator[Iterator[Any]]:
    """Each process makes whole batches, and a thread pins them."""
    import grain

    prepare_processes()
    size = workload.batch_size
    large = max(tensor.nbytes for tensor in tensors(workload.batch(0))) >= 4 * LARGE_BYTES
    if large and workload.collate_fn is default_collate:
        # Grain's own batching stacks straight into shared memory, which saves a copy.
        samples = grain.MapDataset.range(BATCHES * size).map(functools.partial(_sample, workload))
        batches = samples.batch(size)
    else:
        batches = grain.MapDataset.range(BATCHES).map(functools.partial(_batch, workload))
    stream = batches.to_iter_dataset(grain.ReadOptions(0, 0))
    if not large:
        options = grain.experimental.DatasetOptions(min_shm_size=LARGE_BYTES)
        stream = grain.experimental.WithOptionsIterDataset(stream, options)
    stream = stream.mp_prefetch(grain.MultiprocessingOptions(workers, PREFETCH), _one_torch_thread)
    stream = grain.experimental.ThreadPrefetchIterDataset(
        stream.map(_pinned), prefetch_buffer_size=PREFETCH
    )
    # Closed, because killed workers would leave their segments in /dev/shm.
    with contextlib.closing(iter(stream)) as iterator:
        yield iterator
