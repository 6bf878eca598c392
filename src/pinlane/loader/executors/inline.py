"""Batches made in the trainer's own thread, for `num_workers=0`."""

import contextlib
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from pinlane.loader.delivery.local import LocalBatches
from pinlane.loader.executors.base import Executor, Task
from pinlane.loader.fetch.fetcher import END, Fetcher
from pinlane.loader.resume.epoch import Epochs, world
from pinlane.loader.resume.in_trainer import InlineLog
from pinlane.loader.resume.position import Progress
from pinlane.loader.sampling.seeds import PrivateGenerators, Seeds


class InlineExecutor(Executor):
    """Makes each batch inside `submit`.

    It fetches nothing ahead, because the dataset shares the trainer's random generators.
    """

    profiler_name = "InlineIterator"
    fetches_ahead = False

    def begin(self, epochs: Epochs, progress: Progress) -> None:
        fetch = self._options.fetch
        if isinstance(fetch.dataset, IterDataPipe | MapDataPipe):
            apply_sharding(fetch.dataset, *world())
        self._local = LocalBatches(self._delivery, fetch, self._recorder)
        self._fetcher = Fetcher(fetch, self._local.collator)
        self._generators = PrivateGenerators() if fetch.seeded else contextlib.nullcontext()
        self._log = InlineLog(self._options, epochs, progress, self._fetcher, self._generators)

    def before_next(self) -> None:
        self._log.before_next()

    def submit(self, task: Task) -> None:
        try:
            self._log.before_fetch(task.batch)
            self._local.begin()
            seeds = tuple.__new__(Seeds, task.batch.seeds)  # the class itself is a Python call
            with self._generators:
                box = [self._fetcher.batch(task.batch.indices, seeds)]
            if box[0] is END:
                task.ended = True
            else:
                task.made = self._finish(box, task)
        except Exception as error:
            task.error = error
        task.position = self._log.after_fetch()
        task.done = True

    def take(self, task: Task) -> Any:
        batch = task.made
        task.made = None
        return batch

    def _finish(self, box: list[Any], task: Task) -> Any:
        task.timing = self._fetcher.timing
        task.skipped = self._fetcher.skipped
        return self._local.finish(box)
