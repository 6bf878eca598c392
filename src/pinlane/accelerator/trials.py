"""The experiments that show whether a driver does what lending relies on.

A trial returns if the driver passed. No trial waits without limit, and a slow machine or a busy
device can only postpone one: it fails on wrong bytes, on a fence that passes early, or on an error.
"""

import _thread
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pinlane.accelerator.hooks import Fence
from pinlane.accelerator.waiting import wait_on_thread
from pinlane.errors import PinlaneError
from pinlane.system.mappings import PAGE_BYTES, Mapping, grow_file, shared_file

IDLE_SECONDS = 0.1  # the longest wait for the program's own work on the device
COPY_SECONDS = 5.0  # the longest wait for a trial's own copy
HOLD_SECONDS = 0.5  # a timer releases a held stream by then, even if a driver call blocks
GRACE_SECONDS = 0.002  # ample for a fence with nothing to wait for to pass
HOLDS = 3


class PostponedError(PinlaneError):
    """The trial could show nothing now. `overdue` stays locked while the device is still busy."""

    def __init__(self, reason: str, overdue: _thread.LockType | None = None) -> None:
        super().__init__(reason)
        self.overdue = overdue


class RefusedError(PinlaneError):
    """The driver would not register shared memory, although it pins memory of its own."""


class DeviceProbe(ABC):
    """What trials need on one device: a stream of their own, and a few pages of memory."""

    def __init__(self) -> None:
        self.slots: list[Mapping] = []
        """Shared pages that are or may be registered. They stay mapped until `close`."""
        self.is_copying = False
        """Whether a copy may still be under way, so that nothing may be freed."""

    @abstractmethod
    def pages(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Return two pages that the driver allocated: one to send, and one to receive into."""

    @abstractmethod
    def register(self, slot: Mapping) -> None:
        """Pin a shared page as a loader's slot is pinned."""

    @abstractmethod
    def round_trip(self, page: NDArray[np.uint8]) -> None:
        """Queue a copy of `page` to the device, and from there into the receiving page."""

    @abstractmethod
    def record(self) -> Fence:
        """Record a fence on the probe's stream."""

    @abstractmethod
    def close(self) -> None:
        """Unregister the slots and free everything, which may wait for the whole device."""


class HoldingProbe(DeviceProbe):
    """A probe that can hold its stream back, and so can test fences."""

    @abstractmethod
    def new_gate(self) -> tuple[Callable[[], None], Callable[[], None]]:
        """Return two functions: one holds the stream's later work back, and one releases it.

        The second must not call the driver. It may be called first, or twice.
        """

    @abstractmethod
    def record_device(self) -> Fence:
        """Record the fence that should cover every stream of the device."""


def copy_arrives(probe: DeviceProbe) -> None:
    """Check that the device reads what another process writes to a registered slot."""
    _, received = probe.pages()
    descriptor = shared_file()
    try:
        grow_file(descriptor, PAGE_BYTES)
        slot = Mapping(PAGE_BYTES, descriptor)
        probe.slots.append(slot)
        try:
            probe.register(slot)
        except Exception as error:
            probe.slots.remove(slot)
            raise RefusedError(f"the driver refused to register shared memory ({error})") from None
        # After registering, and not through this mapping: that is how a worker's writes arrive.
        sent = os.urandom(PAGE_BYTES)
        os.pwrite(descriptor, sent, 0)
    finally:
        os.close(descriptor)
    probe.is_copying = True
    probe.round_trip(np.asarray(slot))
    _finish(probe)
    if received.tobytes() != sent:
        raise PinlaneError("the bytes that came back differ from those in the slot")


def stream_fence_waits(probe: HoldingProbe) -> None:
    """Check that a stream's fence waits for a copy that is held back on that stream."""
    _fence_waits(probe, probe.record)


def device_fence_waits(probe: HoldingProbe) -> None:
    """Check that the device's fence waits for a copy that is held back on another stream."""
    # A fence that misses our stream would look right for as long as it waits for other work.
    _wait(probe.record_device(), IDLE_SECONDS)
    _fence_waits(probe, probe.record_device)


def _fence_waits(probe: HoldingProbe, record: Callable[[], Fence]) -> None:
    source, received = probe.pages()
    for _ in range(HOLDS):
        sent = os.urandom(PAGE_BYTES)
        source[:] = np.frombuffer(sent, np.uint8)
        fence, passed, timed_out = _record_behind_held_copy(probe, record)
        _wait(fence, COPY_SECONDS)
        arrived = received.tobytes() == sent
        _finish(probe)
        if passed and timed_out:  # it was right to pass, so this round shows nothing
            continue
        if passed or not arrived:
            raise PinlaneError("the fence passed before the copy had arrived")
        return
    raise PinlaneError("the driver's calls block until the copy has ended")


def _record_behind_held_copy(
    probe: HoldingProbe, record: Callable[[], Fence]
) -> tuple[Fence, bool, bool]:
    """Return the fence, whether it passed, and whether the timer had released the copy by then."""
    hold, release = probe.new_gate()
    timed_out = threading.Event()

    def time_out() -> None:
        timed_out.set()  # first, so that a fence that passes because of this is never blamed
        release()

    timer = threading.Timer(HOLD_SECONDS, time_out)
    probe.is_copying = True
    try:
        timer.start()
        hold()
        probe.round_trip(probe.pages()[0])
        fence = record()
        if not fence.done():  # asking also makes a driver submit work that it has batched
            time.sleep(GRACE_SECONDS)
        return fence, fence.done(), timed_out.is_set()
    finally:
        release()
        timer.cancel()
        if timer.is_alive():
            timer.join()


def _finish(probe: DeviceProbe) -> None:
    """Wait for the probe's own copies."""
    _wait(probe.record(), COPY_SECONDS)
    probe.is_copying = False


def _wait(fence: Fence, seconds: float) -> None:
    if not fence.done() and (overdue := wait_on_thread(fence, seconds)) and not fence.done():
        raise PostponedError("the device is busy", overdue)
