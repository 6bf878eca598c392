"""The parent's side of its workers: requests out, replies in, and the dead replaced."""

import dataclasses
import io
import pickle
import select
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from pinlane.errors import WorkerError
from pinlane.loader.collate.errors import short
from pinlane.loader.delivery.unpacking import Layout, SlotBatch
from pinlane.loader.resume.position import Mark, Stream, is_stateful
from pinlane.loader.worker import main as protocol
from pinlane.loader.worker.main import Assignment
from pinlane.processes import process
from pinlane.processes.process import Process
from pinlane.system import forks
from pinlane.system.warn import warn
from pinlane.transport.slots import Grant, SlotPool


@dataclass(eq=False, slots=True)
class Task:
    worker: int
    request: tuple[Any, ...]
    grant: Grant | None = None
    mark: Mark = Mark()  # noqa: RUF009
    # Known once the worker has replied:
    kind: int = -1
    result: Any = None
    stream: Stream = Stream()  # noqa: RUF009
    timing: Any = None


class _Member:
    def __init__(self, stream: Stream) -> None:
        self.process: Process
        self.stream = stream
        """As of its last reply, which is where a replacement takes over."""
        self.owed: deque[Task] = deque()
        self.layout = Layout([])
        self.pool_version = -1
        self.slots: set[int] = set()
        """Those whose descriptors it has."""


class Crew:
    def __init__(self, context: Any, job: Assignment, pool: SlotPool, restarts: int) -> None:
        self.members: list[_Member] = []
        self.restarts = 0
        self._context = context
        self._job = job
        self._pool = pool
        self._allowed_restarts = restarts
        self._generation = forks.generation
        self._poll = select.poll()
        self._by_descriptor: dict[int, int] = {}

    def start(self, streams: list[Stream]) -> None:
        for stream in streams:
            member = _Member(stream)
            self._launch(len(self.members), member)
            self.members.append(member)

    def stop(self, grace: float = process.GRACE_SECONDS) -> None:
        """Safe in a finalizer: it takes no lock and calls no driver."""
        if self._generation == forks.generation:
            process.stop((member.process for member in self.members), grace)
            for member in self.members:
                member.owed.clear()  # only now may their slots be reused

    def send(self, task: Task) -> None:
        member = self.members[task.worker]
        self._post(member, task)
        member.owed.append(task)

    def wait(self, seconds: float) -> list[tuple[int, int]]:
        """The only call that blocks. It changes nothing, so Ctrl-C may interrupt it."""
        return self._poll.poll(seconds * 1000)

    def receive(self, events: list[tuple[int, int]]) -> list[Task]:
        """The tasks that were answered. Raises for a death that no restart can mend."""
        answered = []
        for worker, event in [(self._by_descriptor[fd], event) for fd, event in events]:
            member = self.members[worker]
            channel = member.process.channel
            if event & select.POLLOUT:
                channel.flush()
                if not channel.outbox:
                    self._poll.modify(channel.socket, select.POLLIN)
            answered += [self._answer(member, message) for message in channel.receive()]
            if channel.closed_by_peer:
                self._bury(worker)
        return answered

    def check(self) -> None:
        """A worker's own subprocess can keep its socket open after it has died."""
        for worker, member in enumerate(self.members):
            if not member.process.is_alive():
                self._bury(worker)

    def describe(self, worker: int) -> str:
        member = self.members[worker]
        who = f"Worker {worker} (pid {member.process.pid})"
        if not member.owed:
            return f"{who} was idle."
        if member.owed[0].grant is None:
            return f"{who} was starting an epoch."
        if self._job.recipe.iterable:
            return f"{who} was on its batch {member.stream.batches} of the iterable data set."
        return f"{who} was on the data set's indices {short(member.owed[0].request[1])}."

    def replace(self, worker: int, report: str) -> None:
        """Start another worker where this one was, and give it the same tasks; or raise."""
        member = self.members[worker]
        if self.restarts >= self._allowed_restarts:
            used = (
                f"\nAll max_worker_restarts={self.restarts} are used up." if self.restarts else ""
            )
            raise WorkerError(report + used)
        recipe = self._job.recipe
        stream = member.stream
        if error := stream.error():
            raise WorkerError(f"{report}\nThe worker cannot be restarted. {error}")
        if recipe.iterable and not (
            stream.ended or is_stateful(recipe.dataset) or stream.resumable()
        ):
            raise WorkerError(
                f"{report}\nThe worker cannot be restarted: its iterable data set has no "
                "state_dict() and load_state_dict(), so samples would be lost or repeated."
            )
        self._unwatch(member)
        member.process.reap(0)
        self.restarts += 1
        self._launch(worker, member)
        for task in member.owed:
            self._post(member, task)
        warn(
            f"Restart {self.restarts} of {self._allowed_restarts}: replaying the batches of "
            f"worker {worker}. {report}",
            RuntimeWarning,
        )

    def _bury(self, worker: int) -> None:
        self._unwatch(self.members[worker])
        headline, evidence = self.members[worker].process.exit_report()
        self.replace(worker, f"{headline} {self.describe(worker)}\n{evidence}".strip())

    def _launch(self, worker: int, member: _Member) -> None:
        job = dataclasses.replace(self._job, id=worker, stream=member.stream)
        try:
            [member.process] = process.start(self._context, job, [None])
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            error.add_note(
                "With the spawn and forkserver start methods the data set, collate_fn and "
                "worker_init_fn must be picklable. Or pass multiprocessing_context='fork'."
            )
            raise
        member.slots = set()
        self._by_descriptor[member.process.channel.socket.fileno()] = worker
        self._poll.register(member.process.channel.socket, select.POLLIN)

    def _unwatch(self, member: _Member) -> None:
        descriptor = member.process.channel.socket.fileno()
        if self._by_descriptor.pop(descriptor, None) is not None:
            self._poll.unregister(descriptor)

    def _post(self, member: _Member, task: Task) -> None:
        channel = member.process.channel
        if task.grant is None:
            channel.send(pickle.dumps(task.request))
        else:
            slot, version, reusable = task.grant.slot, self._pool.version, None
            if member.pool_version != version:
                reusable = member.slots = member.slots & set(self._pool.reusable)
            is_new = slot.id not in member.slots
            message = _dumps((*task.request, slot.id, slot.nbytes, is_new, reusable))
            channel.send(message, slot.descriptor if is_new else None)
            member.pool_version = version
            member.slots.add(slot.id)
        if channel.outbox:
            self._poll.modify(channel.socket, select.POLLIN | select.POLLOUT)

    def _answer(self, member: _Member, message: bytearray) -> Task:
        task = member.owed.popleft()
        task.kind, task.result, saved, task.timing, kept = pickle.loads(message)
        snapshot = saved and pickle.loads(saved)
        grant, task.grant = task.grant, None
        batches, ended, start, now = member.stream
        if grant is None:
            member.stream = Stream(start=snapshot)
            self._job = dataclasses.replace(self._job, shared_seed=task.request[1])
        elif task.kind == protocol.ENDED:
            member.stream = Stream(batches, True, start, snapshot)
        else:
            member.stream = Stream(batches + 1, ended, start, snapshot or now)
        task.stream = member.stream
        if grant is not None:
            grant.slot.spoiled |= kept
            if task.kind == protocol.BATCH:
                used, body, pieces, pins_itself = task.result
                if pieces is not None:
                    member.layout = Layout(pieces)
                task.result = SlotBatch(grant, used, body, member.layout, pins_itself)
        return task


def _reduce_indices(tensor: torch.Tensor) -> Any:
    """A tensor of indices is often a slice of a whole permutation, which pickle would send."""
    try:
        return torch.from_numpy, (tensor.cpu().numpy().copy(),)
    except (TypeError, RuntimeError):  # NumPy has no such dtype or layout, or gradients
        return tensor.detach().clone().requires_grad_(tensor.requires_grad).__reduce_ex__(5)


class _IndexPickler(pickle.Pickler):
    dispatch_table = {torch.Tensor: _reduce_indices}  # noqa: RUF012


def _dumps(request: tuple[Any, ...]) -> bytes:
    indices = request[1]
    if type(indices) is list and indices and type(indices[0]) is int:
        return pickle.dumps(request, 5)
    file = io.BytesIO()
    _IndexPickler(file, 5).dump(request)
    return file.getvalue()
