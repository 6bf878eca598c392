"""The one scheduler: it keeps a window of batches pending, and hands them out in turn."""

from collections import deque
from collections.abc import Callable
from time import monotonic, perf_counter
from typing import Any, TypeVar

import torch
from torch.utils.data import BatchSampler

from pinlane.errors import PinlaneError, WorkerError
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.executors.base import Executor, Task, with_own_indices
from pinlane.loader.fetch.concurrency import warn_of_global_draws
from pinlane.loader.fetch.fetcher import never_stop_iteration
from pinlane.loader.options import Options
from pinlane.loader.profiling import in_span
from pinlane.loader.resume.epoch import Epochs, WorkerEpoch
from pinlane.loader.resume.position import Progress
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.scheduling.next_epoch import NextEpoch, with_copied_samplers
from pinlane.loader.scheduling.recovery import Recovery
from pinlane.loader.scheduling.sizing import LOOK_SECONDS, Sizing
from pinlane.loader.scheduling.skipping import Result, count_skipped
from pinlane.loader.scheduling.turns import Turns
from pinlane.loader.scheduling.window import Window
from pinlane.loader.stats import Recorder
from pinlane.system import forks
from pinlane.system.finalizers import on_death
from pinlane.transfers.upload import Uploader

T = TypeVar("T")

_CHECK_SECONDS = 0.5
_INTERRUPTED = "an exception interrupted it while it was handing out a batch"


class Scheduler:
    """Makes one iterator's batches on an executor. All of its work is done inside `next()`.

    It has no reference to its loader and is in no cycle, so `break` ends its workers at once.
    """

    def __init__(
        self, options: Options, delivery: Delivery, recorder: Recorder, executor: Executor
    ) -> None:
        self.options = options
        self.delivery = delivery
        self.recorder = recorder
        self.executor = executor
        self.epochs = Epochs(options)
        self.progress: Progress
        self.pending: dict[Task, None] = {}
        """The tasks that have not been handed out, oldest first."""
        self.failure: str | None = None
        """Why it can give no more batches. Ending quietly would look like a short epoch."""
        self.handing_out = False
        """True during steps that cannot be repeated, the last of which is giving the user a batch.

        If a `next()` finds it set, Ctrl-C came in between, and the rest of the epoch is refused.
        """
        self._has_workers = options.num_workers > 0
        self._keeps_workers = self._has_workers and options.persistent_workers
        self._has_fresh_indices = type(options.index_sampler) is BatchSampler
        self._in_order = options.in_order or not self._has_workers
        self._arrived: deque[Task] = deque()  # without `in_order`: the done tasks, as they came
        self._sizing = None
        if executor.fetches_ahead and (options.any_worker or not self._has_workers):
            self._sizing = Sizing(options, executor, recorder)
        self.window: Window = self._sizing.window if self._sizing else Window(0)
        self._turns: Turns | None = None
        self._recovery = Recovery(options, executor, recorder)
        self._epoch: WorkerEpoch | None = None
        self._next_epoch: NextEpoch | None = None  # issued early, for the next epoch
        self._issued_early: NextEpoch | None = None  # issued early, for this one
        self._uploader: Uploader | None = None
        self._next_check = 0.0
        self._generation = forks.generation
        if executor.fetches_ahead:
            on_death(self, executor.stop)

    def begin(self, progress: Progress, uploader: Uploader | None) -> None:
        """Begin an epoch at `progress`."""
        self.handing_out = True
        if self._uploader is not None:
            self._uploader.close()
        self._uploader = uploader
        is_first = not hasattr(self, "progress")
        self.progress = progress
        try:
            if self._sizing is not None:
                progress.read_ahead = self.epochs.sampler.read_ahead(self.epochs.order.generators)
            if self._has_workers:
                self._begin_with_workers(is_first)
            else:  # torch's sampler draws at the first `next()` then, so nothing is issued yet
                self.executor.begin(self.epochs, progress)
        except BaseException:
            self.close("its epoch could not begin")
            raise
        self.handing_out = False

    def next(self, profiling: bool = False) -> Result | None:
        """Return the next result, or None at the end of the epoch.

        It leaves `handing_out` set, for the caller to clear once it has stored the position.
        """
        executor = self.executor
        if self.failure or self.handing_out or self._generation != forks.generation:
            self._check_usable()
        # All waiting for the device is done here, where Ctrl-C loses nothing.
        self.delivery.wait_for_device()
        if self._uploader is not None:
            began = perf_counter()
            stream = self._uploader.wait_for_room()
            self.recorder.device_wait += perf_counter() - began
            self.delivery.keep_pace(stream)
        if executor.drew_globally and not self.recorder.warned_of_draws:
            self.recorder.warned_of_draws = True
            warn_of_global_draws()
        if not self._has_workers:
            executor.before_next()
            if not (self.pending or self.failure):
                self._issue_first()
        elif self.pending and monotonic() > self._next_check:
            self._take_in(executor.poll(0), checks=True)
        while self.pending:
            if profiling:
                task = in_span("pinlane.wait", self._wait_until, self._ready, self._ready())
            else:
                task = self._ready() or self._wait_until(self._ready, None)
            self.handing_out = True
            try:
                result = self._hand_out(task, profiling)
            except Exception as error:
                self._abort(error)
                raise
            if not task.ended:
                return result
            self.progress.delivered, self.handing_out = result[2], False  # one step, for Ctrl-C
        if self.failure:  # a signal handler or another thread has closed the loader meanwhile
            self._check_usable()
        if not self._keeps_workers:
            executor.close()
        self.delivery.end_epoch(keep=self._keeps_workers)
        return None

    def can_begin_again(self) -> bool:
        """Whether its workers can go on to another epoch. After Ctrl-C a message may be lost."""
        is_intact = not (self.failure or self.handing_out) and self._generation == forks.generation
        return is_intact and self._keeps_workers

    def close(self, reason: str = "it was closed") -> None:
        """End the workers, and let go of all pending batches."""
        self.failure = self.failure or reason  # first, for a thread that waits in `next()`
        self.executor.close()
        if self._generation == forks.generation:
            self._drop_pending()
            self._next_epoch = self._issued_early = None
            if self._uploader is not None:
                self._uploader.close()

    def _begin_with_workers(self, is_first: bool) -> None:
        executor = self.executor
        self._epoch = self.epochs.for_workers(self.progress)
        if not is_first:
            executor.cancel(self.pending)
            self._drop_pending()
            if self._issued_early is not None:
                self._issued_early.give_up(executor)
            self._issued_early = self._next_epoch
            self._next_epoch = None
            if self._issued_early is not None:
                self._issued_early.settle(executor, self._epoch)
            self._wait_until(executor.is_drained, executor.is_drained())
        executor.begin(self.epochs, self.progress)
        if self._sizing is not None:
            self._sizing.begin_epoch()
        else:
            if not is_first:
                self._wait_until(executor.is_drained, executor.is_drained())
                self.progress.workers_began(executor.positions())
            delivered = self.progress.delivered
            ended = [worker.ended for worker in delivered.workers]
            self.window.size = self.options.prefetch_factor * self.options.num_workers
            self._turns = Turns(ended, delivered.next_worker, self.window.size, self._in_order)
        self._top_up()
        if is_first and self.options.extra.prefetch_next_epoch:
            with_copied_samplers(self.options)  # refuse now, and not at the end of a long epoch

    def _drop_pending(self) -> None:
        self.pending.clear()
        self._arrived.clear()

    def _check_usable(self) -> None:
        if self._generation != forks.generation:
            if self.executor.fetches_ahead:
                raise WorkerError("This iterator belongs to the parent process. Call iter() again.")
            if self.delivery.options.pin:
                raise PinlaneError("This iterator pins for the parent process. Call iter() again.")
        if self.failure or self.handing_out:
            kind = WorkerError if self._has_workers else PinlaneError
            reason = self.failure or _INTERRUPTED
            raise kind(f"This iterator cannot go on: {reason}\nCall iter() again.")

    def _issue_first(self) -> None:
        """Without workers: ask for the batch that the user is waiting for."""
        if self.executor.fetches_ahead:
            self.handing_out = True
            self._top_up()
            self.handing_out = False
        elif (batch := self.epochs.order.pull()) is not None:
            task = Task(batch, None, None)
            self.executor.submit(task)  # Ctrl-C in here loses this one batch, as in torch
            if not task.ended:
                self.pending[task] = None

    def _top_up(self) -> None:
        """Issue tasks until the window is full, or the epoch has no more."""
        turns = self._turns
        worker = None
        while len(self.pending) < self.window.size:
            if turns is not None:
                worker = turns.next % len(turns.ended) if turns.is_plain else turns.whose()
                if worker is None:
                    return
            batch = self.epochs.order.pull()
            if (ahead := self.progress.read_ahead) is not None:
                ahead.note(batch, self.progress.delivered.sampler.position)
            if batch is None:
                if self.options.extra.prefetch_next_epoch:
                    self._issue_early()
                return
            if self._issued_early is not None and self._take_over_early(batch):
                continue
            if not self._has_fresh_indices:
                batch = with_own_indices(batch)
            task = Task(batch, worker, self._epoch)
            self.pending[task] = None
            if turns is not None and worker is not None:
                turns.load[worker] += 1
                turns.next = worker + 1
            elif self._sizing is not None and not self._sizing.window.samples:
                self._sizing.note_first(task)
            self.executor.submit(task)

    def _issue_early(self) -> None:
        """Fill the rest of the window with the next epoch's first batches."""
        assert self._epoch is not None
        if self._next_epoch is None:
            self._next_epoch = NextEpoch(self.options, self.progress, self._epoch)
        early = self._next_epoch
        while len(self.pending) + len(early.tasks) < self.window.size:
            if not early.issue(self.executor):
                return

    def _take_over_early(self, batch: IndexBatch) -> bool:
        """Use the task that was issued for this batch in the last epoch, if there is one."""
        assert self._issued_early is not None
        if (task := self._issued_early.match(self.executor, batch)) is None:
            self._issued_early = None
            return False
        self.pending[task] = None
        if task.done and not self._in_order:
            self._arrived.append(task)
        return True

    def _ready(self) -> Task | None:
        """Return the task to hand out next, if it is done."""
        for task in self.pending if self._in_order else self._arrived:
            return task if task.done else None
        return None

    def _hand_out(self, task: Task, profiling: bool) -> Result:
        """Finish the task that is ready, and issue more in its place."""
        if self._has_workers and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # torch's workers give ordinary tensors
                return self._hand_out(task, profiling)
        del self.pending[task]
        if not self._in_order:
            self._arrived.popleft()
        batch = None
        if task.error is None and not task.ended:
            finish = self.executor.take if self._uploader is None else self._upload
            try:
                batch = in_span("pinlane.deliver", finish, task) if profiling else finish(task)
            except Exception as error:
                task.error = error
        if self._turns is not None and task.worker is not None:
            self._turns.load[task.worker] -= 1
            if task.ended:
                # torch issues nothing in place of the tasks that were queued behind a stream's end.
                self.window.size -= self._turns.ended[task.worker]
                self._turns.end(task.worker)
        elif self._sizing is not None:
            self._sizing.after_batch()
        if self.executor.fetches_ahead:
            self._top_up()
            if self._uploader is not None or self.executor.has_backlog or self.delivery.copies:
                self._work_ahead()
        failure = None if task.error is None else never_stop_iteration(task.error)
        task.error = None
        is_batch = failure is None and not task.ended
        delivered = self.progress.delivered.after(
            task.batch, task.worker or 0, task.position, is_batch
        )
        if is_batch:
            self.recorder.add_batch(task.timing, self.options.fetch, task.batch.indices)
            if task.skipped:
                allowed = self.options.extra.max_skipped_samples
                return count_skipped(batch, delivered, task, allowed, self.recorder)
        return batch, failure, delivered

    def _upload(self, task: Task) -> Any:
        """Return the task's batch on the device."""
        assert self._uploader is not None
        upload = task.upload or self._uploader.start(self.executor.take(task))
        task.upload = None
        return upload.finish()

    def _work_ahead(self) -> None:
        """Start what can run while the trainer computes: waiting tasks, copies and an upload."""
        executor = self.executor
        self._take_in(executor.poll(0))
        if self.delivery.copies:
            executor.prepare(self.pending)
        if self._uploader is None or (task := self._ready()) is None:
            return
        if task.error is None and not (task.ended or task.upload) and executor.is_at_hand(task):
            try:
                task.upload = self._uploader.start(executor.take(task))
            except Exception as error:
                task.error = error

    def _wait_until(self, done: Callable[[], T | None], found: T | None) -> T:
        """Take in news until `done()` gives something true. `found` is what it gives now."""
        sizing = self._sizing
        patience = self._recovery.patience
        began = now = quiet_since = monotonic()
        while not found:
            may_grow = sizing is not None and self.window.size < sizing.window.most
            news = self.executor.poll(min(patience, LOOK_SECONDS if may_grow else _CHECK_SECONDS))
            now = monotonic()
            is_stalled = now - quiet_since > patience
            if self._take_in(news, now > self._next_check, is_stalled) or is_stalled:
                quiet_since = monotonic()
            found = done()
            if may_grow and now - began > LOOK_SECONDS and not found:
                self._grow(now - began)
                found = done()  # a task that was issued early may be done already
        if sizing is not None:
            sizing.blocked += now - began
        return found

    def _grow(self, waited: float) -> None:
        assert self._sizing is not None
        if len(self.pending) >= self.window.size:
            self._sizing.on_waiting(waited)
        self.handing_out = True
        try:
            self._top_up()
        except Exception as error:
            self._abort(error)
            raise
        self.handing_out = False

    def _take_in(self, news: Any, checks: bool = False, is_stalled: bool = False) -> bool:
        """Note the tasks that are done, and replace lost workers. Returns whether there were any.

        With `checks` it also looks for trouble that brings no news. With `is_stalled`, a lack of
        news is a timeout.
        """
        executor = self.executor
        if self.failure is not None:  # another thread has closed the loader
            raise WorkerError(f"This iterator cannot go on: {self.failure}")
        timed_out = None
        was_handing_out, self.handing_out = self.handing_out, True  # one step, for Ctrl-C
        try:
            done = executor.collect(news)
            if checks:
                self._next_check = monotonic() + _CHECK_SECONDS
                done += executor.check()
            for task in done:
                if self._sizing is not None:
                    self._sizing.note_arrival(task)
                if not self._in_order and task in self.pending:
                    self._arrived.append(task)
            has_moved = bool(done or executor.lost)
            if executor.lost:
                self._recovery.replace_lost()
            if is_stalled and not has_moved:
                awaited = next((task for task in self.pending if not task.done), None)
                timed_out = self._recovery.on_stall(awaited)
            elif checks and (given_up := executor.overdue(self._recovery.patience)):
                timed_out = self._recovery.on_stall(given_up)
        except Exception as error:
            self._abort(error)
            raise
        self.handing_out = was_handing_out
        if timed_out is not None:
            raise WorkerError(timed_out)
        return has_moved

    def _abort(self, error: Exception) -> None:
        """After a death that no restart mends, no later batch can be trusted."""
        self.executor.stop(0.2)
        self.close(f"{type(error).__name__}: {error}")
