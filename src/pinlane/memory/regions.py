"""Pinning and unpinning with the books kept true, for the allocator, slots and torch's blocks."""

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
class Region:
    """One allocation or registration with a driver."""

    charge: Charge
    address: int
    nbytes: int
    mapping: object
    """Kept until the region has been unpinned, so that it is never unmapped before."""
    pinned: bool = False


class Handle(Finalizer):
    """Keeps a region in use. When it dies, also by an exception, the region is due for release."""

    __slots__ = ("region",)
    region: Region


class RegionHolder(Holder):
    """A holder whose memory is a set of regions, each owned by a `Handle`."""

    def __init__(self, label: str, account: Account, hooks: AcceleratorHooks | None) -> None:
        self.label, self.account, self.hooks = label, account, hooks
        self.regions: dict[Region, None] = {}
        self.unused: list[Region] = []
        """Those whose handles have died."""
        self._releasing = Guard()

    @abstractmethod
    def _unpin(self, region: Region) -> None:
        """The driver's call that undoes a pin."""

    def try_pin(
        self, nbytes: int, pin: Callable[[], int], address: int = 0, mapping: object = None
    ) -> Handle:
        """Charge `nbytes` and call `pin`, which returns their address. Gives no cache back."""
        region = Region(Charge(self, tentative=True), address, nbytes, mapping)
        handle = Handle(self.unused.append, region)
        handle.region = region
        self.regions[region] = None
        try:
            budget.charge(region.charge, nbytes)
            if nbytes > sys.maxsize:  # which ctypes would cut down to a size that fits
                raise MemoryError("more than an address space")
            region.address = pin()
            region.pinned = True
            if self.hooks is not None:
                bounds(self.hooks).add(region.address, nbytes)
            if history.on:
                history.note("segment_alloc", self, region.address, nbytes)
            budget.count_allocation(region.charge)
        except BaseException as error:
            if address and not isinstance(error, MemoryError):
                region.pinned = self._is_pinned(region)  # Ctrl-C may have come after the driver
            if not region.pinned:
                self._forget(region)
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
        """Unpin unused regions. If another thread is doing so, leave it to that, or `wait`."""

        def release() -> None:
            for _ in range(min(most, len(self.unused))):
                self._release(self.unused[0])
                del self.unused[0]

        self._releasing.run_if_free(release, _OTHER_THREAD_SECONDS if wait else 0)

    def _release(self, region: Region) -> None:
        """Can be repeated after an interrupt at any point."""
        if region.pinned:
            if self.hooks is not None:
                bounds(self.hooks).discard(region.address, region.nbytes)
            try:
                self._unpin(region)
                region.pinned = False
            except BaseException as error:
                region.pinned = self._is_pinned(region)
                if region.pinned and isinstance(error, Exception):
                    del self.unused[0]  # the driver refuses: it stays mapped, and on the books
                raise
            budget.count_free(self)
            if history.on:
                history.note("segment_free", self, region.address, region.nbytes)
        self._forget(region)

    def _forget(self, region: Region) -> None:
        budget.correct(region.charge, 0)
        self.regions.pop(region, None)
        region.mapping = None

    def _is_pinned(self, region: Region) -> bool:
        return self.hooks is not None and self.hooks.is_pinned_ptr(region.address)
