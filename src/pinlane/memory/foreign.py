"""Pinned memory that another allocator owns, counted against the limit while it is alive."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from pinlane.memory import pools
from pinlane.memory.budget import Account, Holder, budget
from pinlane.memory.quarantine import drain
from pinlane.system import forks

T = TypeVar("T")


class Foreign(Holder):
    def __init__(self, account: Account) -> None:
        self.label = "blocks from torch's pool"
        self.account = account
        self._dead: deque[int] = deque()

    def adopt(self, nbytes: int, allocate: Callable[[], T]) -> T:
        """`allocate` returns the object whose death frees the memory."""
        self.collect()
        owner = budget.pin(self, nbytes, allocate)
        weakref.finalize(owner, self._dead.append, nbytes).atexit = False
        return owner

    def requested_bytes(self) -> int:
        return self.reserved_bytes

    def collect(self) -> None:
        for nbytes in drain(self._dead):
            budget.unpinned(self, nbytes)

    def reclaim(self) -> None:
        self.collect()


_holders: weakref.WeakValueDictionary[Account, Foreign] = weakref.WeakValueDictionary()
forks.in_child(_holders.clear)


def adopt(nbytes: int, allocate: Callable[[], T]) -> T:
    account = pools.account()
    holder = _holders.get(account) or _holders.setdefault(account, Foreign(account))
    return holder.adopt(nbytes, allocate)
