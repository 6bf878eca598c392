"""Pinned memory that torch's pool owns, counted against the limit while it is alive."""

import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from pinlane.memory import pools
from pinlane.memory.allocations import Allocation, AllocationHolder
from pinlane.memory.budget import Account
from pinlane.memory.snapshots import history
from pinlane.memory.snapshots.block_info import BlockInfo, one_block


class _Storage(Protocol):
    """The part of a torch storage that is needed here. This layer must not import torch."""

    def data_ptr(self) -> int: ...


T = TypeVar("T", bound=_Storage)


class TorchBlocks(AllocationHolder):
    """The live blocks from torch's own pinned allocator that are charged to one MemPool."""

    kind = "torch"

    def __init__(self, account: Account) -> None:
        super().__init__("blocks from torch's pool", account, None)
        self._until_death: dict[weakref.ref[_Storage], object] = {}

    def adopt(self, nbytes: int, allocate: Callable[[], T]) -> T:
        """Call `allocate`, and charge `nbytes` to this pool until the returned storage dies."""
        self.collect()
        made: list[T] = []

        def pin() -> int:
            made.append(allocate())
            return made[0].data_ptr()

        handle = self.pin(nbytes, pin)
        watch = history.lend(self, handle.allocation.address, nbytes) if history.on else None
        self._until_death[weakref.ref(made[0], self._until_death.pop)] = handle, watch
        return made[0]

    def segments(self) -> list[list[BlockInfo]]:
        return [one_block(a.address, a.nbytes, a.nbytes) for a in self.pinned_allocations()]

    def collect(self) -> None:
        if self.unused:
            self.release_unused()

    def reclaim(self) -> None:
        self.release_unused(wait=True)

    def _unpin(self, allocation: Allocation) -> None:
        if history.on:  # torch has taken the block back already
            history.note("free_completed", self, allocation.address, allocation.nbytes)


def adopt(nbytes: int, allocate: Callable[[], T]) -> T:
    """Count `nbytes` until the storage that `allocate` returns has died."""
    account = pools.account()
    return account.holder(TorchBlocks, lambda: TorchBlocks(account)).adopt(nbytes, allocate)
