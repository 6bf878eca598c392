"""A loader's options as frozen records. The engine never reads the loader itself."""

import dataclasses
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from pinlane.system import torch_private


@dataclass(frozen=True)
class ExtraOptions:
    """The options that torch's loader does not have. `DataLoader` documents them."""

    device: Any = None
    fence: str = "all_streams"
    max_worker_restarts: int = 0
    track_rng: bool = False

    def __post_init__(self) -> None:
        if self.fence not in ("all_streams", "current_stream"):
            raise ValueError(f"fence must be 'all_streams' or 'current_stream'; got {self.fence!r}")
        _check_integer("max_worker_restarts", self.max_worker_restarts, least=0)


EXTRA_NAMES = tuple(field.name for field in dataclasses.fields(ExtraOptions))


def _check_integer(name: str, value: Any, least: int) -> None:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be an integer from {least} up; got {value!r}")


@dataclass(frozen=True)
class FetchOptions:
    """What it takes to turn indices into a batch. Each worker gets a copy."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    iterable: bool
    batched: bool
    """False with `batch_size=None`, where one sample is a whole batch."""
    drop_last: bool
    batch_size: int | None


@dataclass(frozen=True)
class Options:
    """All of a loader's options, as they were when it was read."""

    fetch: FetchOptions
    extra: ExtraOptions
    sampler: Any
    batch_sampler: Any
    index_sampler: Any
    """Whichever of the two gives the indices of each batch."""
    generator: torch.Generator | None
    num_workers: int
    prefetch_factor: int
    persistent_workers: bool
    in_order: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    context: Any
    pin_memory: bool
    pin_memory_device: str
    reported_length: int | None
    """What `len()` said of an iterable dataset, if it was asked."""

    @classmethod
    def read(cls, loader: torch.utils.data.DataLoader[Any], extra: ExtraOptions) -> "Options":
        """Read torch's own attributes of any DataLoader."""
        fetch = FetchOptions(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            iterable=isinstance(loader.dataset, IterableDataset),
            batched=torch_private.auto_collation(loader),
            drop_last=loader.drop_last,
            batch_size=loader.batch_size,
        )
        return cls(
            fetch=fetch,
            extra=extra,
            sampler=loader.sampler,
            batch_sampler=loader.batch_sampler,
            index_sampler=torch_private.index_sampler(loader),
            generator=loader.generator,
            num_workers=loader.num_workers,
            prefetch_factor=loader.prefetch_factor or 0,
            persistent_workers=loader.persistent_workers,
            in_order=loader.in_order,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            context=loader.multiprocessing_context or torch.multiprocessing,
            pin_memory=bool(loader.pin_memory),
            pin_memory_device=str(loader.pin_memory_device or ""),
            reported_length=torch_private.reported_length(loader),
        )

    def check(self) -> None:
        """Refuse what torch's loader refuses only in `iter()`, with its type of error."""
        if self.num_workers == 0 and self.timeout != 0:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        if self.num_workers > 0 and not self.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
