"""The samplers and datasets inside a loader's own, and how each is told the epoch."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils import data

from pinlane.loader.options import Options


def set_epoch(options: Options, epoch: int) -> None:
    """Tell the dataset and the samplers, where they have the method."""
    _tell([*_datasets_in(options.fetch.dataset), *sampler_chain(options.index_sampler)], epoch)


def epoch_of(part: Any) -> int | None:
    """Return what a sampler's or a dataset's `set_epoch` has set, if it can be read."""
    if hasattr(part, "set_epoch"):
        for name in ("epoch", "_epoch", "current_epoch", "_current_epoch"):
            if type(epoch := getattr(part, name, None)) is int:
                return epoch
    return None


def set_sampler_epoch(options: Options, epoch: int) -> None:
    """Tell the samplers alone."""
    _tell(sampler_chain(options.index_sampler), epoch)


def set_dataset_epoch(dataset: Any, epoch: int) -> None:
    """Tell a worker's copy of the dataset."""
    _tell(_datasets_in(dataset), epoch)


def _tell(parts: Iterable[Any], epoch: int) -> None:
    for part in {id(part): part for part in parts}.values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def _datasets_in(dataset: Any) -> Iterator[Any]:
    """The datasets inside torch's wrappers. One with its own `set_epoch` answers for its parts."""
    if callable(getattr(dataset, "set_epoch", None)):
        yield dataset
    elif isinstance(dataset, data.Subset):
        yield from _datasets_in(getattr(dataset, "dataset", None))
    elif isinstance(dataset, data.ConcatDataset | data.ChainDataset | data.StackDataset):
        parts = getattr(dataset, "datasets", ())
        if isinstance(parts, list | tuple | dict):  # a ChainDataset's generator would be used up
            for part in parts.values() if isinstance(parts, dict) else parts:
                yield from _datasets_in(part)


def sampler_chain(sampler: Any, depth: int = 8) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    yield sampler
    for name in ("batch_sampler", "sampler"):
        if depth and (inner := getattr(sampler, name, None)) is not None:
            yield from sampler_chain(inner, depth - 1)


def samples_skipped(sampler: Any) -> int:
    """How many of this rank's samples Accelerate's `skip_first_batches` leaves out."""
    kind = type(sampler)
    if (kind.__module__, kind.__name__) != ("accelerate.data_loader", "SkipBatchSampler"):
        return 0
    whole = sampler.batch_sampler
    size = getattr(whole, "batch_size", None) or 0
    if getattr(whole, "split_batches", False):
        size //= whole.num_processes
    return int(sampler.skip_batches * size) + samples_skipped(whole)
