"""Batches made by worker processes on this host, straight into shared slots."""

import errno
import functools
import pickle
import select
import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pinlane.loader.contents import open_files
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.delivery.unpacking import Layout, SlotBatch
from pinlane.loader.executors.base import Task
from pinlane.loader.executors.pool import Worker, WorkerPool
from pinlane.loader.options import Options
from pinlane.loader.resume.epoch import WorkerEpoch
from pinlane.loader.stats import Recorder
from pinlane.loader.worker.main import serve
from pinlane.loader.worker.maker import WorkerJob
from pinlane.loader.worker.messages import pack_indices
from pinlane.processes import process
from pinlane.system import cores, descriptors, forks, limits
from pinlane.system.sizes import KIB

_BACKGROUND_BYTES = 256 * KIB  # a smaller copy takes less time than handing it to a thread
_READABLE_OR_WRITABLE = select.POLLIN | select.POLLOUT


class ProcessExecutor(WorkerPool):
    """Each worker has a socket to the trainer, and gets a slot's descriptor when it first needs it.

    The trainer's writes never block, since two processes that both block in sending are a deadlock.
    """

    def __init__(self, options: Options, delivery: Delivery, recorder: Recorder) -> None:
        super().__init__(options, delivery, recorder)
        if options.any_worker or options.prefetch_factor * options.num_workers > 32:
            # Each slot costs a descriptor, and most of those are left to the program.
            self.most_tasks = max(descriptors.spare() // 3, options.num_workers)
        self._generation = forks.generation
        self._grant = delivery.granter()
        self._poll = select.poll()
        self._by_descriptor: dict[int, Worker] = {}
        self._known_slots: dict[Worker, set[int]] = {}  # those whose descriptors each has
        self._known_version: dict[Worker, int] = {}
        self._copier: ThreadPoolExecutor | None = None

    def poll(self, seconds: float) -> list[tuple[int, int]]:
        return self._poll.poll(seconds * 1000)

    def collect(self, news: list[tuple[int, int]]) -> list[Task]:
        done: list[Task] = []
        for descriptor, event in news:
            worker = self._by_descriptor[descriptor]
            channel = worker.process.channel
            if event & select.POLLOUT:
                channel.flush()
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

    def take(self, task: Task) -> Any:
        batch: SlotBatch = task.made
        task.made = None
        self._with_memory.discard(task)
        if batch.arrays is None:
            self._delivery.unpack(batch, len(self._with_memory) + 1)
        return self._delivery.assemble(batch)

    def prepare(self, tasks: Iterable[Task]) -> None:
        """On the one-copy route, copy batches out of their slots while the trainer computes."""
        for task in tasks:
            if (batch := task.made) is not None and batch.arrays is None:
                is_large = batch.used >= _BACKGROUND_BYTES
                if is_large and self._copier is None:
                    self._copier = ThreadPoolExecutor(1, "pinlane-copy")
                try:
                    copier = self._copier if is_large else None
                    self._delivery.unpack(batch, len(self._with_memory), copier)
                except Exception as error:
                    task.error = error
                    task.made = None
                    self._with_memory.discard(task)

    def is_at_hand(self, task: Task) -> bool:
        return task.made.copying is None or bool(task.made.copying.done())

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

    def close(self) -> None:
        self.stop()
        if self._copier is not None and self._generation == forks.generation:
            self._copier.shutdown()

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
            try:
                task.grant = self._grant()
            except OSError as error:
                if error.errno == errno.EMFILE:
                    error.add_note(
                        "Each prefetched batch needs an open file. Raise `ulimit -n`, or lower "
                        "prefetch_factor or num_workers."
                    )
                raise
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

    def _receive_batch(self, worker: Worker, task: Task, batch: Any) -> None:
        grant = task.grant
        task.grant = None
        if batch is not None:
            assert grant is not None
            used, body, layout, pins_itself = batch
            if layout is not None:
                worker.layout = Layout(layout)
            task.made = SlotBatch(grant, used, body, worker.layout, pins_itself)
            nbytes = used + (len(body) if type(body) is bytes else body[1])
            if nbytes > self.batch_bytes:
                self.batch_bytes = nbytes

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
