"""What the iterators with and without workers share."""

import contextlib
from abc import ABC, abstractmethod
from time import perf_counter
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch.utils.data import IterableDataset

from pinlane.accelerator.fences import own_streams_only
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.fetch.fetcher import Recipe
from pinlane.loader.resume.epoch import Epochs
from pinlane.loader.resume.position import Progress
from pinlane.loader.stats import Recorder
from pinlane.system import forks, torch_private
from pinlane.system.warn import warn
from pinlane.transfers.api import Uploader

if TYPE_CHECKING:
    from pinlane.loader.dataloader import DataLoader

_NO_SPAN = contextlib.nullcontext()


def span(name: str) -> contextlib.AbstractContextManager[Any]:
    """A span for torch.profiler, which costs ten microseconds and so is made only when it runs."""
    return torch.profiler.record_function(name) if torch_private.profiler_enabled() else _NO_SPAN


class LoaderIterator(ABC):
    """Holds no reference to its loader and is in no cycle, so `break` ends its workers at once."""

    def __init__(
        self,
        loader: "DataLoader[Any]",
        delivery: Delivery,
        uploader: Uploader | None,
        recorder: Recorder,
    ) -> None:
        self.recipe = Recipe(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            iterable=isinstance(loader.dataset, IterableDataset),
            batched=loader.batch_sampler is not None,
            drop_last=loader.drop_last,
            batch_size=loader.batch_size,
        )
        self.epochs = Epochs(loader, self.recipe.iterable)
        self.delivery = delivery
        self.generation = forks.generation
        self.progress: Progress
        self.failure: str | None = None
        """Why it can give no more batches. Ending quietly would look like a short epoch."""
        self._uploader = uploader
        self._own_streams_only = delivery.options.uploads or delivery.options.current_stream
        self._recorder = recorder
        self._index_sampler = loader._index_sampler
        self._has_workers = loader.num_workers > 0
        self._reported_length: int | None = None
        self._left_at = 0.0
        self._span = f"enumerate(DataLoader)#{type(self).__name__}.__next__"  # what tools look for

    def begin(self, reported_length: int | None, last: Progress, saved: Progress | None) -> None:
        self._reported_length, self._left_at = reported_length, 0.0
        with self.epochs.begin(last, saved) as self.progress:
            self._begin()

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _next(self) -> Any: ...

    def close(self, reason: str = "it was closed") -> None:
        self.failure = self.failure or reason
        if self._uploader is not None:
            self._uploader.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        progress = self.progress
        if progress.finished:
            raise StopIteration
        began = perf_counter()
        token = own_streams_only.set(True) if self._own_streams_only else None
        try:
            if torch_private.profiler_enabled():
                with span(self._span):
                    batch = self._next()
            else:
                batch = self._next()
        finally:
            if token is not None:
                own_streams_only.reset(token)
        progress.yielded += 1
        if self._reported_length is not None and progress.yielded > self._reported_length:
            self._warn_of_length()
        recorder = self._recorder
        recorder.train += began - (self._left_at or began)
        self._left_at = perf_counter()
        recorder.wait += self._left_at - began
        return batch

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __getstate__(self) -> NoReturn:
        # Stock's type of error, which programs catch.
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled; use state_dict()")

    def _warn_of_length(self) -> None:
        hint = " Each worker has a copy of it: split the work by get_worker_info()."
        warn(
            f"Length of IterableDataset {self.recipe.dataset} was reported to be "
            f"{self._reported_length}(when accessing len(dataloader)), but "
            f"{self.progress.yielded} samples have been fetched.{hint if self._has_workers else ''}"
        )
