"""Batches fetched ahead by threads of the trainer's own process: `concurrency=` without workers."""

import contextlib
import functools
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from pinlane.arrays import tensors
from pinlane.loader.contents.walk import walk
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.executors.base import Suspect, Task
from pinlane.loader.executors.inline import InlineExecutor
from pinlane.loader.fetch.concurrency import ConcurrentReader
from pinlane.loader.options import Options
from pinlane.loader.resume.epoch import Epochs
from pinlane.loader.resume.position import Progress
from pinlane.loader.sampling.seeds import Seeds, fingerprint
from pinlane.loader.stats import Recorder

_MEASURE_EVERY = 16  # batches; finding a batch's size takes a walk over it


class ThreadExecutor(InlineExecutor):
    """Fetches on threads or asyncio tasks, and collates inside `take`."""

    fetches_ahead = True

    def __init__(self, options: Options, delivery: Delivery, recorder: Recorder) -> None:
        super().__init__(options, delivery, recorder)
        self._reader: ConcurrentReader | None = None
        self._reading: list[Task] = []
        self._news: SimpleQueue[None] = SimpleQueue()
        self._generators_before: object = None
        self._taken = 0

    def begin(self, epochs: Epochs, progress: Progress) -> None:
        super().begin(epochs, progress)
        wake = functools.partial(self._news.put, None)
        self._reader = ConcurrentReader(self._fetcher.reader, self._options.fetch.concurrency, wake)

    def before_next(self) -> None:
        super().before_next()
        if self._options.wants_repeatable and not self._recorder.warned_of_draws:
            self._generators_before = fingerprint()

    def submit(self, task: Task) -> None:
        assert self._reader is not None
        task.made = self._reader.start(self._indices(task), Seeds(*task.batch.seeds))
        self._reading.append(task)

    def poll(self, seconds: float) -> None:
        # Ctrl-C may lose a wake-up, but no batch, since `collect` looks at the readings themselves.
        with contextlib.suppress(Empty):
            self._news.get(timeout=seconds)

    def collect(self, news: None) -> list[Task]:
        while not self._news.empty():
            self._news.get()
        done = [task for task in self._reading if not task.made.left]
        for task in done:
            task.done = True
            self._reading.remove(task)
        return done

    def take(self, task: Task) -> Any:
        if self._generators_before is not None:
            # The trainer has drawn nothing since `next()` began, so any change is the dataset's.
            self.drew_globally |= fingerprint() != self._generators_before
            self._generators_before = None
        self._local.begin()
        fetched = super().take(task).result()
        with contextlib.nullcontext() if self._fetcher.by_default else self._generators:
            box = [self._fetcher.collate(fetched, self._indices(task), Seeds(*task.batch.seeds))]
        del fetched
        batch = self._finish(box, task)
        if self._taken % _MEASURE_EVERY == 0:
            self.batch_bytes = max(self.batch_bytes, self._size_of(batch), 1)
        self._taken += 1
        return batch

    def vacancies(self, each: int) -> int:
        return max(each - len(self._reading), 0)

    def blame(self, task: Task | None) -> Suspect:
        assert self._reader is not None
        return Suspect(None, self._reader.explain_timeout())

    def stop(self, grace: float = 0) -> None:
        if self._reader is not None:
            self._reader.close()
        self._news.put(None)  # for a thread that waits in `next()`

    def _size_of(self, batch: Any) -> int:
        dataset = self._options.fetch.dataset
        finds = walk(
            batch, (torch.Tensor, np.ndarray), enter=lambda find: find.value is not dataset
        )
        arrays = [find.value for find in finds if not find.is_static]
        return sum(a.nbytes for a in arrays if isinstance(a, np.ndarray) or tensors.is_dense(a))

    def _indices(self, task: Task) -> Any:
        return task.batch.indices if self._options.fetch.batched else (task.batch.indices,)
