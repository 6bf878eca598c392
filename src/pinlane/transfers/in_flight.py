"""Copies that have begun, and the memory that must outlive them."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pinlane.accelerator.fences import bounded_waits, fencing
from pinlane.accelerator.hooks import AcceleratorHooks, Fence, Stream
from pinlane.arrays.layout import AddressRange
from pinlane.errors import PinlaneError
from pinlane.memory.budget import budget
from pinlane.pinning import dlpack
from pinlane.system import forks
from pinlane.system.sizes import GIB

# With more than this under way on one stream, the next copy waits for the oldest.
MOST_TRANSFERS = 256
MOST_BYTES = GIB


class CopiedRange(NamedTuple):
    """Host bytes, and where in device memory they go to or come from."""

    host: AddressRange
    offset: int


class Copy(NamedTuple):
    """Describes a copy between the host and a device that has just been queued."""

    hooks: AcceleratorHooks
    stream: Stream
    fills_host: bool
    ranges: Sequence[CopiedRange]
    """The user's arrays that it reads or fills."""
    memory: Any
    """The device memory. Only the sanitizer uses it, and only when the copy starts."""
    memory_key: Hashable
    """Identifies the device memory without keeping it alive."""
    nbytes: int
    keep: Any
    """The objects that must stay alive until the copy has finished."""


@dataclass(eq=False, slots=True)
class Transfer:
    """A copy that is tracked, and keeps its memory alive, until its fence has completed."""

    copy: Copy
    fence: Fence
    watched: Any
    """The sanitizer's record of it."""
    bytes_before: int = 0
    """The total size of the earlier copies that were tracked on its stream."""

    def touches(self, ranges: Sequence[AddressRange]) -> bool:
        return any(mine.host.overlaps(other) for mine in self.copy.ranges for other in ranges)


class Watcher(Protocol):
    """The sanitizer's interface. Only `report` raises, so a race never interrupts bookkeeping."""

    def started(self, copy: Copy) -> Any: ...

    def waiting(self, block: Callable[[], None], transfers: Sequence[Transfer]) -> None:
        """Call `block`, which waits for these transfers."""

    def poll(self) -> None: ...

    def report(self) -> None: ...


watcher: Watcher | None = None
POISON = 0xA5

_lock = threading.RLock()  # covers the table and no driver call
_queues: dict[Stream, deque[Transfer]] = {}


def add(copy: Copy) -> Transfer:
    """Track a copy that has just been queued, and tell the sanitizer of it."""
    return hold(copy, watcher.started(copy) if watcher else None)


def hold(copy: Copy, watched: Any) -> Transfer:
    """Track a queued copy without telling the sanitizer. `watched` is its record there, if any."""
    hooks, stream, fills_host, ranges, memory, key, nbytes, keep = copy
    if memory is not None:
        copy = Copy(hooks, stream, fills_host, ranges, None, key, nbytes, keep)
    transfer = Transfer(copy, stream.record(), watched)
    with _lock:
        if queue := _queues.setdefault(stream, deque()):
            transfer.bytes_before = queue[-1].bytes_before + queue[-1].copy.nbytes
        queue.append(transfer)
        oldest = queue[0]
        count = len(queue)
    if count > MOST_TRANSFERS or transfer.bytes_before - oldest.bytes_before > MOST_BYTES:
        wait([oldest])
    return transfer


def get_ready(hooks: AcceleratorHooks) -> None:
    """Prepare for a copy or a wait: refuse a graph capture, drop finished copies, report races."""
    refuse_capture(hooks)
    sweep(copying=True)
    report()


def refuse_capture(hooks: AcceleratorHooks) -> None:
    if fencing(hooks).is_capturing():
        raise PinlaneError(
            "pinlane cannot copy or wait while a graph is being captured: a replay would use "
            "memory that has been reused. Copy before the capture, into the graph's own inputs."
        )


def before_filling(address: int, nbytes: int) -> None:
    """Under the sanitizer, make fresh memory differ from whatever a user might write to it."""
    if watcher is not None:
        ctypes.memset(address, POISON, nbytes)


def transfers() -> list[Transfer]:
    """Return all the tracked transfers, on any stream."""
    with _lock:
        return [transfer for queue in _queues.values() for transfer in queue]


def wait(chosen: Sequence[Transfer], first: Callable[[], None] | None = None) -> None:
    """Wait for these transfers, after calling `first`, which may synchronise a whole device."""

    def block() -> None:
        if first is not None:
            first()
        for transfer in chosen:
            transfer.fence.wait()
            _retire(transfer)

    if watcher is None:
        block()
    else:
        watcher.waiting(block, chosen)


def report() -> None:
    """Raise for the races that the sanitizer has found, if it is on."""
    if watcher is not None:
        watcher.report()


def before_reading(ranges: Sequence[AddressRange], *, writing: bool = False) -> None:
    """Wait for the copies that would race with pinlane's own read, or write, of these ranges."""
    listed = transfers() if _queues else ()
    if racing := [t for t in listed if (writing or t.copy.fills_host) and t.touches(ranges)]:
        wait(racing)


def sweep(block: bool = False, *, copying: bool = False) -> None:
    """Drop what finished copies kept alive; with `block`, wait for the others too.

    Even asking a fence breaks a graph capture, so a thread that could not see one asks only if it
    is `copying` or waiting anyway.
    """
    if watcher is not None:
        watcher.poll()
    if not _queues:
        return
    with _lock:
        # Ctrl-C can leave a queue empty.
        queues = [list(queue) for queue in _queues.values() if queue]
    for queue in queues:
        waits = fencing(queue[0].copy.hooks)
        if waits.is_capturing() or not (block or copying or waits.thread_may_wait()):
            continue
        if block and bounded_waits.get() is None:
            wait(queue)
            continue
        for transfer in queue:
            if not transfer.fence.done():
                break
            _retire(transfer)


def _retire(transfer: Transfer) -> None:
    """Forget a finished transfer, and with it the earlier ones of its stream."""
    stream = transfer.copy.stream
    with _lock:  # `listed` outlasts the lock, since freeing device memory calls the driver
        queue = _queues.get(stream)
        if queue and queue[0] is transfer:
            queue.popleft()
            if not queue:
                del _queues[stream]
            return
        listed = list(queue or ())
    if transfer not in listed:
        return
    # Two threads may list their copies in another order than they queued them, so each is asked.
    finished = [other for other in listed[: listed.index(transfer)] if other.fence.done()]
    with _lock:
        queue = _queues.get(stream, deque())
        for gone in (*finished, transfer):
            if gone in queue:
                queue.remove(gone)
        if not queue:
            _queues.pop(stream, None)


budget.collect_hooks.append(sweep)
dlpack.read_hooks.append(before_reading)


@forks.in_child
def _abandon() -> None:
    global _lock, _queues
    forks.kept_alive.append(_queues)
    _lock = threading.RLock()
    _queues = {}
