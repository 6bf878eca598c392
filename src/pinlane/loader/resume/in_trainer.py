"""Resuming without workers, where the dataset lives in the trainer's own process."""

import contextlib
import functools

from pinlane.loader.fetch.fetcher import Fetcher
from pinlane.loader.options import Options
from pinlane.loader.resume import randomness
from pinlane.loader.resume.dataset_copy import DatasetCopy
from pinlane.loader.resume.epoch import Epochs
from pinlane.loader.resume.position import DatasetState, Progress, WorkerPosition
from pinlane.loader.resume.snapshots import InlineSnapshots
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.sampling.seeds import derive

Context = contextlib.AbstractContextManager[None]


class InlineLog:
    """Begins one epoch in the dataset, and keeps its position.

    Make it inside `Tracker.begin`. In each `next()`, call `before_next`, pull the indices, and
    call `before_fetch` and `after_fetch` around the fetch. Threads that fetch ahead need only
    `before_next`.
    """

    def __init__(
        self,
        options: Options,
        epochs: Epochs,
        progress: Progress,
        fetcher: Fetcher,
        seeded: Context,
    ) -> None:
        """`seeded` is the context that each fetch runs in."""
        self._epochs = epochs
        self._progress = progress
        self._track_rng = options.extra.track_rng
        dataset = DatasetCopy(fetcher)
        worker = progress.delivered.workers[0]
        with seeded:
            progress.dataset_generators = dataset.begin(
                worker if progress.loaded else WorkerPosition(),
                derive(epochs.base_seed, progress.start.epoch, 0),
            )
        self._snapshots = None
        if dataset.is_stateful():
            ask = functools.partial(_state, dataset, seeded, options.fetch.seeded)
            self._snapshots = InlineSnapshots(options, ask, worker.batches)
            progress.ask_dataset = self._snapshots.present_state

    def before_next(self) -> None:
        """Note the generators, before the sampler and the dataset draw from them."""
        progress = self._progress
        if self._track_rng:
            progress.fetch_began = progress.delivered.workers[0].batches, randomness.capture()
        if progress.at_first_pull is None and not progress.start.with_workers:
            self._epochs.note_first_pull(progress)

    def before_fetch(self, batch: IndexBatch) -> None:
        """An exception from here is the batch's error."""
        if self._snapshots is not None:
            self._snapshots.before_fetch(self._progress, batch)

    def after_fetch(self) -> WorkerPosition:
        """Return the position for `Delivered.after`, whether the fetch succeeded or failed."""
        batches, _, start, now = self._progress.delivered.workers[0]
        return tuple.__new__(WorkerPosition, (batches + 1, False, start, now))


def _state(dataset: DatasetCopy, seeded: Context, rng: bool) -> DatasetState:
    with seeded:
        return dataset.dataset_state(rng)
