"""Pin and unpin memory while keeping the budget right, for the allocator, slots and torch."""

import sys
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.memory.bounds import bounds
from pinlane.memory.budget import Account, Charge, Holder, budget
from pinlane.memory.snapshots import history
from pinlane.system.finalizers import Finalizer
from pinlane.system.locks import Guard

_OTHER_THREAD_SECONDS = 10.0  # how long to wait for a thread that is giving memory back


@dataclass(eq=False, slots=True)
class Allocation:
    """One allocation or registration with a driver."""

    charge: Charge
    address: int
    nbytes: int
    mapping: object
    """Kept until the allocation has been unpinned, so that it is never unmapped before."""
    pinned: bool = False


class Handle(Finalizer):
    """Keeps an allocation in use. When the handle dies, the allocation is queued for release."""

    __slots__ = ("allocation",)
    allocation: Allocation


class AllocationHolder(Holder):
    """A holder whose memory is a set of allocations, each owned by a `Handle`."""

    def __init__(self, label: str, account: Account, hooks: AcceleratorHooks | None) -> None:
        self.label = label
        self.account = account
        self.hooks = hooks
        self.allocations: dict[Allocation, None] = {}
        self.unused: list[Allocation] = []
        """Allocations whose handles have died, and which are waiting to be unpinned."""
        self._releasing = Guard()

    @abstractmethod
    def _unpin(self, allocation: Allocation) -> None:
        """Ask the driver to free or unregister the allocation."""

    def pinned_allocations(self) -> list[Allocation]:
        """Return the allocations that are pinned at this moment."""
        return [allocation for allocation in list(self.allocations) if allocation.pinned]

    def try_pin(
        self, nbytes: int, pin: Callable[[], int], address: int = 0, mapping: object = None
    ) -> Handle:
        """Charge `nbytes` to the budget and call `pin`, which returns their address.

        A refusal raises OutOfPinnedMemoryError at once, without emptying any cache.
        """
        allocation = Allocation(Charge(self, tentative=True), address, nbytes, mapping)
        handle = Handle(self.unused.append, allocation)
        handle.allocation = allocation
        self.allocations[allocation] = None
        try:
            budget.charge(allocation.charge, nbytes)
            if nbytes > sys.maxsize:  # which ctypes would cut down to a size that fits
                raise MemoryError("more than an address space")
            allocation.address = pin()
            allocation.pinned = True
            if self.hooks is not None:
                bounds(self.hooks).add(allocation.address, nbytes)
            if history.on:
                history.note("segment_alloc", self, allocation.address, nbytes)
            budget.count_allocation(allocation.charge)
        except BaseException as error:
            if address and not isinstance(error, MemoryError):
                # Ctrl-C may have come after the driver's call.
                allocation.pinned = self._is_pinned(allocation)
            if not allocation.pinned:
                self._forget(allocation)
                del handle.__del__
            del handle
            budget.explain(error, nbytes)
            raise
        return handle

    def pin(
        self, nbytes: int, pin: Callable[[], int], address: int = 0, mapping: object = None
    ) -> Handle:
        """As `try_pin`, but after a refusal it gives caches back and tries again."""
        try:
            return self.try_pin(nbytes, pin, address, mapping)
        except OutOfPinnedMemoryError:
            pass
        return budget.last_try(self, nbytes, lambda: self.try_pin(nbytes, pin, address, mapping))

    def release_unused(self, most: int = sys.maxsize, *, wait: bool = False) -> None:
        """Unpin up to `most` unused allocations.

        If another thread is doing so already, return at once, or with `wait`, wait for it first.
        """

        def release() -> None:
            for _ in range(min(most, len(self.unused))):
                self._release(self.unused[0])
                del self.unused[0]

        self._releasing.run_if_free(release, _OTHER_THREAD_SECONDS if wait else 0)

    def _release(self, allocation: Allocation) -> None:
        """Unpin an allocation and drop its charge. It is safe to call again after an interrupt."""
        if allocation.pinned:
            if self.hooks is not None:
                bounds(self.hooks).discard(allocation.address, allocation.nbytes)
            try:
                self._unpin(allocation)
                allocation.pinned = False
            except BaseException as error:
                allocation.pinned = self._is_pinned(allocation)
                if allocation.pinned and isinstance(error, Exception):
                    del self.unused[0]  # the driver refuses: it stays mapped, and on the books
                raise
            budget.count_free(self)
            if history.on:
                history.note("segment_free", self, allocation.address, allocation.nbytes)
        self._forget(allocation)

    def _forget(self, allocation: Allocation) -> None:
        budget.correct(allocation.charge, 0)
        self.allocations.pop(allocation, None)
        allocation.mapping = None

    def _is_pinned(self, allocation: Allocation) -> bool:
        return self.hooks is not None and self.hooks.is_pinned_ptr(allocation.address)
