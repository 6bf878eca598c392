"""The trainer's side of its Ray actors: their calls, and the thread that receives their batches."""

import atexit
import contextlib
import ctypes
import math
import os
import queue
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray

from pinlane.errors import WorkerError
from pinlane.loader.executors.ray_cluster import Reservation
from pinlane.loader.worker.remote import Parcel
from pinlane.memory.lease import Bytes, address_of
from pinlane.system import forks
from pinlane.transport.slot import Grant, Slot, SlotFile

_STOP_SECONDS = 10.0


class Destination(NamedTuple):
    """Where a batch goes. Holding it keeps the slot from being reused, and its file open."""

    grant: Grant
    file: SlotFile


class Actor:
    """One worker process on the cluster. It also serves as that worker's `WorkerHandle`."""

    def __init__(self, handle: Any, reservation: Reservation) -> None:
        self.handle = handle
        """None once it has been ended."""
        self.reservation = reservation
        self.replaces_on: str | None = None
        """If it replaces a lost worker, the id of that one's node."""
        self.started_at = math.inf
        self.pid = 0
        self.node = ""
        """Both are known from its first reply on."""
        self.has_failed = False
        self.calls: deque[Future[Parcel]] = deque()
        """The calls whose replies have not been received, oldest first."""
        self.requests = 0
        self.writes_seen = 0
        """How many of the trainer's changes to shared arrays it has been sent."""
        self.destinations: dict[int, Destination] = {}
        """By serial number."""
        self.slot_of: dict[int, int] = {}
        """Which of its own slots it uses for each unanswered serial number."""
        self.free_slots: list[int] = []

    def is_alive(self) -> bool:
        return self.handle is not None and not self.has_failed

    def private_bytes(self) -> None:
        """It takes none of this host's memory that could be measured from here."""

    def kill(self) -> None:
        if (handle := self.handle) is not None and ray.is_initialized():
            with contextlib.suppress(Exception):  # the cluster has gone, and the actor with it
                ray.kill(handle)

    terminate = kill

    def join(self, timeout: float | None = None) -> None:
        """Wait until it no longer answers."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self.is_alive() and time.monotonic() < deadline:
            self.stack()
            time.sleep(0.01)

    def stack(self) -> str:
        try:
            return str(ray.get(self.handle.stack.remote(), timeout=2))
        except ray.exceptions.GetTimeoutError:
            return "(It does not answer: it is still starting, or holds the GIL.)"
        except ray.exceptions.RayError:
            self.has_failed = True
            return "(It has died.)"

    def end(self) -> None:
        """Kill it, and drop the replies that have not been received."""
        self.kill()
        self.handle = None
        self.calls = deque()
        self.destinations = {}


class Arrival(NamedTuple):
    """A reply whose batch is in its slot. Or, without a reply, why the actor was lost."""

    actor: Actor
    reply: bytes | None
    grant: Grant | None = None
    error: str = ""


class Receiver:
    """Copies each batch from Ray's object store into its slot, as soon as it is on this host.

    Ray calls back for each reply, so nothing here looks at workers that have no news.
    """

    def __init__(self) -> None:
        self.arrivals: deque[Arrival] = deque()
        self.actors: set[Actor] = set()
        self.reservations: set[Reservation] = set()
        """These and the actors are given up by `stop`."""
        self._bell = queue.SimpleQueue[None]()
        self._news = queue.SimpleQueue[Actor | None]()
        self._generation = forks.generation
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="pinlane-receive", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # before Ray unmaps the store that the thread may be reading

    def send(self, actor: Actor, request: bytes, writes: Any) -> None:
        if not ray.is_initialized():  # the call would start a cluster
            raise WorkerError("Ray was shut down while this loader's workers were running.")
        actor.requests += 1
        self.expect(actor, actor.handle.exchange.remote(actor.requests, request, writes))

    def expect(self, actor: Actor, reference: Any) -> None:
        """Receive this call's reply, after those of the actor's earlier calls."""
        call = reference.future()
        actor.calls.append(call)
        news = self._news
        call.add_done_callback(lambda _: news.put(actor))

    def wait(self, seconds: float) -> None:
        """Wait until there may be arrivals."""
        with contextlib.suppress(queue.Empty):
            while not self._bell.empty():
                self._bell.get_nowait()
            if seconds and not self.arrivals:
                self._bell.get(timeout=seconds)

    def deliver(self, arrival: Arrival) -> None:
        self.arrivals.append(arrival)
        self._bell.put(None)

    def stop(self) -> None:
        """End all actors. The thread does it, since a finalizer may run inside a call of Ray's."""
        if self._generation == forks.generation:
            self._is_stopping = True
            self._news.put(None)
            if threading.current_thread() is not self._thread:
                self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        while (actor := self._news.get()) is not None and not self._is_stopping:
            calls = actor.calls
            while calls and calls[0].done():
                self._receive(actor, calls.popleft())
        for actor in list(self.actors):
            actor.end()
        for reservation in list(self.reservations):
            reservation.release()
        self.arrivals.clear()
        self._bell.put(None)
        atexit.unregister(self.stop)

    def _receive(self, actor: Actor, call: Future[Parcel]) -> None:
        try:
            serial, reply, data, actor.pid, actor.node = call.result()
            actor.started_at = min(actor.started_at, time.monotonic())
            destination = actor.destinations.pop(serial, None)
            if destination is not None and data is not None:
                _copy(data, destination.grant.slot)
            self.deliver(Arrival(actor, reply, destination and destination.grant))
        except BaseException as error:
            # Later replies may build on this one, so the worker counts as lost.
            actor.has_failed = True
            self.deliver(Arrival(actor, None, error=f"{type(error).__name__}: {error}"))


def _copy(data: Bytes, slot: Slot) -> None:
    """Copy without the GIL. A slot that has been used before is mapped and pinned already."""
    if len(data) <= slot.nbytes:
        ctypes.memmove(slot.address, address_of(data), len(data))
        return
    offset = 0
    while offset < len(data):  # this makes the file longer, and delivery maps it anew
        offset += os.pwrite(slot.descriptor, data[offset:].data, offset)
