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
from pinlane.memory import history
from pinlane.memory.block_info import BlockInfo
from pinlane.system import forks, limits
from pinlane.system.sizes import GIB, format_size, parse_limit

T = TypeVar("T")


@dataclass(frozen=True)
class MemoryStats:
    """Pinned memory in this process, over all accelerators, pools and loaders."""

    requested_bytes: int
    """Bytes that live arrays and batches asked for."""
    reserved_bytes: int
    """Bytes pinned, caches included. The limit applies to this."""
    peak_reserved_bytes: int
    driver_allocations: int
    """Calls so far that allocated or registered memory."""
    driver_frees: int
    limit_bytes: int | None


@dataclass(eq=False)
class Account:
    """A limit, and the bytes charged against it."""

    name: str
    limit: int | None
    remedy: str
    pool_id: int = 0
    pool_name: str = ""
    reserved: int = 0
    closed: bool = False
    """Set when its pool has died: from then on nothing is cached for it."""
    holders: dict[Hashable, Any] = field(default_factory=dict)

    def holder(self, key: Hashable, make: Callable[[], T]) -> T:
        """The one holder of this account for `key`, made on first use."""
        found: T = self.holders.get(key) or self.holders.setdefault(key, make())
        return found

    def has_room(self, nbytes: int) -> bool:
        return self.limit is None or self.reserved + nbytes <= self.limit


class Holder(ABC):
    """Something that keeps memory pinned. The budget keeps it alive for as long as it does."""

    label: str
    kind: str
    account: Account | None = None
    """A second, narrower limit."""
    reserved_bytes = 0

    @property
    def pool_id(self) -> int:
        return 0 if self.account is None else self.account.pool_id

    @abstractmethod
    def segments(self) -> list[list[BlockInfo]]:
        """What it reserves, for a snapshot."""

    @abstractmethod
    def requested_bytes(self) -> int:
        """How much of what it reserves is in use."""

    @abstractmethod
    def collect(self) -> None:
        """Do what finalizers could not. Blocks only to give memory back where no fence can tell."""

    @abstractmethod
    def reclaim(self) -> None:
        """Wait for fences and give back all that is idle."""

    def settle(self, hooks: AcceleratorHooks) -> None:
        """The user waits for this accelerator, so waiting for its fences is safe on any thread."""
        self.collect()


@dataclass(eq=False, slots=True)
class Charge:
    """An entry in the books. It is set, not added to, so that a change can safely be repeated."""

    holder: Holder
    nbytes: int = 0
    tentative: bool = False
    """Whether the driver may still refuse these bytes, so that they are no peak."""


class Budget:
    """The books of all holders, and the limit on their sum."""

    def __init__(self) -> None:
        # Re-entrant, since a `__del__` or a signal handler may call us from under it.
        self._lock = threading.RLock()
        self._holders: dict[Holder, None] = {}
        self._tentative: dict[Charge, None] = {}
        self._total = Account(
            "pinlane's limit", None, "raise it with set_memory_limit() or PINLANE_MEMORY_LIMIT"
        )
        self.collect_hooks: list[Callable[[bool], None]] = []
        """Whatever keeps arrays alive for pending copies. Each is told to drop those of finished
        copies, after waiting for the rest if its argument is true."""
        self._limit_known = False
        self._peak = self._allocations = self._frees = 0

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

    def holders(self) -> list[Holder]:
        with self._lock:
            return list(self._holders)

    def last_try(self, holder: Holder, nbytes: int, attempt: Callable[[], T]) -> T:
        """After a refusal: make room, at a pool's own cost if only its limit is in the way."""
        account = holder.account
        if account is not None and not account.has_room(nbytes):
            self.reclaim(account)
            with contextlib.suppress(OutOfPinnedMemoryError):
                return attempt()
        if account is None or account.has_room(nbytes):
            self.reclaim()
        try:
            return attempt()
        except OutOfPinnedMemoryError:
            if history.on:
                rooms = [a.limit - a.reserved for a in (account, self._total) if a and a.limit]
                limit = account.limit if account and not account.has_room(nbytes) else None
                history.note("oom", holder, 0, nbytes, max(min(rooms, default=0), 0), limit)
            raise

    def explain(self, error: BaseException, nbytes: int) -> None:
        """Raise our own error in place of a driver's bare MemoryError."""
        if isinstance(error, MemoryError) and not isinstance(error, OutOfPinnedMemoryError):
            raise OutOfPinnedMemoryError(
                f"The driver refused to pin {format_size(nbytes)} ({error}). "
                f"Largest holders: {self._largest(self._total)}. Drop some pinned arrays."
            ) from error

    def count_allocation(self, charge: Charge) -> None:
        """Call once the driver has pinned bytes that were charged."""
        with self._lock:
            self._allocations += 1
            charge.tentative = False
            self._tentative.pop(charge, None)
            unconfirmed = sum([other.nbytes for other in list(self._tentative)])
            self._peak = max(self._peak, self._total.reserved - unconfirmed)

    def count_free(self) -> None:
        """Call once the driver has let go of some bytes."""
        self._frees += 1

    def collect(self) -> None:
        """Let every holder do what its finalizers could not."""
        for drop_finished in self.collect_hooks:
            drop_finished(False)
        for holder in self.holders():
            holder.collect()

    def reclaim(self, account: Account | None = None) -> None:
        """Wait for fences and give back all that is idle: everything, or one pool's share."""
        for drop_finished in self.collect_hooks:
            drop_finished(True)
        self.collect()  # first, since one holder may keep another's memory alive
        for holder in self.holders():
            if account is None or holder.account is account:
                holder.reclaim()

    def stats(self) -> MemoryStats:
        self.collect()
        requested, limit = sum([h.requested_bytes() for h in self.holders()]), self.limit
        with self._lock:
            counts = (self._total.reserved, self._peak, self._allocations, self._frees)
        return MemoryStats(requested, *counts, limit)

    def has_room(self, holder: Holder, nbytes: int) -> bool:
        """Whether the limits allow `holder` that many more bytes."""
        return all([a.has_room(nbytes) for a in (holder.account, self._total) if a])  # noqa: C419

    def charge(self, charge: Charge, nbytes: int) -> None:
        """Raise a charge by `nbytes`, or raise an error if a limit forbids it."""
        _ = self.limit
        with self._lock:
            # First, so that a re-entrant call cannot take the same room.
            self.correct(charge, charge.nbytes + nbytes)
            full = [a for a in (charge.holder.account, self._total) if a and not a.has_room(0)]
            if not full:
                return
            self.correct(charge, charge.nbytes - nbytes)
        account = full[0]
        raise OutOfPinnedMemoryError(
            f"Cannot pin {format_size(nbytes)} more: {account.name} is "
            f"{format_size(account.limit or 0)} and {format_size(account.reserved)} is pinned. "
            f"Largest holders: {self._largest(account)}. Drop some, or {account.remedy}."
        )

    def correct(self, charge: Charge, nbytes: int) -> None:
        """Set a charge, whatever the limit. No call is made, so Ctrl-C cannot split it."""
        holder = charge.holder
        with self._lock:
            change, charge.nbytes = nbytes - charge.nbytes, nbytes
            self._total.reserved += change
            holder.reserved_bytes += change
            if holder.account is not None:
                holder.account.reserved += change
            if holder.reserved_bytes:
                self._holders[holder] = None
            elif holder in self._holders:
                del self._holders[holder]
            if nbytes and charge.tentative:
                self._tentative[charge] = None
            elif charge in self._tentative:
                del self._tentative[charge]

    def _largest(self, account: Account) -> str:
        holders = [h for h in self.holders() if account in (self._total, h.account)]
        holders.sort(key=lambda holder: -holder.reserved_bytes)
        return (
            ", ".join(f"{h.label} {format_size(h.reserved_bytes)}" for h in holders[:3]) or "none"
        )

    def _abandon(self) -> None:
        """A forked child inherits no locks on pages, and must not call its parent's driver."""
        self._lock = threading.RLock()
        _inherited.extend(self._holders)
        for holder in self._holders:
            if holder.account is not None:
                holder.account.reserved = 0
                holder.account.holders.clear()
        self._holders, self._tentative = {}, {}
        self._total.reserved = self._peak = self._allocations = self._frees = 0


@cache
def _default_limit() -> int:
    """All but a quarter of the machine or container, or all but 2 GiB, and at least half."""
    _, total = limits.host_memory()
    return max(total - max(total // 4, 2 * GIB), total // 2)


_inherited: list[Holder] = []  # kept alive: a fence's destructor would call the driver
budget = Budget()
forks.in_child(budget._abandon)


def memory_stats() -> MemoryStats:
    """How much memory is pinned, and how much of it is in use."""
    return budget.stats()


def empty_cache() -> None:
    """Give idle pinned memory back to the system, after waiting for copies that still use it."""
    budget.reclaim()


def set_memory_limit(limit: int | str | None) -> None:
    """Cap all pinned memory: bytes, a text such as "4GiB" or "unlimited", or None for the default.

    Arrays that are alive stay valid when the limit drops below them.
    """
    budget.set_limit(limit)
