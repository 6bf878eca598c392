"""The iterator with workers."""

import copy
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TYPE_CHECKING, Any

import torch

from pinlane.errors import WorkerError
from pinlane.loader.delivery.deliver import Unpacked
from pinlane.loader.delivery.unpacking import SlotBatch
from pinlane.loader.iterator import LoaderIterator, span
from pinlane.loader.resume.epoch import world
from pinlane.loader.worker import main as protocol
from pinlane.loader.worker.main import Assignment
from pinlane.loader.worker.pool import Crew, Task
from pinlane.processes.exceptions import Failure
from pinlane.processes.schedule import Schedule
from pinlane.system import forks
from pinlane.system.sizes import KIB
from pinlane.system.warn import warn
from pinlane.transfers.api import Upload

if TYPE_CHECKING:
    from pinlane.loader.dataloader import DataLoader

STALL_SECONDS = 120.0
_CHECK_SECONDS = 0.5
_BACKGROUND_BYTES = 256 * KIB  # a smaller copy takes less time than handing it to a thread


class ParallelIterator(LoaderIterator):
    """Does all its work inside `next()`: there is no feeder thread and no signal handler."""

    def __init__(self, loader: "DataLoader[Any]", *arguments: Any) -> None:
        super().__init__(loader, *arguments)
        assert loader.prefetch_factor is not None
        self._context = loader.multiprocessing_context or torch.multiprocessing
        self._init_fn = loader.worker_init_fn
        self._depth = loader.prefetch_factor * loader.num_workers
        self._in_order = loader.in_order
        self._timeout = loader.timeout
        self._persistent = loader.persistent_workers
        self._restarts = loader.max_worker_restarts
        self._track_rng = loader.track_rng
        self._crew: Crew | None = None
        self._copier: ThreadPoolExecutor | None = None
        self._next_check = 0.0
        self._warned_of_stall = False

    def _begin(self) -> None:
        progress = self.progress
        ended = [stream.ended for stream in progress.streams]
        self._schedule = Schedule[Task](ended, progress.next_worker, self._depth, self._in_order)
        try:
            if self._crew is None:
                self._start_workers()
            else:
                self._restart_epoch(self._crew)
            for _ in range(self._depth):
                self._issue()
        except BaseException:
            self.close("its epoch could not begin")
            raise

    def _start_workers(self) -> None:
        assert self.epochs.base_seed is not None
        self.delivery.before_fork()
        job = Assignment(
            self.recipe,
            self._init_fn,
            len(self.progress.streams),
            world(),
            self._track_rng,
            self.epochs.base_seed,
            self.epochs.shared_seed,
        )
        crew = self._crew = Crew(self._context, job, self.delivery.pool, self._restarts)
        # At exit, multiprocessing ends its daemons itself.
        weakref.finalize(self, crew.stop).atexit = False
        crew.start(self.progress.streams)
        self._recorder.processes = [member.process for member in crew.members]

    def _restart_epoch(self, crew: Crew) -> None:
        """Like stock's, persistent workers first finish what an early break left queued."""
        for worker in range(len(crew.members)):
            crew.send(Task(worker, (protocol.BEGIN, self.epochs.shared_seed)))
        self._wait(crew, lambda: not any(member.owed for member in crew.members))
        self.progress.streams = [member.stream for member in crew.members]

    def close(self, reason: str = "it was closed") -> None:
        self.failure = self.failure or reason  # first, for a thread that waits in `next()`
        if self._crew is not None:
            self._crew.stop()
        if self.generation == forks.generation:
            self._schedule.pending.clear()
            if self._copier is not None:
                self._copier.shutdown()
            super().close(reason)

    def _shutdown_workers(self) -> None:
        """Stock's private name, by which programs end persistent workers."""
        self.close()

    def _next(self) -> Any:
        crew = self._crew
        if self.generation != forks.generation:
            raise WorkerError("This iterator belongs to the parent process. Call iter() again.")
        if crew is None or self.failure is not None:
            raise WorkerError(f"This iterator cannot go on: {self.failure}\nCall iter() again.")
        self.delivery.wait_for_device()
        if self._uploader is not None:
            self._uploader.wait_for_room()
        schedule = self._schedule
        while schedule.pending:
            with span("pinlane.wait"):
                self._wait(crew, schedule.ready)
            try:
                task = schedule.ready()
                assert task is not None
                outcome = self._hand_out(task)
            except BaseException as error:
                self._abort(error)
                raise
            if task.kind == protocol.BATCH and not isinstance(task.result, Exception):
                return outcome
            if task.kind != protocol.ENDED:
                task.result = None
                try:
                    if isinstance(outcome, StopIteration):
                        raise WorkerError(
                            f"StopIteration would have ended the epoch early. {outcome}"
                        ) from outcome
                    raise outcome
                finally:
                    del outcome  # or the traceback would keep this frame, and the workers, alive
        self.progress.finished = True
        self.delivery.end_epoch()
        if not self._persistent:
            crew.stop()
            if self._copier is not None:
                self._copier.shutdown()
        raise StopIteration

    def _hand_out(self, task: Task) -> Any:
        """The task's batch or exception. Each one delivered issues one task, as with stock."""
        schedule, progress = self._schedule, self.progress
        schedule.hand_out(task)
        outcome = None
        if task.kind == protocol.BATCH:
            with span("pinlane.deliver"):
                outcome = self._finish(task)
        elif isinstance(task.result, Failure):
            outcome = task.result.exception()
        was_ended, schedule.ended[task.worker] = schedule.ended[task.worker], task.stream.ended
        if not was_ended:
            self._issue()
        if self._uploader is not None or not self.delivery.lends():
            self._work_ahead()
        progress.reach(task.mark)
        progress.streams[task.worker] = task.stream
        progress.next_worker = task.worker + 1
        return outcome

    def _issue(self) -> None:
        worker = self._schedule.next_worker()
        if worker is not None and (drawn := self.epochs.order.pull()) is not None:
            # A restart sends them again, by when the sampler may have refilled its list.
            indices = copy.copy(drawn[0]) if self._restarts else drawn[0]
            task = Task(worker, (protocol.FETCH, indices), self.delivery.grant(), drawn[1])
            self._schedule.issue(task)
            self._crew.send(task)  # type: ignore[union-attr]

    def _finish(self, task: Task) -> Any:
        self._advance(task, ahead=False)
        result = task.result
        if isinstance(result, Exception):
            return result
        self._recorder.timed(task.timing)
        task.result = None
        return result.finish() if isinstance(result, Upload) else result[0]

    def _work_ahead(self) -> None:
        """Start the copies of batches that are here, to run while the trainer computes."""
        if not self.delivery.lends():
            for task, arrived in self._schedule.pending.items():
                if arrived and isinstance(task.result, SlotBatch):
                    self._advance(task, ahead=True)
        if self._uploader is not None and (ready := self._schedule.ready()) is not None:
            self._advance(ready, ahead=True, upload=True)

    def _advance(self, task: Task, *, ahead: bool, upload: bool = False) -> None:
        """SlotBatch -> Unpacked -> Upload or (batch,). An error waits for the batch's turn."""
        if torch.is_inference_mode_enabled():  # stock's batches are ordinary tensors
            with torch.inference_mode(False):
                return self._advance(task, ahead=ahead, upload=upload)
        try:
            if isinstance(task.result, SlotBatch):
                large = ahead and task.result.used >= _BACKGROUND_BYTES
                if large and self._copier is None and not self.delivery.lends():
                    self._copier = ThreadPoolExecutor(1, "pinlane-copy")
                task.result = self.delivery.unpack(
                    task.result, self._depth, self._copier if large else None
                )
            result = task.result
            if isinstance(result, Unpacked) and (
                not ahead or (upload and (result.copying is None or result.copying.done()))
            ):
                batch = self.delivery.batch(result)
                task.result = (batch,) if self._uploader is None else self._uploader.start(batch)
        except Exception as error:
            task.result = error
        return None

    def _wait(self, crew: Crew, done: Callable[[], object]) -> None:
        """Take in replies until `done()`. Looks at least once, so that a death is noticed soon."""
        began = monotonic()
        patience = min(self._timeout or STALL_SECONDS, _CHECK_SECONDS)
        while True:
            events = crew.wait(0 if done() else patience)
            if self.failure is not None:
                raise WorkerError(f"This iterator cannot go on: {self.failure}")
            restarts = crew.restarts
            try:
                answered = crew.receive(events) if events else []
                for task in answered:
                    if task in self._schedule.pending:  # or an early break abandoned it
                        self._schedule.arrive(task)
                if (now := monotonic()) > self._next_check:
                    self._next_check = now + _CHECK_SECONDS
                    crew.check()
                stalled = not (done() or answered) and now - began > (
                    self._timeout or STALL_SECONDS
                )
                report = self._stalled(crew) if stalled and crew.restarts == restarts else None
            except BaseException as error:
                self._abort(error)
                raise
            if report is not None:
                raise WorkerError(report)
            if crew.restarts != restarts:
                self._recorder.restarts += crew.restarts - restarts
                self._recorder.processes = [member.process for member in crew.members]
            if done():
                return
            if answered or stalled or crew.restarts != restarts:
                began = monotonic()

    def _stalled(self, crew: Crew) -> str | None:
        """Restart or warn; or return the report of a timeout, after which the user may wait on."""
        if not self._timeout and self._warned_of_stall:
            return None
        awaited = (task.worker for task, arrived in self._schedule.pending.items() if not arrived)
        busy = (worker for worker, member in enumerate(crew.members) if member.owed)
        worker = next(awaited, None)
        worker = next(busy) if worker is None else worker
        process = crew.members[worker].process
        evidence = f"{crew.describe(worker)} Its stack:\n{process.stack()}"
        if not self._timeout:
            self._warned_of_stall = True
            warn(
                f"The DataLoader has waited {STALL_SECONDS:g} seconds for a batch, and waits on; "
                f"timeout= would make this an error. {evidence}",
                RuntimeWarning,
            )
            return None
        process.stuck = True
        report = f"DataLoader timed out after {self._timeout} seconds. {evidence}"
        if crew.restarts >= self._restarts:
            return report
        crew.replace(worker, report)
        return None

    def _abort(self, error: BaseException) -> None:
        """After a death, or an interruption halfway through our books, no batch can be trusted."""
        if self._crew is not None:
            self._crew.stop(grace=0.2)
        self.close(f"{type(error).__name__}: {error}")
