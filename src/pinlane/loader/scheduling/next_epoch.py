"""`prefetch_next_epoch`: a guess at the next epoch's first batches, which is checked before use."""

import copy
import dataclasses
import pickle
from collections import deque
from contextlib import suppress

from pinlane.loader.executors.base import Executor, Task, with_own_indices
from pinlane.loader.options import Options
from pinlane.loader.resume.epoch import Epochs, WorkerEpoch
from pinlane.loader.resume.position import Progress
from pinlane.loader.sampling.order import IndexBatch, Order
from pinlane.loader.worker.messages import pack_indices


class NextEpoch:
    """The tasks that have been issued early for the epoch after this one.

    They come from a copy of the sampler, so that the user's own is not moved. The guess is that a
    program which chose this epoch's number will choose the following number next.

    That epoch may never come, so an error of the sampler only ends the guess. If the epoch does
    come, the user's own sampler raises it.
    """

    def __init__(self, options: Options, progress: Progress, now: WorkerEpoch) -> None:
        self.tasks: deque[Task] = deque()
        self._before = now
        self._epoch = now
        self._order: Order | None = None
        start = progress.start
        epochs = Epochs(with_copied_samplers(options))
        with suppress(Exception):
            if start.sampler_epochs and start.sampler_epoch == start.epoch:
                epochs.order.set_epochs([start.epoch + 1] * len(start.sampler_epochs))
            with epochs.begin(Progress(start), None, None) as upcoming:
                self._epoch = epochs.for_workers(upcoming)._replace(epoch_was_set=now.epoch_was_set)
            self._order = epochs.order

    def issue(self, executor: Executor) -> bool:
        """Ask for one more batch. Returns False if the epoch has no more."""
        batch = None
        with suppress(Exception):
            batch = None if self._order is None else self._order.pull()
        if batch is None:
            self._order = None
            return False
        self.tasks.append(Task(with_own_indices(batch), None, self._epoch))
        executor.submit(self.tasks[-1])
        return True

    def settle(self, executor: Executor, epoch: WorkerEpoch) -> None:
        """The real epoch is about to begin. Give up the tasks if it is another one."""
        if epoch != self._epoch:
            self.give_up(executor)
            executor.enter(self._before)  # a dataset may have been told the wrong epoch

    def match(self, executor: Executor, batch: IndexBatch) -> Task | None:
        """Return the early task for exactly this batch. If the guess was wrong, give up all."""
        if self.tasks and _identity(self.tasks[0].batch) == _identity(batch):
            self.tasks[0].batch = with_own_indices(batch)
            return self.tasks.popleft()
        self.give_up(executor)
        return None

    def give_up(self, executor: Executor) -> None:
        """Cancel the tasks that are left."""
        executor.cancel(self.tasks)
        self.tasks.clear()


def _identity(batch: IndexBatch) -> bytes:
    """Everything that a worker is told of a batch."""
    return pickle.dumps((pack_indices(batch.indices), batch.seeds))


def with_copied_samplers(options: Options) -> Options:
    """Raises ValueError for a sampler that cannot be copied."""
    dataset = options.fetch.dataset
    parts = options.sampler, options.batch_sampler, options.index_sampler, options.generator
    try:
        sampler, batch_sampler, index_sampler, generator = copy.deepcopy(
            parts, {id(dataset): dataset}
        )
    except Exception as error:
        raise ValueError(
            "prefetch_next_epoch=True needs a sampler that copy.deepcopy() can copy, since it "
            f"looks ahead without moving yours ({error}). Leave the option out."
        ) from error
    return dataclasses.replace(
        options,
        sampler=sampler,
        batch_sampler=batch_sampler,
        index_sampler=index_sampler,
        generator=generator,
    )
