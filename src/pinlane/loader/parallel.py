"""Batches made by worker processes. All the trainer's part is done inside `next()`."""

import copy
from collections.abc import Callable, Sequence
from time import monotonic

from pinlane.errors import WorkerError
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.iterator import INTERRUPTED, Producer, Result, profiled
from pinlane.loader.options import Options
from pinlane.loader.pending import PendingBatch, Stager
from pinlane.loader.resume.epoch import world
from pinlane.loader.resume.in_worker import ReportOptions
from pinlane.loader.resume.position import WorkerPosition
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.stats import Recorder
from pinlane.loader.worker.main import WorkerJob
from pinlane.loader.worker.messages import BeginEpoch
from pinlane.loader.worker.pool import WorkerPool
from pinlane.loader.worker.round_robin import RoundRobinPool
from pinlane.processes.process import Process
from pinlane.processes.schedule import Schedule
from pinlane.system import forks
from pinlane.system.finalizers import on_death
from pinlane.system.warn import warn

STALL_SECONDS = 120.0
_CHECK_SECONDS = 0.5


class ParallelProducer(Producer):
    """Keeps `prefetch_factor * num_workers` batches pending, and hands them out in turn."""

    profiler_name = "ParallelIterator"

    def __init__(
        self,
        options: Options,
        delivery: Delivery,
        recorder: Recorder,
        pool: WorkerPool | None = None,
    ) -> None:
        super().__init__(options, delivery, recorder)
        self._depth = options.prefetch_factor * options.num_workers
        self._pool = pool or RoundRobinPool(options, delivery, recorder)
        self._stager = Stager(delivery)
        self._schedule = Schedule[PendingBatch]([], 0, self._depth, options.in_order)
        self._next_check, self._first_pause = 0.0, _CHECK_SECONDS
        self._warned_of_stall = False
        on_death(self, self._pool.stop)

    def processes(self) -> list[Process]:
        return [worker.process for worker in self._pool.workers]

    def can_begin_again(self) -> bool:
        return super().can_begin_again() and self._pool.is_usable()

    def close(self, reason: str = "it was closed") -> None:
        self.failure = self.failure or reason  # first, for a thread that waits in `next()`
        self._pool.stop()
        if self._generation == forks.generation:
            self._schedule.pending.clear()
            self._stager.close()
        super().close(reason)

    def next(self) -> Result | None:
        if self._generation != forks.generation:
            raise WorkerError("This iterator belongs to the parent process. Call iter() again.")
        if self.failure is not None or self.handing_out:
            reason = self.failure or INTERRUPTED
            raise WorkerError(f"This iterator cannot go on: {reason}\nCall iter() again.")
        self._wait_for_device()
        schedule = self._schedule
        while schedule.pending:
            with profiled("pinlane.wait"):
                self._wait_until(schedule.ready)
            self.handing_out = True
            try:
                result, is_end = self._hand_out()
            except Exception as error:
                self._abort(error)
                raise
            if not is_end:
                return result
            self.position.delivered, self.handing_out = result.delivered, False
        if not self.options.persistent_workers:
            self._pool.stop()
            self._stager.close()
        self.delivery.end_epoch(keep=self.options.persistent_workers)
        return None

    def _begin(self) -> None:
        self._schedule = self._new_schedule()
        try:
            if self._pool.workers:
                self._begin_again()
            else:
                self._pool.start(self._job(), self._first_workers())
            self._top_up(self._depth)
        except Exception:
            self.close("its epoch could not begin")
            raise

    def _new_schedule(self) -> Schedule[PendingBatch]:
        delivered = self.position.delivered
        ended = [worker.ended for worker in delivered.workers]
        return Schedule(ended, delivered.next_worker, self._depth, self.options.in_order)

    def _first_workers(self) -> Sequence[WorkerPosition]:
        """Where each worker that is to be started begins."""
        return self.position.delivered.workers

    def _job(self) -> WorkerJob:
        return WorkerJob(
            fetch=self.options.fetch,
            init_fn=self.options.worker_init_fn,
            num_workers=self.options.num_workers,
            world=world(),
            reports=ReportOptions.of(self.options),
            epoch=self._epoch(),
        )

    def _epoch(self) -> BeginEpoch:
        return BeginEpoch(*self.epochs.for_workers(self.position))

    def _begin_again(self) -> None:
        """Like torch's, persistent workers first finish what an early `break` left queued."""
        pool = self._pool
        self._wait_until(pool.is_idle)
        pool.begin_epoch(self._epoch())
        self._wait_until(pool.is_idle)
        self.position.workers_began([worker.log.position for worker in pool.workers])

    def _top_up(self, room: int) -> None:
        """There is room for this many more batches."""
        for _ in range(room):
            self._issue()

    def _on_waiting(self) -> float:
        """Called before the trainer waits for workers. Returns the seconds until the next call."""
        return _CHECK_SECONDS

    def _issue(self) -> bool:
        """Give the next indices to the next worker. Returns whether there were any."""
        worker = self._schedule.next_worker()
        if worker is not None and (draw := self.epochs.order.pull()) is not None:
            # They may be sent later, or again, by when the sampler may have refilled its list.
            if type(draw.indices) is list or self.options.extra.max_worker_restarts:
                draw = IndexBatch(copy.copy(draw.indices), *draw[1:])
            pending = PendingBatch(draw, worker)
            self._schedule.issue(pending)
            self._pool.submit(pending)
            return True
        return False

    def _hand_out(self) -> tuple[Result, bool]:
        """The result that is ready, and whether it is only the end of one worker's dataset.

        Each result issues one more batch, as in torch's loader.
        """
        schedule, pending = self._schedule, self._schedule.ready()
        assert pending is not None
        assert pending.reply is not None
        schedule.hand_out(pending)
        reply, batch = pending.reply, None
        if reply.batch is not None:
            with profiled("pinlane.deliver"):
                batch = self._stager.finish(pending, self._uploader, self._depth)
            if pending.error is None:
                self.recorder.add_batch(reply.timing, self.options.fetch, pending.draw.indices)
        self._pool.release(pending)
        was_ended, schedule.ended[pending.worker] = schedule.ended[pending.worker], reply.ended
        if not was_ended:
            self._top_up(1)
        if self._uploader is not None or not self.delivery.lends():
            self._stager.work_ahead(schedule, self._uploader, self._depth)
        error, pending.error = pending.error, None
        delivered = self.position.delivered.after(
            pending.draw, pending.worker, pending.position, not (error or reply.ended)
        )
        result = Result(batch, error, delivered)
        if reply.skipped:
            skipped = [(place, failure.exception()) for place, failure in reply.skipped]
            result = self._count_skipped(result, pending.draw, skipped)
        return result, reply.ended

    def _wait_until(self, done: Callable[[], object]) -> None:
        """Take in replies until `done()`. Looks at least once, so that a death is noticed soon."""
        pool, began = self._pool, monotonic()
        limit = self.options.timeout or STALL_SECONDS
        pause = 0 if done() else min(limit, self._first_pause)
        while True:
            events = pool.poll(pause)
            if self.failure is not None:
                raise WorkerError(f"This iterator cannot go on: {self.failure}")
            restarts, was_handing_out, self.handing_out = pool.restarts, self.handing_out, True
            try:
                answered = pool.receive(events) if events else []
                if (now := monotonic()) > self._next_check:
                    self._next_check = now + _CHECK_SECONDS
                    answered += pool.check_alive()
                for pending in answered:
                    if pending in self._schedule.pending:
                        self._schedule.arrive(pending)
                    else:  # an early `break` abandoned it
                        pool.release(pending)
                if not done():
                    pause = min(limit, self._on_waiting())
                progressed = bool(answered) or pool.restarts != restarts
                stalled = not (progressed or done()) and now - began > limit
                report = self._handle_stall() if stalled else None
            except Exception as error:
                self._abort(error)
                raise
            self.handing_out = was_handing_out
            if report is not None:
                raise WorkerError(report)
            if done():
                return
            if progressed or stalled:
                began = monotonic()

    def _handle_stall(self) -> str | None:
        """Restart or warn; or return the report of a timeout, after which the user may wait on."""
        timeout, pool = self.options.timeout, self._pool
        if not timeout and self._warned_of_stall:
            return None
        awaited = (pending for pending, arrived in self._schedule.pending.items() if not arrived)
        worker = pool.holding_up(next(awaited, None))
        evidence = f"{pool.describe(worker)} Its stack:\n{worker.process.stack()}"
        if not timeout:
            self._warned_of_stall = True
            warn(
                f"The DataLoader has waited {STALL_SECONDS:g} seconds for a batch, and waits on; "
                f"timeout= would make this an error. {evidence}",
                RuntimeWarning,
            )
            return None
        worker.process.stuck = True
        report = f"DataLoader timed out after {timeout} seconds. {evidence}"
        if pool.restarts >= self.options.extra.max_worker_restarts:
            return report
        pool.replace(worker, report)
        return None

    def _abort(self, error: Exception) -> None:
        """After a death that no restart mends, no later batch can be trusted."""
        self._pool.stop(0.2)
        self.close(f"{type(error).__name__}: {error}")
