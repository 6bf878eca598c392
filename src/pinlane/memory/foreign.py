"""Pinned memory that torch's pool owns, counted against the limit while it is alive."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Protocol, TypeVar

from pinlane.memory import history, pools
from pinlane.memory.budget import Account, Holder, budget
from pinlane.memory.quarantine import drain
from pinlane.memory.spans import Span, one_block
from pinlane.system import forks


class _Storage(Protocol):
    def data_ptr(self) -> int: ...


T = TypeVar("T", bound=_Storage)


class Foreign(Holder):
    kind = "torch"

    def __init__(self, account: Account) -> None:
        self.label = "blocks from torch's pool"
        self.account = account
        # Not by address: torch may reuse one before its last block has been collected.
        self._live: dict[object, tuple[int, int]] = {}
        self._dead: deque[object] = deque()

    def adopt(self, nbytes: int, allocate: Callable[[], T]) -> T:
        """`allocate` returns the object whose death frees the memory."""
        self.collect()
        owner, key = budget.pin(self, nbytes, allocate), object()
        block = self._live[key] = owner.data_ptr(), nbytes
        released = self._dead
        if history.on:
            history.note("segment_alloc", self, *block)
            released = history.lend(self, *block, released)
        weakref.finalize(owner, released.append, key).atexit = False
        return owner

    def requested_bytes(self) -> int:
        return self.reserved_bytes

    def segments(self) -> list[list[Span]]:
        return [
            one_block(address, nbytes, nbytes) for address, nbytes in self._live.copy().values()
        ]

    def collect(self) -> None:
        for key in drain(self._dead):
            address, nbytes = self._live.pop(key)
            budget.unpinned(self, nbytes)
            if history.on:
                history.note("free_completed", self, address, nbytes)
                history.note("segment_free", self, address, nbytes)

    def reclaim(self) -> None:
        self.collect()


_holders: weakref.WeakValueDictionary[Account, Foreign] = weakref.WeakValueDictionary()
forks.in_child(_holders.clear)


def adopt(nbytes: int, allocate: Callable[[], T]) -> T:
    account = pools.account()
    holder = _holders.get(account) or _holders.setdefault(account, Foreign(account))
    return holder.adopt(nbytes, allocate)
