"""Copies that have begun, and the memory that must outlive them."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pinlane.accelerator.fences import bounded_waits, fencing
from pinlane.accelerator.hooks import AcceleratorHooks, Fence, Stream
from pinlane.memory.budget import budget
from pinlane.system import forks
from pinlane.system.sizes import GIB

# With more than this under way on one stream, the next copy waits for the oldest.
MOST_TRANSFERS = 256
MOST_BYTES = GIB

Span = tuple[int, int]
"""An address and a size."""


class Piece(NamedTuple):
    """Host bytes, and where on the device they go to or come from."""

    span: Span
    offset: int


class Copy(NamedTuple):
    """What has just been queued."""

    hooks: AcceleratorHooks
    stream: Stream
    fills_host: bool
    pieces: Sequence[Piece]
    """The user's arrays that it reads or fills."""
    memory: Any
    device: Hashable
    """Names the device memory without keeping it alive."""
    nbytes: int
    keep: Any
    """What must outlive it."""


@dataclass(frozen=True, eq=False)
class Transfer:
    copy: Copy
    fence: Fence
    watched: Any
    """The sanitizer's record of it."""

    def touches(self, spans: Sequence[Span]) -> bool:
        return any(overlap(piece.span, span) for piece in self.copy.pieces for span in spans)


def overlap(one: Span, other: Span) -> bool:
    return max(one[0], other[0]) < min(sum(one), sum(other))


class Watcher(Protocol):
    """The sanitizer. Only `report` raises, so that no race leaves our own books half done."""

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
    return hold(copy, watcher.started(copy) if watcher else None)


def hold(copy: Copy, watched: Any) -> Transfer:
    transfer = Transfer(copy._replace(memory=None), copy.stream.record(), watched)
    with _lock:
        queue = _queues.setdefault(copy.stream, deque())
        older = list(queue)
        queue.append(transfer)
    nbytes = 0
    for count, other in enumerate(reversed(older), 2):
        nbytes += other.copy.nbytes
        if count > MOST_TRANSFERS or nbytes > MOST_BYTES:
            wait([other])
            break
    return transfer


def before_filling(address: int, nbytes: int) -> None:
    """Under the sanitizer, make fresh memory differ from whatever a user might write to it."""
    if watcher is not None:
        ctypes.memset(address, POISON, nbytes)


def transfers() -> list[Transfer]:
    with _lock:
        return [transfer for queue in _queues.values() for transfer in queue]


def wait(chosen: Sequence[Transfer], first: Callable[[], None] | None = None) -> None:
    """`first` is a wider wait, which covers the chosen transfers."""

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


def before_reading(spans: Sequence[Span]) -> None:
    """pinlane is about to read host memory itself, which a download may still be filling."""
    if filling := [t for t in transfers() if t.copy.fills_host and t.touches(spans)]:
        wait(filling)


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
        listed = list(_queues.get(stream, ()))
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
_inherited: list[object] = []  # kept alive: a fence's destructor would call the driver


@forks.in_child
def _abandon() -> None:
    global _lock, _queues
    _inherited.append(_queues)
    _lock, _queues = threading.RLock(), {}
