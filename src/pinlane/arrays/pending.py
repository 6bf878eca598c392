"""Copies that have begun, and the memory that must outlive them."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pinlane.accelerator.fences import fencing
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
    """The bytes of a host array, and where on the device they go to or come from."""

    owner: Any
    span: Span
    memory: Any
    offset: int


@dataclass(frozen=True, eq=False)
class Transfer:
    """One copy."""

    hooks: AcceleratorHooks
    stream: Stream
    fence: Fence
    fills_host: bool
    nbytes: int
    host: Sequence[Span]
    """The user's arrays that it reads or fills."""
    device: Hashable
    """What its route calls the device memory."""
    keep: Any

    def touches(self, spans: Sequence[Span]) -> bool:
        return any(a < b + m and b < a + n for a, n in self.host for b, m in spans)


class Watcher(Protocol):
    """The sanitizer."""

    def started(self, transfer: Transfer, pieces: Sequence[Piece]) -> None: ...

    def waiting(self, wait: Callable[[], None], transfers: Sequence[Transfer] | None) -> None:
        """Call `wait`, which blocks for these transfers, or for the whole device."""


watcher: Watcher | None = None

_lock = threading.RLock()  # covers the table and no driver call
_queues: dict[Stream, deque[Transfer]] = {}


def add(transfer: Transfer, pieces: Sequence[Piece]) -> None:
    with _lock:
        queue = _queues.setdefault(transfer.stream, deque())
        queue.append(transfer)
        older = list(queue)[:-1]
    if watcher is not None:
        watcher.started(transfer, pieces)
    nbytes = 0
    for count, other in enumerate(reversed(older), 2):
        nbytes += other.nbytes
        if count > MOST_TRANSFERS or nbytes > MOST_BYTES:
            wait([other])
            break


def transfers() -> list[Transfer]:
    with _lock:
        return [transfer for queue in _queues.values() for transfer in queue]


def wait(chosen: Sequence[Transfer]) -> None:
    def block() -> None:
        for transfer in chosen:
            transfer.fence.wait()
            _retire(transfer)

    if watcher is None:
        block()
    else:
        watcher.waiting(block, chosen)


def before_reading(spans: Sequence[Span]) -> None:
    """pinlane is about to read host memory itself, which a download may still be filling."""
    if filling := [t for t in transfers() if t.fills_host and t.touches(spans)]:
        wait(filling)


def sweep(block: bool = False) -> None:
    """Drop what finished copies kept alive; with `block`, wait for the others too."""
    if not _queues:
        return
    with _lock:
        queues = [list(queue) for queue in _queues.values()]
    for queue in queues:
        if fencing(queue[0].hooks).is_capturing():  # even asking a fence would break the capture
            continue
        if block:
            wait(queue)
            continue
        for transfer in queue:
            if not transfer.fence.done():
                break
            _retire(transfer)


def _retire(transfer: Transfer) -> None:
    """Forget a finished transfer, and with it the earlier ones of its stream."""
    with _lock:
        queue = _queues.get(transfer.stream)
        if queue is None or transfer not in queue:
            return
        # Held until the lock is released, since freeing device memory calls the driver.
        finished = [queue.popleft() for _ in range(queue.index(transfer) + 1)]
        if not queue:
            del _queues[transfer.stream]
    finished.clear()


budget.keepers.append(sweep)
_inherited: list[object] = []  # kept alive: a fence's destructor would call the driver


@forks.in_child
def _abandon() -> None:
    global _lock, _queues
    _inherited.append(_queues)
    _lock, _queues = threading.RLock(), {}
