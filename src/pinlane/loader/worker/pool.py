"""The trainer's side of its workers: requests out, replies in, and dead workers replaced."""

import errno
import pickle
import select
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from time import monotonic

from pinlane.errors import WorkerError
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.delivery.unpacking import Layout
from pinlane.loader.options import FetchOptions, Options
from pinlane.loader.pending import PendingBatch
from pinlane.loader.resume.position import WorkerPosition
from pinlane.loader.resume.worker_log import WorkerLog
from pinlane.loader.stats import Recorder
from pinlane.loader.worker.main import WorkerJob, WorkerStart
from pinlane.loader.worker.messages import BeginEpoch, Reply
from pinlane.processes import process
from pinlane.processes.process import Process
from pinlane.system import forks
from pinlane.system.warn import warn
from pinlane.transport.slot import Grant


class Worker:
    """What the trainer knows of one worker. It outlasts the process, when that is replaced."""

    def __init__(self, number: int, fetch: FetchOptions, position: WorkerPosition) -> None:
        self.id = number
        self.process: Process
        self.log = WorkerLog(fetch, position)
        self.start = position
        """Where its latest process began."""
        self.owed: deque[PendingBatch] = deque()
        self.beginning: BeginEpoch | None = None
        """The request to begin an epoch, until it has answered."""
        self.layout = Layout([])
        """Of its last batch. A reply carries a layout only when that changes."""
        self.slots: set[int] = set()
        """Those whose descriptors it has."""
        self.slots_version = -1
        self.has_left = False
        """Whether it has finished its work and is ending, because it was asked to."""

    def note_layout(self, reply: Reply) -> None:
        if reply.batch is not None and reply.batch.layout is not None:
            self.layout = Layout(reply.batch.layout)


class WorkerPool(ABC):
    """The worker processes of one iterator. A subclass decides who fetches what."""

    def __init__(self, options: Options, delivery: Delivery, recorder: Recorder) -> None:
        self.workers: list[Worker] = []
        self.restarts = 0
        self._options = options
        self._delivery = delivery
        self._recorder = recorder
        self._job: WorkerJob
        self._generation = forks.generation
        self._poll = select.poll()
        self._by_descriptor: dict[int, Worker] = {}
        self._stopped = False
        self._changing = False
        """Set while messages move. If it stays set, Ctrl-C came between, and one may be lost."""

    def start(self, job: WorkerJob, positions: Sequence[WorkerPosition]) -> None:
        self._job, self._changing = job, True
        self._launch([Worker(n, job.fetch, position) for n, position in enumerate(positions)])
        self._changing = False

    def stop(self, grace: float = process.GRACE_SECONDS) -> None:
        """Safe in a finalizer: it takes no lock and calls no driver."""
        self._stopped = True
        if self._generation == forks.generation:
            process.stop((worker.process for worker in self.workers), grace)

    def is_usable(self) -> bool:
        """Whether the workers can go on to another epoch."""
        return not (self._stopped or self._changing)

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether another epoch may begin."""

    @abstractmethod
    def begin_epoch(self, request: BeginEpoch) -> None:
        """Tell persistent workers of another epoch."""

    @abstractmethod
    def submit(self, pending: PendingBatch) -> None:
        """Ask for a batch."""

    def release(self, pending: PendingBatch) -> None:  # noqa: B027
        """The batch has left the prefetch queue."""

    @abstractmethod
    def holding_up(self, pending: PendingBatch | None) -> Worker:
        """The worker that this batch is waiting for; without a batch, any that is busy."""

    def describe(self, worker: Worker) -> str:
        return f"Worker {worker.id} (pid {worker.process.pid}) {self._doing(worker)}."

    @abstractmethod
    def _doing(self, worker: Worker) -> str:
        """What the worker was doing, as the end of a sentence."""

    @abstractmethod
    def _take_over(self, worker: Worker) -> None:
        """Start a process in place of a dead worker, and see that its work is done."""

    @abstractmethod
    def _take_message(self, worker: Worker, message: bytearray) -> PendingBatch | None:
        """Take in a worker's message. Returns the batch that it answers, if any."""

    def poll(self, seconds: float) -> list[tuple[int, int]]:
        """The only call that blocks. It changes nothing, so Ctrl-C may interrupt it."""
        return self._poll.poll(seconds * 1000)

    def receive(self, events: list[tuple[int, int]]) -> list[PendingBatch]:
        """The batches that were answered. Raises for a death that no restart can mend."""
        answered = []
        self._changing = True
        for worker, event in [(self._by_descriptor[fd], event) for fd, event in events]:
            channel = worker.process.channel
            if event & select.POLLOUT:
                channel.flush()
                if not channel.outbox:
                    self._poll.modify(channel.socket, select.POLLIN)
            for message in channel.receive():
                if pending := self._take_message(worker, message):
                    answered.append(pending)
            if channel.closed_by_peer:
                self._handle_exit(worker)
        self._changing = False
        return answered

    def check_alive(self) -> list[PendingBatch]:
        """Like `receive`, for dead workers whose own subprocesses keep their sockets open."""
        answered = []
        for worker in list(self.workers):
            if not worker.process.is_alive():
                answered += self.receive([(worker.process.channel.socket.fileno(), 0)])
                if worker in self.workers and not worker.process.is_alive():
                    self._handle_exit(worker)
        return answered

    def replace(self, worker: Worker, report: str) -> None:
        """Start another process where this one was, and give it the same requests; or raise."""
        self._check_restart(worker, report)
        worker.start = worker.log.restart(report)
        was_changing, self._changing = self._changing, True
        self._unwatch(worker)
        worker.process.reap(0)
        self.restarts += 1
        self._recorder.restarts += 1
        self._take_over(worker)
        self._changing = was_changing
        warn(
            f"Restart {self.restarts} of {self._options.extra.max_worker_restarts}: replaying the "
            f"batches of worker {worker.id}. {report}",
            RuntimeWarning,
        )

    def _check_restart(self, worker: Worker, report: str) -> None:
        if self.restarts >= self._options.extra.max_worker_restarts:
            used_up = f"\nAll max_worker_restarts={self.restarts} are used up."
            raise WorkerError(report + (used_up if self.restarts else ""))

    def _handle_exit(self, worker: Worker) -> None:
        self._unwatch(worker)
        if worker.has_left:
            worker.process.reap(monotonic() + process.GRACE_SECONDS)
            self.workers.remove(worker)
            self._recorder.processes.remove(worker.process)
            return
        headline, evidence = worker.process.exit_report()
        self.replace(worker, f"{headline} {self.describe(worker)}\n{evidence}".strip())

    def _launch(self, workers: list[Worker]) -> None:
        context = self._options.context
        if process.forks(context):
            self._delivery.before_fork()
        starts = [WorkerStart(worker.id, worker.start) for worker in workers]
        try:
            started = process.start(context, self._job, starts)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            error.add_note(
                "With the spawn and forkserver start methods the dataset, collate_fn and "
                "worker_init_fn must be picklable. Or pass multiprocessing_context='fork'."
            )
            raise
        try:
            for worker, child in zip(workers, started, strict=True):
                worker.process = child
                if worker not in self.workers:
                    self.workers.append(worker)
                self._by_descriptor[child.channel.socket.fileno()] = worker
                self._poll.register(child.channel.socket, select.POLLIN)
        except BaseException:
            process.stop(started, 0)
            raise
        self._recorder.processes = [worker.process for worker in self.workers]

    def _unwatch(self, worker: Worker) -> None:
        descriptor = worker.process.channel.socket.fileno()
        if self._by_descriptor.pop(descriptor, None) is not None:
            self._poll.unregister(descriptor)

    def _grant(self) -> Grant:
        try:
            return self._delivery.grant()
        except OSError as error:
            if error.errno == errno.EMFILE:
                error.add_note(
                    "Each prefetched batch needs an open file. Raise `ulimit -n`, or lower "
                    "prefetch_factor or num_workers."
                )
            raise

    def _send(self, worker: Worker, message: bytes, descriptor: int | None = None) -> None:
        channel = worker.process.channel
        channel.send(message, descriptor)
        if channel.outbox:
            self._poll.modify(channel.socket, select.POLLIN | select.POLLOUT)
