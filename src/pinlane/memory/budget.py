"""One hard limit over everything that pinlane pins."""

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.memory.snapshots import history
from pinlane.memory.snapshots.block_info import LIVE, BlockInfo
from pinlane.system import forks, limits
from pinlane.system.sizes import GIB, format_size, parse_limit

T = TypeVar("T")


@dataclass(frozen=True)
class MemoryStats:
    """Pinned memory in this process, over all accelerators and loaders, or in one pool."""

    requested_bytes: int
    """Bytes that live arrays and batches asked for."""
    reserved_bytes: int
    """Bytes pinned, caches included. The limit applies to this."""
    peak_reserved_bytes: int
    """The highest `reserved_bytes` so far."""
    driver_allocations: int
    """Calls so far that allocated or registered memory."""
    driver_frees: int
    """Calls so far that freed or unregistered memory."""
    limit_bytes: int | None
    """The limit, or None if there is none."""


@dataclass(eq=False)
class Account:
    """A limit, and the bytes charged against it."""

    name: str
    limit: int | None
    remedy: str
    pool_id: int = 0
    pool_name: str = ""
    reserved: int = 0
    peak: int = 0
    allocations: int = 0
    frees: int = 0
    closed: bool = False
    """Set when its pool has died: from then on nothing is cached for it."""
    holders: dict[Hashable, Any] = field(default_factory=dict)

    def holder(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return this account's holder for `key`, calling `make` on first use."""
        found: T = self.holders.get(key) or self.holders.setdefault(key, make())
        return found

    def reset(self) -> None:
        """Zero the counters and forget the holders, for a forked child."""
        self.reserved = self.peak = self.allocations = self.frees = 0
        self.holders.clear()

    def has_room(self, nbytes: int) -> bool:
        return self.limit is None or self.reserved + nbytes <= self.limit


class Holder(ABC):
    """Something that keeps memory pinned. The budget keeps it alive for as long as it does."""

    label: str
    kind: str
    account: Account
    """The pool that its memory is charged to. The overall limit applies as well."""
    reserved_bytes = 0

    @property
    def pool_id(self) -> int:
        return self.account.pool_id

    @abstractmethod
    def segments(self) -> list[list[BlockInfo]]:
        """Return the blocks of each segment that this holder has pinned, for a snapshot."""

    def requested_bytes(self) -> int:
        """Return how many of its pinned bytes are in use."""
        return sum([b.requested for blocks in self.segments() for b in blocks if b.state == LIVE])

    def idle_bytes(self) -> int:
        """Return how many of its pinned bytes lie in an allocator's free blocks."""
        return 0

    @abstractmethod
    def collect(self) -> None:
        """Process the releases that finalizers have queued.

        It waits for the device only if memory must be freed and the backend has no fences.
        """

    @abstractmethod
    def reclaim(self) -> None:
        """Wait for fences and give back all that is idle."""

    def settle(self, hooks: AcceleratorHooks) -> None:
        """Like `collect`, but the user is synchronising `hooks`, so it may wait on any thread."""
        self.collect()


@dataclass(eq=False, slots=True)
class Charge:
    """Bytes charged to a holder. The total is set, not added to, so a change is safe to repeat."""

    holder: Holder
    nbytes: int = 0
    tentative: bool = False
    """Whether the driver may still refuse these bytes. If so, the peak leaves them out."""


class Budget:
    """Tracks how much memory each holder has pinned, and enforces the limit on the total."""

    def __init__(self) -> None:
        # Re-entrant, since a `__del__` or a signal handler may call us from under it.
        self._lock = threading.RLock()
        self._holders: dict[Holder, None] = {}
        self._tentative: dict[Charge, None] = {}
        self._total = Account(
            "pinlane's limit", None, "raise it with set_memory_limit() or PINLANE_MEMORY_LIMIT"
        )
        self.collect_hooks: list[Callable[[bool], None]] = []
        """Callbacks of code that keeps arrays alive during copies. Each drops those of finished
        copies, after waiting for the rest if its argument is true."""
        self._limit_known = False

    @property
    def limit(self) -> int | None:
        if not self._limit_known:  # read late, so that a bad variable cannot break the import
            self.set_limit(None)
        return self._total.limit

    def set_limit(self, limit: int | str | None) -> None:
        if limit is not None:
            self._total.limit = parse_limit(limit, "The limit of set_memory_limit()")
        elif text := os.environ.get("PINLANE_MEMORY_LIMIT", "").strip():
            self._total.limit = parse_limit(text, "PINLANE_MEMORY_LIMIT")
        else:
            self._total.limit = _default_limit()
        self._limit_known = True
        if not self._total.has_room(0):
            self.reclaim()

    def holders(self, account: Account | None = None) -> list[Holder]:
        """Return all holders, or only those that are charged to `account`."""
        with self._lock:
            return [h for h in list(self._holders) if account in (None, self._total, h.account)]

    def last_try(self, holder: Holder, nbytes: int, attempt: Callable[[], T]) -> T:
        """Empty caches after a refused allocation, and call `attempt` again.

        If only a pool's own limit is in the way, only that pool's cache is emptied.
        """
        account = holder.account
        if not account.has_room(nbytes):
            self.reclaim(account)
            with contextlib.suppress(OutOfPinnedMemoryError):
                return attempt()
        if account.has_room(nbytes):
            self.reclaim()
        try:
            return attempt()
        except OutOfPinnedMemoryError:
            if history.on:
                rooms = [a.limit - a.reserved for a in (account, self._total) if a.limit]
                limit = None if account.has_room(nbytes) else account.limit
                history.note("oom", holder, 0, nbytes, max(min(rooms, default=0), 0), limit)
            raise

    def explain(self, error: BaseException, nbytes: int) -> None:
        """Raise our own error in place of a driver's bare MemoryError."""
        if isinstance(error, MemoryError) and not isinstance(error, OutOfPinnedMemoryError):
            raise OutOfPinnedMemoryError(
                f"The driver refused to pin {format_size(nbytes)} ({error}). "
                f"{self._describe(self._total)} Drop some pinned arrays."
            ) from error

    def count_allocation(self, charge: Charge) -> None:
        """Count an allocation and update the peaks, once the driver has pinned the bytes."""
        with self._lock:
            charge.tentative = False
            self._tentative.pop(charge, None)
            for account in self._accounts(charge.holder):
                certain = account.reserved
                for other in list(self._tentative):
                    certain -= other.nbytes if account in self._accounts(other.holder) else 0
                account.allocations += 1
                account.peak = max(account.peak, certain)

    def count_free(self, holder: Holder) -> None:
        """Count one call of the driver that freed or unregistered memory."""
        self._total.frees += 1
        holder.account.frees += 1

    def collect(self) -> None:
        """Have every holder process the releases that its finalizers have queued."""
        for drop_finished in self.collect_hooks:
            drop_finished(False)
        for holder in self.holders():
            holder.collect()

    def reclaim(self, account: Account | None = None) -> None:
        """Wait for fences and give back all that is idle: everything, or one pool's share."""
        for drop_finished in self.collect_hooks:
            drop_finished(True)
        self.collect()  # first, since one holder may keep another's memory alive
        for holder in self.holders(account):
            holder.reclaim()

    def stats(self, account: Account | None = None) -> MemoryStats:
        """Return the statistics of the whole process, or of one pool's account."""
        self.collect()
        books, limit = (account, account.limit) if account else (self._total, self.limit)
        requested = sum([holder.requested_bytes() for holder in self.holders(account)])
        with self._lock:
            counts = books.reserved, books.peak, books.allocations, books.frees
        return MemoryStats(requested, *counts, limit)

    def has_room(self, holder: Holder, nbytes: int) -> bool:
        """Whether the limits allow `holder` that many more bytes."""
        return holder.account.has_room(nbytes) and self._total.has_room(nbytes)

    def charge(self, charge: Charge, nbytes: int) -> None:
        """Add `nbytes` to a charge, or raise OutOfPinnedMemoryError if a limit forbids it."""
        _ = self.limit
        with self._lock:
            # First, so that a re-entrant call cannot take the same room.
            self.correct(charge, charge.nbytes + nbytes)
            for account in self._accounts(charge.holder):
                if not account.has_room(0):
                    break
            else:
                return
            self.correct(charge, charge.nbytes - nbytes)
        advice = f"{self._describe(account)} Drop some" if account.reserved else "Ask for less"
        raise OutOfPinnedMemoryError(
            f"Cannot pin {format_size(nbytes)} more: {account.name} is "
            f"{format_size(account.limit or 0)} and {format_size(account.reserved)} is pinned. "
            f"{advice}, or {account.remedy}."
        )

    def correct(self, charge: Charge, nbytes: int) -> None:
        """Set a charge, whatever the limit. No call is made, so Ctrl-C cannot split it."""
        holder = charge.holder
        with self._lock:
            change = nbytes - charge.nbytes
            charge.nbytes = nbytes
            self._total.reserved += change
            holder.reserved_bytes += change
            holder.account.reserved += change
            if holder.reserved_bytes:
                self._holders[holder] = None
            elif holder in self._holders:
                del self._holders[holder]
            if nbytes and charge.tentative:
                self._tentative[charge] = None
            elif charge in self._tentative:
                del self._tentative[charge]

    def _accounts(self, holder: Holder) -> tuple[Account, Account]:
        return holder.account, self._total

    def _describe(self, account: Account) -> str:
        """Describe the largest holders and the idle memory, for an out-of-memory error."""
        holders = sorted(self.holders(account), key=lambda holder: -holder.reserved_bytes)
        largest = ", ".join(f"{h.label} {format_size(h.reserved_bytes)}" for h in holders[:3])
        text = f"Largest holders: {largest or 'none'}."
        if idle := sum([holder.idle_bytes() for holder in holders]):
            text += (
                f" {format_size(idle)} is idle fragments, which stay pinned beside live blocks or "
                "in a pool's reserve."
            )
        return text

    def _abandon(self) -> None:
        """Forget all charges in a forked child, which inherits no pins and must call no driver."""
        self._lock = threading.RLock()
        forks.kept_alive.extend(self._holders)
        for account in (self._total, *(holder.account for holder in self._holders)):
            account.reset()
        self._holders = {}
        self._tentative = {}


@cache
def _default_limit() -> int:
    """Return a limit that leaves the larger of a quarter and 2 GiB free, but never over half."""
    _, total = limits.host_memory()
    return max(total - max(total // 4, 2 * GIB), total // 2)


budget = Budget()
forks.in_child(budget._abandon)


def memory_stats() -> MemoryStats:
    """Return how much memory is pinned in this process, and how much of it is in use.

    Example:
        >>> pinlane.memory_stats().reserved_bytes
        0
    """
    return budget.stats()


def empty_cache() -> None:
    """Give idle pinned memory back to the system, after waiting for copies that still use it.

    That includes the idle slots of loaders, but not what `MemPool.reserve` has set aside.

    Example:
        >>> del batch
        >>> pinlane.empty_cache()
    """
    budget.reclaim()


def set_memory_limit(limit: int | str | None) -> None:
    """Cap all the memory that pinlane pins in this process.

    Arrays that are alive stay valid when the limit drops below them.

    Args:
        limit: Bytes, a text such as "4GiB" or "unlimited", or None for the default.

    Raises:
        TypeError: `limit` is neither an integer nor a string.
        ValueError: `limit` is negative, or a text that is not a size.

    Example:
        >>> pinlane.set_memory_limit("4GiB")
    """
    budget.set_limit(limit)
