"""The trainer's side of its workers: requests out, replies in, and dead workers replaced."""

import dataclasses
import errno
import pickle
import select
from collections import deque
from collections.abc import Sequence

from pinlane.errors import WorkerError
from pinlane.loader.collate.errors import short
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.delivery.unpacking import Layout, SlotBatch
from pinlane.loader.fetch.fetcher import never_stop_iteration
from pinlane.loader.options import Options
from pinlane.loader.pending import PendingBatch
from pinlane.loader.resume.position import WorkerPosition, is_stateful
from pinlane.loader.stats import Recorder
from pinlane.loader.worker import messages
from pinlane.loader.worker.main import WorkerJob, WorkerStart
from pinlane.loader.worker.messages import BeginEpoch, FetchBatch, Reply, Request
from pinlane.processes import process
from pinlane.processes.process import Process
from pinlane.system import descriptors, forks
from pinlane.system.warn import warn
from pinlane.transport.slot import Grant


class Worker:
    """What the trainer knows of one worker. It outlasts the process, when that is replaced."""

    def __init__(self, number: int, position: WorkerPosition) -> None:
        self.id = number
        self.process: Process
        self.position = position
        """As of its last reply, which is where a replacement takes over."""
        self.owed: deque[PendingBatch] = deque()
        self.beginning: BeginEpoch | None = None
        """The request to begin an epoch, until it has answered."""
        self.layout = Layout([])
        """Of its last batch. A reply carries a layout only when that changes."""
        self.slots: set[int] = set()
        """Those whose descriptors it has."""
        self.slots_version = -1


class WorkerPool:
    """The worker processes of one iterator. Each batch goes to the worker that it names."""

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
        # Each slot costs a descriptor, so a very deep prefetch waits here instead of failing.
        self._unsent: deque[PendingBatch] = deque()
        self._slots_left = _slot_allowance(options)

    def start(self, job: WorkerJob, positions: Sequence[WorkerPosition]) -> None:
        self._job, self._changing = job, True
        self._launch([Worker(*numbered) for numbered in enumerate(positions)])
        self._changing = False

    def stop(self, grace: float = process.GRACE_SECONDS) -> None:
        """Safe in a finalizer: it takes no lock and calls no driver."""
        self._stopped = True
        if self._generation == forks.generation:
            process.stop((worker.process for worker in self.workers), grace)
            for worker in self.workers:
                while worker.owed:
                    worker.owed.pop().grant = None  # only now may its slot be reused

    def is_usable(self) -> bool:
        """Whether the workers can go on to another epoch."""
        return not (self._stopped or self._changing)

    def is_idle(self) -> bool:
        """Whether every request has been answered. Sends those that were waiting for a slot."""
        if any(worker.owed or worker.beginning for worker in self.workers):
            return False
        if not self._unsent:
            return True
        self._slots_left = max(self._slots_left, len(self.workers))
        self._send_unsent()
        return False

    def begin_epoch(self, request: BeginEpoch) -> None:
        self._changing = True
        self._slots_left = _slot_allowance(self._options)
        for worker in self.workers:
            worker.beginning = request
            self._send(worker, worker.beginning)
        self._changing = False

    def submit(self, pending: PendingBatch) -> None:
        self._unsent.append(pending)
        self._send_unsent()

    def release(self, pending: PendingBatch) -> None:
        """The batch has left the prefetch queue, which makes room for another."""
        self._slots_left += 1
        if self._unsent:
            self._send_unsent()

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
                if pending := self._take_reply(worker, messages.decode_reply(message)):
                    answered.append(pending)
            if channel.closed_by_peer:
                self._handle_exit(worker)
        self._changing = False
        return answered

    def check_alive(self) -> None:
        """A worker's own subprocess can keep its socket open after it has died."""
        for worker in self.workers:
            if not worker.process.is_alive():
                self._handle_exit(worker)

    def holding_up(self, pending: PendingBatch | None) -> Worker:
        """The worker that this batch is waiting for; without a batch, any that is busy."""
        if pending is not None:
            return self.workers[pending.worker]
        return next(worker for worker in self.workers if worker.owed or worker.beginning)

    def describe(self, worker: Worker) -> str:
        who = f"Worker {worker.id} (pid {worker.process.pid})"
        if worker.beginning:
            return f"{who} was starting an epoch."
        if not worker.owed:
            return f"{who} was idle."
        if self._job.fetch.iterable:
            return f"{who} was on its batch {worker.position.batches} of the iterable dataset."
        return f"{who} was on the dataset's indices {short(worker.owed[0].draw.indices)}."

    def replace(self, worker: Worker, report: str) -> None:
        """Start another process where this one was, and give it the same requests; or raise."""
        self._check_restart(worker, report)
        was_changing, self._changing = self._changing, True
        self._unwatch(worker)
        worker.process.reap(0)
        self.restarts += 1
        self._recorder.restarts += 1
        self._launch([worker])
        if worker.beginning:
            self._send(worker, worker.beginning)
        for pending in worker.owed:
            self._send_batch(worker, pending)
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
        fetch, position = self._job.fetch, worker.position
        if error := position.error():
            raise WorkerError(f"{report}\nThe worker cannot be restarted. {error}")
        if fetch.iterable and not (
            position.ended or is_stateful(fetch.dataset) or position.resumable()
        ):
            raise WorkerError(
                f"{report}\nThe worker cannot be restarted: its iterable dataset has no "
                "state_dict() and load_state_dict(), so samples would be lost or repeated."
            )

    def _handle_exit(self, worker: Worker) -> None:
        self._unwatch(worker)
        headline, evidence = worker.process.exit_report()
        self.replace(worker, f"{headline} {self.describe(worker)}\n{evidence}".strip())

    def _launch(self, workers: list[Worker]) -> None:
        context = self._options.context
        if process.forks(context):
            self._delivery.before_fork()
        starts = [WorkerStart(worker.id, worker.position) for worker in workers]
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
                worker.process, worker.slots = child, set()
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

    def _send_unsent(self) -> None:
        was_changing, self._changing = self._changing, True
        while self._unsent and self._slots_left > 0:
            pending = self._unsent.popleft()
            self._slots_left -= 1
            pending.grant = self._grant()
            worker = self.workers[pending.worker]
            worker.owed.append(pending)
            self._send_batch(worker, pending)
        self._changing = was_changing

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

    def _send_batch(self, worker: Worker, pending: PendingBatch) -> None:
        assert pending.grant is not None
        slot, slots, live = pending.grant.slot, self._delivery.pool, None
        if worker.slots_version != (version := slots.version):
            live = worker.slots = worker.slots & set(slots.reusable)
        is_new = slot.id not in worker.slots
        indices = messages.pack_indices(pending.draw.indices)
        request = FetchBatch(indices, tuple(pending.draw.seeds), slot.id, slot.nbytes, is_new, live)
        self._send(worker, request, slot.descriptor if is_new else None)
        worker.slots_version = version
        worker.slots.add(slot.id)

    def _send(self, worker: Worker, request: Request, descriptor: int | None = None) -> None:
        channel = worker.process.channel
        channel.send(messages.encode_request(request), descriptor)
        if channel.outbox:
            self._poll.modify(channel.socket, select.POLLIN | select.POLLOUT)

    def _take_reply(self, worker: Worker, reply: Reply) -> PendingBatch | None:
        """File a reply under its batch. None for the reply to `BeginEpoch`."""
        state = None if reply.dataset_state is None else pickle.loads(reply.dataset_state)
        if worker.beginning:
            epoch, worker.beginning = worker.beginning, None
            worker.position = WorkerPosition(start=state)
            self._job = dataclasses.replace(self._job, epoch=epoch)
            return None
        pending = worker.owed.popleft()
        batches, ended, start, now = worker.position
        if reply.ended:
            worker.position = WorkerPosition(batches, True, start, state)
        else:
            worker.position = WorkerPosition(batches + 1, ended, start, state or now)
        grant, pending.grant = pending.grant, None
        pending.reply, pending.position = reply, worker.position
        if (packed := reply.batch) is not None:
            assert grant is not None
            if packed.layout is not None:
                worker.layout = Layout(packed.layout)
            pending.in_slot = SlotBatch(
                grant, packed.used, packed.body, worker.layout, packed.pins_itself
            )
        elif reply.failure is not None:
            pending.error = never_stop_iteration(reply.failure.exception())
        return pending


def _slot_allowance(options: Options) -> int:
    """How many batches may have a slot at once. Most descriptors are left to the program."""
    depth = options.prefetch_factor * options.num_workers
    return depth if depth <= 32 else max(descriptors.spare() // 3, options.num_workers)
