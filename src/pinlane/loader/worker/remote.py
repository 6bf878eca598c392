"""A worker on another machine: the usual loop, with calls of a Ray actor in place of its socket."""

import asyncio
import dataclasses
import os
import pickle
import socket
import sys
import threading
import traceback
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import ray

from pinlane.errors import WorkerError
from pinlane.loader.collate.errors import note
from pinlane.loader.worker.main import serve
from pinlane.loader.worker.maker import WorkerJob, WorkerStart
from pinlane.loader.worker.messages import EPOCH_BEGUN, STARTED, FetchBatch, Reply
from pinlane.loader.worker.shared_memory import SharedArrays, Writes
from pinlane.loader.worker.shipping import load_job, path_of
from pinlane.memory.lease import Bytes
from pinlane.processes.exceptions import Failure
from pinlane.system import forks
from pinlane.system.mappings import Mapping, shared_file
from pinlane.vision.scope import load_kernel

MISSING_MODULE = (
    "Every node needs the program's modules. Install them there, or send your own with "
    "ray.init(runtime_env={'working_dir': '.'})."
)
_MISSING_FILE = (
    "Every node needs the dataset's files under the same absolute path. Mount or copy them there, "
    "or choose the nodes that have them with ray_options."
)


class Parcel(NamedTuple):
    """What each call of the actor returns: the worker's next reply, in the order of the calls."""

    serial: int
    reply: bytes
    """The pickled fields of a `Reply`."""
    data: Bytes | None
    """The used part of the batch's slot. Ray copies it straight into its object store."""
    pid: int
    node: str


class RemoteWorker:
    """The actor. The loop has a thread of its own, so it works on while Ray stores a reply."""

    def __init__(self) -> None:
        self._channel = _Mailbox()

    async def start(
        self, job: bytes, writes: Writes | None, count: int, start: bytes, wait_for: list[Any]
    ) -> Parcel:
        """Call number 0. `count` is the number of workers."""
        arguments = (job, writes, count, start, wait_for)
        threading.Thread(target=self._run, args=arguments, name="worker", daemon=True).start()
        return await self._channel.reply(0)

    async def exchange(self, number: int, request: bytes, writes: Writes | None) -> Parcel:
        """Hand a request to the loop. Each request causes one reply."""
        self._channel.post(number, request, writes)
        return await self._channel.reply(number)

    async def stack(self) -> str:
        """Return the stacks of the loop and of the threads that fetch for it."""
        frames = sys._current_frames()
        return "\n".join(
            "".join(traceback.format_stack(frames[thread.ident]))
            for thread in threading.enumerate()
            if thread.name.startswith(("worker", "pinlane")) and thread.ident in frames
        )

    def _run(
        self, job: bytes, writes: Writes | None, count: int, pickled: bytes, wait_for: list[Any]
    ) -> None:
        channel: Any = self._channel
        try:
            forks.is_worker = True
            start: WorkerStart = pickle.loads(pickled)
            try:
                given = ray.get_runtime_context().runtime_env
                loaded, shared = load_job(job, given.get("env_vars", ()), "working_dir" in given)
                channel.copies = _Copies(loaded, shared, start.id)
                channel.copies.before(start.epoch, writes)
                loaded = _prepare(loaded, count, wait_for)
            except Exception as error:
                note(error, "While loading the dataset, before any index was fetched.")
                _refuse_all(channel, Failure.of(error, start.id))
            serve(loaded, channel, start)
        except BaseException:  # such as sys.exit() in the dataset
            traceback.print_exc()
        finally:
            os._exit(1)


def _prepare(job: WorkerJob, count: int, wait_for: list[Any]) -> WorkerJob:
    """Load what a forked worker would have inherited."""
    job = dataclasses.replace(job, num_workers=count, on_trainers_host=False)
    if job.fetch.cache is not None:
        ray.wait(wait_for)
        job.fetch.cache.open()
    if job.fetch.fused is not None:
        load_kernel()
    return job


def _refuse_all(channel: "_Mailbox", failure: Failure) -> None:
    """Answer every request with the error that kept the worker from starting."""
    serial = STARTED
    while True:
        channel.send(pickle.dumps(tuple(Reply(serial, failure=failure))))
        request = pickle.loads(channel.receive())
        serial = request[0] if type(request) is tuple else EPOCH_BEGUN


class _Copies:
    """Sees to it that only the trainer writes to this worker's copies of shared arrays."""

    def __init__(self, job: WorkerJob, shared: SharedArrays, worker: int) -> None:
        self._job = job
        self._shared = shared
        self._id = worker
        self._sets_epoch = False
        self._failure: Failure | None = None

    def before(self, request: Any, writes: Writes | None) -> None:
        if type(request) is not tuple:
            self._sets_epoch = request.epoch_was_set
        for number, data in (writes or {}).items():
            self._shared.write(number, ray.get(data) if isinstance(data, ray.ObjectRef) else data)

    def checked(self, reply: Reply) -> Reply:
        """Return the reply, or from the first write on an error in place of each batch."""
        if self._shared.values and self._failure is None:
            is_notice = reply.serial in (STARTED, EPOCH_BEGUN)
            changes = self._shared.changes(thorough=is_notice or reply.batch is None)
            # The loader makes each call of `set_epoch` in every worker, and in the trainer.
            if changes and not (is_notice and self._sets_epoch):
                error = WorkerError(
                    f"A worker wrote to {path_of(self._job, self._shared.values[min(changes)])}, "
                    "which is in shared memory. Workers on Ray have copies, so no other process "
                    "would see that. Return the values with the sample, use cache=, or, if each "
                    "worker may keep its own, store a copy that is not shared."
                )
                self._failure = Failure.of(error, self._id)
        if self._failure is None or reply.serial in (STARTED, EPOCH_BEGUN):
            return reply
        return Reply(reply.serial, failure=self._failure, report=reply.report)


class _Mailbox:
    """Has the methods of `WorkerEnd` for the loop, and `post` and `reply` for the actor's calls.

    The trainer numbers the slots, and names one again only when it has that slot's last batch. So
    Ray has always finished reading a slot before the loop writes to it.
    """

    def __init__(self) -> None:
        self._node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
        self.copies: _Copies | None = None
        # Ray does not keep the order of concurrent calls.
        self._early: dict[int, tuple[bytes, Writes | None]] = {}
        self._posted = 0
        self._requests: deque[tuple[bytes, Writes | None]] = deque()
        self._readable, self._writable = os.pipe()  # holds one byte for each request
        self._replies: dict[int, Future[Parcel]] = {}
        self._sent = 0
        self._slot_of: dict[int, int] = {}  # by serial number
        self._files: list[int] = []
        self._mappings: dict[int, Mapping] = {}

    def post(self, number: int, request: bytes, writes: Writes | None) -> None:
        self._early[number] = (request, writes)
        while self._posted + 1 in self._early:
            self._posted += 1
            self._requests.append(self._early.pop(self._posted))
            os.write(self._writable, b"!")

    async def reply(self, number: int) -> Parcel:
        parcel = await asyncio.wrap_future(self._replies.setdefault(number, Future()))
        del self._replies[number]
        return parcel

    def fileno(self) -> int:
        return self._readable

    def has_message(self) -> bool:
        return bool(self._requests)

    def receive(self) -> bytes:
        os.read(self._readable, 1)
        message, writes = self._requests.popleft()
        if type(fields := pickle.loads(message)) is tuple:
            request = FetchBatch(*fields)
            self._slot_of[request.serial] = request.slot
        if self.copies is not None:
            self.copies.before(fields, writes)
        return message

    def descriptor(self) -> int:
        """Make the next slot's file."""
        self._files.append(shared_file())
        return os.dup(self._files[-1])

    def send(self, message: bytes) -> None:
        reply = Reply(*pickle.loads(message))
        if self.copies is not None:
            reply = self.copies.checked(reply)
        slot = self._slot_of.pop(reply.serial, -1)
        data = None
        if reply.batch is not None:
            used, body = reply.batch[:2]
            data = self._view(slot, sum(body) if type(body) is tuple else used)
        if reply.failure is not None:
            message = pickle.dumps(tuple(reply._replace(failure=self._explain(reply.failure))))
        parcel = Parcel(reply.serial, message, data, os.getpid(), self._node)
        self._replies.setdefault(self._sent, Future()).set_result(parcel)
        self._sent += 1

    def _view(self, slot: int, nbytes: int) -> Bytes | None:
        if not nbytes:
            return None
        if slot not in self._mappings or self._mappings[slot].nbytes < nbytes:
            file = self._files[slot]
            self._mappings[slot] = Mapping(os.fstat(file).st_size, file, populate=False)
        return np.asarray(self._mappings[slot])[:nbytes]

    def _explain(self, failure: Failure) -> Failure:
        """Add the node to an error, and the remedy if something is missing on it."""
        error = failure.exception()
        remedy = MISSING_MODULE if isinstance(error, ImportError) else ""
        if isinstance(error, AttributeError) and "module '__main__'" in str(error):
            remedy = "It cannot be sent from the script. Move it to a module that the node has."
        if isinstance(error, FileNotFoundError):
            remedy = f"{_MISSING_FILE} Here, relative paths start at {os.getcwd()}."
        report = f"{failure.report}\nOn the Ray node {self._node}. {remedy}".rstrip()
        return dataclasses.replace(failure, report=report)
