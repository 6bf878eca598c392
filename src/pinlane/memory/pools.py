"""Pools: separate caches, each with a limit of its own."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.memory import snapshots
from pinlane.memory.allocator import Allocator
from pinlane.memory.budget import Account
from pinlane.system import forks
from pinlane.system.finalizers import Finalizer
from pinlane.system.sizes import parse_limit
from pinlane.system.weak_set import ThreadSafeWeakSet

_ids = itertools.count()


class MemPool:
    """A cache of pinned memory apart from the default one. Use it through `use_mem_pool`.

    Blocks may outlive their pool, whose memory goes back with the last of them.
    """

    def __init__(self, name: str | None = None, limit: int | str | None = None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"A pool's name must be a string; got {name!r}. Did you mean limit=?")
        nbytes = None if limit is None else parse_limit(limit, "The limit of a MemPool")
        self.id = next(_ids)
        self.name = name or f"pool {self.id}"
        title, remedy = f"the limit of MemPool {self.name!r}", "give the pool a larger limit"
        self._account = Account(title, nbytes, remedy, self.id, self.name)
        self._on_death = Finalizer(setattr, self._account, "closed", True)
        self._allocators: dict[AcceleratorHooks, Allocator] = {}
        self._scopes: list[None] = []  # a counter that is atomic
        _pools.add(self)

    @property
    def limit(self) -> int | None:
        """The most that may be pinned through this pool, in bytes."""
        return self._account.limit

    def snapshot(self) -> snapshots.Snapshot:
        """As `pinlane.snapshot()` inside `use_mem_pool(self)`."""
        return snapshots.take(self._account)

    def use_count(self) -> int:
        """One for this object, plus one for each open `use_mem_pool`."""
        return 1 + len(self._scopes)

    def _allocator(self, hooks: AcceleratorHooks) -> Allocator:
        if (allocator := self._allocators.get(hooks)) is None:
            made = Allocator(hooks, f"{self.name} ({hooks.name})", self._account)
            allocator = self._allocators.setdefault(hooks, made)
        return allocator

    def __repr__(self) -> str:
        return f"MemPool(name={self.name!r}, limit={self.limit!r})"


_pools = ThreadSafeWeakSet[MemPool]()
DEFAULT = MemPool("default pool")
active: ContextVar[MemPool] = ContextVar("pinlane_pool", default=DEFAULT)


@contextmanager
def use_mem_pool(pool: MemPool) -> Iterator[MemPool]:
    """Allocate from `pool`, in this thread or task. Scopes nest."""
    if not isinstance(pool, MemPool):
        raise TypeError(f"use_mem_pool() takes a pinlane.MemPool; got {pool!r}")
    token = active.set(pool)
    pool._scopes.append(None)
    try:
        yield pool
    finally:
        pool._scopes.pop()
        active.reset(token)


def snapshot() -> snapshots.Snapshot:
    """Every pinned segment and its blocks, with the trace that `record_history` has kept.

    Inside `use_mem_pool`, only that pool's.
    """
    pool = active.get()
    return snapshots.take(None if pool is DEFAULT else pool._account)


def allocator_for(hooks: AcceleratorHooks) -> Allocator:
    return active.get()._allocator(hooks)


def account() -> Account:
    return active.get()._account


@forks.in_child
def _abandon() -> None:
    for pool in _pools:
        pool._allocators.clear()
        pool._account.holders.clear()
