"""Batches made by worker processes on this host, straight into shared slots."""

import functools
import pickle
import select
import socket
from contextlib import suppress
from time import monotonic
from typing import Any

from pinlane.loader.contents import open_files
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.executors.base import Task
from pinlane.loader.executors.pool import Worker
from pinlane.loader.executors.slots import SlotWorkers
from pinlane.loader.options import Options
from pinlane.loader.resume.epoch import WorkerEpoch
from pinlane.loader.stats import Recorder
from pinlane.loader.worker.main import serve
from pinlane.loader.worker.maker import WorkerJob
from pinlane.loader.worker.messages import pack_indices
from pinlane.processes import process
from pinlane.system import cores, forks, limits

_READABLE_OR_WRITABLE = select.POLLIN | select.POLLOUT


class ProcessExecutor(SlotWorkers):
    """Each worker has a socket to the trainer, and gets a slot's descriptor when it first needs it.

    The trainer's writes never block, since two processes that both block in sending are a deadlock.
    """

    def __init__(self, options: Options, delivery: Delivery, recorder: Recorder) -> None:
        super().__init__(options, delivery, recorder)
        self._poll = select.poll()
        self._by_descriptor: dict[int, Worker] = {}
        self._known_slots: dict[Worker, set[int]] = {}  # those whose descriptors each has
        self._known_version: dict[Worker, int] = {}

    def poll(self, seconds: float) -> list[tuple[int, int]]:
        return self._poll.poll(seconds * 1000)

    def collect(self, news: list[tuple[int, int]]) -> list[Task]:
        done: list[Task] = []
        for descriptor, event in news:
            worker = self._by_descriptor[descriptor]
            channel = worker.process.channel
            if event & select.POLLOUT:
                channel.flush()
                worker.heard_at = worker.heard_at and monotonic()  # it was waiting for the trainer
                if not channel.outbox:
                    self._poll.modify(descriptor, select.POLLIN)
            for message in channel.receive():
                self._take_reply(worker, pickle.loads(message), done)
            if channel.closed_by_peer:
                self._bury(worker)
        if self._backlog:
            self.submit()
        return done

    def check(self) -> list[Task]:
        """Find the dead workers whose own subprocesses keep their sockets open."""
        done = []
        for descriptor, worker in list(self._by_descriptor.items()):
            if not worker.process.is_alive():
                done += self.collect([(descriptor, 0)])
                if descriptor in self._by_descriptor:
                    self._bury(worker)
        return done

    def room_for_workers(self) -> int:
        """How many more workers half of this rank's share of the free memory holds."""
        each = (self.workers[0].process.private_bytes() or 0) + 4 * self.batch_bytes
        return int(limits.host_memory()[0] / cores.local_ranks() / 2 / max(each, 1))

    def stop(self, grace: float = process.GRACE_SECONDS) -> None:
        if self._generation == forks.generation:
            process.stop(self.processes(), grace)
            for worker in self.workers:
                while worker.tasks:
                    worker.tasks.popitem()[1].grant = None  # only now may its slot be reused
            self._with_memory.clear()

    def _launch(self, workers: list[Worker], job: WorkerJob) -> None:
        context = self._options.context
        run = functools.partial(serve, job)
        if process.forks(context):
            self._delivery.before_fork()
            if not job.fetch.iterable:  # a stream's workers may share an offset on purpose
                run = functools.partial(
                    _serve_with_own_offsets, open_files.read_only_offsets(), job
                )
        try:
            starts = [worker.start for worker in workers]
            started = process.start(context, run, starts)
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
                self._known_slots[worker] = set()
                self._known_version[worker] = -1
                self._by_descriptor[child.channel.socket.fileno()] = worker
                self._poll.register(child.channel.socket, select.POLLIN)
        except BaseException:
            process.stop(started, 0)
            raise

    def _send_epoch(self, worker: Worker, epoch: WorkerEpoch) -> None:
        if not worker.process.channel.send(pickle.dumps(epoch, 5)):
            self._poll.modify(worker.process.channel.socket, _READABLE_OR_WRITABLE)

    def _send_task(self, worker: Worker, serial: int, task: Task) -> None:
        if task.grant is None:
            task.grant = self._new_grant()
        slot = task.grant.slot
        slots = self._delivery.pool
        known = self._known_slots[worker]
        live = None
        if self._known_version[worker] != slots.version:
            self._known_version[worker] = slots.version
            known.intersection_update(list(slots.reusable))
            live = known
        is_new = slot.id not in known
        indices = pack_indices(task.batch.indices)
        request = (serial, indices, task.batch.seeds, slot.id, slot.nbytes, is_new, live)
        channel = worker.process.channel
        if not channel.send(pickle.dumps(request, 5), slot.descriptor if is_new else None):
            self._poll.modify(channel.socket, _READABLE_OR_WRITABLE)
        known.add(slot.id)

    def _dismiss(self, worker: Worker) -> None:
        with suppress(OSError):  # it has died, and reading will say so
            worker.process.channel.socket.shutdown(socket.SHUT_WR)

    def _kill(self, worker: Worker) -> None:
        self._unwatch(worker)
        worker.process.reap(0)

    def _name(self, worker: Worker) -> str:
        return f"pid {worker.process.pid}"

    def _stack(self, worker: Worker) -> str:
        worker.process.stuck = bool(self._options.timeout)  # so that ending it need not wait
        stack = worker.process.stack()
        hint = open_files.spawn_hint(stack) if process.forks(self._options.context) else ""
        return f"{stack}\n{hint}".rstrip()

    def _bury(self, worker: Worker) -> None:
        self._unwatch(worker)
        self._note_exit(worker, *worker.process.exit_report())

    def _unwatch(self, worker: Worker) -> None:
        descriptor = worker.process.channel.socket.fileno()
        if self._by_descriptor.pop(descriptor, None) is not None:
            self._poll.unregister(descriptor)
            del self._known_slots[worker], self._known_version[worker]


def _serve_with_own_offsets(offsets: dict[int, int], job: WorkerJob, *arguments: Any) -> None:
    open_files.separate_offsets(offsets)
    serve(job, *arguments)
