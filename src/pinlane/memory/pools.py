"""Pools: separate caches, each with a limit of its own."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pinlane.accelerator.current import current_accelerator
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.memory.allocator import Allocator
from pinlane.memory.budget import Account, MemoryStats, budget
from pinlane.memory.snapshots import build
from pinlane.system import forks
from pinlane.system.finalizers import Finalizer
from pinlane.system.sizes import parse_limit
from pinlane.system.weak_set import ThreadSafeWeakSet

_ids = itertools.count()


class MemPool:
    """A cache of pinned memory apart from the default one. Use it through `use_mem_pool`.

    Blocks may outlive their pool, whose memory goes back with the last of them.

    Args:
        name: What errors and snapshots call it.
        limit: The most that it may pin, as for `set_memory_limit`. None leaves only that limit.

    Raises:
        TypeError: `name` is not a string, or `limit` neither an integer nor a string.
        ValueError: `limit` is not a size.

    Example:
        >>> pool = pinlane.MemPool("kv cache", limit="2GiB")
        >>> with pinlane.use_mem_pool(pool):
        ...     page = pinlane.empty((256, 1024), torch.float16)
    """

    def __init__(self, name: str | None = None, limit: int | str | None = None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"A pool's name must be a string; got {name!r}. Did you mean limit=?")
        nbytes = None if limit is None else parse_limit(limit, "The limit of a MemPool")
        self.id = next(_ids)
        self.name: str = build.plain(name) or f"pool {self.id}"
        title = f"the limit of MemPool {self.name!r}"
        remedy = "give the pool a larger limit"
        self._account = Account(title, nbytes, remedy, self.id, self.name)
        self._on_death = Finalizer(setattr, self._account, "closed", True)
        self._allocators: dict[AcceleratorHooks, Allocator] = {}
        self._scopes: list[None] = []  # a counter that is atomic
        _pools.add(self)

    @property
    def limit(self) -> int | None:
        """The most that may be pinned through this pool, in bytes."""
        return self._account.limit

    def reserve(self, size: int | str) -> None:
        """Pin `size` more bytes now, for the current accelerator, and keep them for this pool.

        Blocks of any size are cut from them first. They stay pinned through `empty_cache` and at
        the limit, until the pool has died.

        Args:
            size: Bytes, or a text such as "2GiB". It is rounded up to a page.

        Raises:
            OutOfPinnedMemoryError: A limit or the driver does not allow that much.
            AcceleratorUnavailableError: The accelerator can never reuse a block.
            TypeError: `size` is neither an integer nor a string.
            ValueError: `size` is negative, or a text that is not a size.

        Example:
            >>> pool.reserve("2GiB")
        """
        if (nbytes := parse_limit(size, "The size of MemPool.reserve()")) is None:
            raise ValueError("MemPool.reserve() needs a size such as '2GiB'; got 'unlimited'")
        if nbytes:
            self._allocator(current_accelerator()).reserve(nbytes)

    def stats(self) -> MemoryStats:
        """Return `memory_stats()` of this pool alone. Its `limit_bytes` is the pool's own."""
        return budget.stats(self._account)

    def snapshot(self) -> build.Snapshot:
        """Return `pinlane.snapshot()` of this pool alone."""
        return build.take(self._account)

    def use_count(self) -> int:
        """Return one for this object, plus one for each open `use_mem_pool` block that uses it."""
        return 1 + len(self._scopes)

    def _allocator(self, hooks: AcceleratorHooks) -> Allocator:
        return self._allocators.get(hooks) or self._allocators.setdefault(
            hooks, Allocator(hooks, f"{self.name} ({hooks.name})", self._account)
        )

    def __repr__(self) -> str:
        return f"MemPool(name={self.name!r}, limit={self.limit!r})"


_pools = ThreadSafeWeakSet[MemPool]()
DEFAULT = MemPool("default pool")
active: ContextVar[MemPool] = ContextVar("pinlane_pool", default=DEFAULT)


@contextmanager
def use_mem_pool(pool: MemPool) -> Iterator[MemPool]:
    """Allocate from a pool inside a `with` block, in this thread or task. Scopes nest.

    Args:
        pool: The pool. It also pays for loaders and in-place pins that begin in the block.

    Returns:
        A context manager that yields `pool`.

    Raises:
        TypeError: `pool` is not a `MemPool`.

    Example:
        >>> with pinlane.use_mem_pool(pinlane.MemPool()) as pool:
        ...     weights = pinlane.pin_memory(model.state_dict())
    """
    if not isinstance(pool, MemPool):
        raise TypeError(f"use_mem_pool() takes a pinlane.MemPool; got {pool!r}")
    token = active.set(pool)
    pool._scopes.append(None)
    try:
        yield pool
    finally:
        pool._scopes.pop()
        active.reset(token)


def snapshot() -> build.Snapshot:
    """Describe all pinned memory or, inside `use_mem_pool`, that pool's.

    Returns:
        A dict like torch's, with the "segments" and their blocks, and under "device_traces" the
        events that `record_history` has kept.

    Example:
        >>> sizes = [segment["total_size"] for segment in pinlane.snapshot()["segments"]]
    """
    pool = active.get()
    return build.take(None if pool is DEFAULT else pool._account)


def allocator_for(hooks: AcceleratorHooks) -> Allocator:
    """The active pool's allocator for an accelerator."""
    pool = active.get()
    return pool._allocators.get(hooks) or pool._allocator(hooks)


def account() -> Account:
    """The active pool's account."""
    return active.get()._account


@forks.in_child
def _abandon() -> None:
    for pool in _pools:
        pool._allocators.clear()
        pool._account.reset()
