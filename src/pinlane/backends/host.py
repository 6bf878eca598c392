"""The machine itself: pinned means locked in RAM, and no device ever reads it late."""

from pinlane.accelerator.fences import PASSED
from pinlane.accelerator.hooks import AcceleratorHooks, Fence, RawAllocator
from pinlane.backends.host_facts import HostFacts
from pinlane.system import mappings
from pinlane.system.ranges import Ranges


class LockedMemory(AcceleratorHooks):
    """Pinning by `mlock`, for accelerators that read ordinary host memory."""

    def __init__(self) -> None:
        self._locked = Ranges()
        self._mappings: dict[int, mappings.Mapping] = {}

    def is_pinned_ptr(self, ptr: int) -> bool:
        return self._locked.find(ptr) is not None

    def pinned_allocator(self) -> RawAllocator:
        return self

    def allocate(self, nbytes: int) -> int:
        mapping = mappings.Mapping(nbytes)
        self.register(mapping.address, nbytes)
        self._mappings[mapping.address] = mapping
        return mapping.address

    def free(self, ptr: int, nbytes: int) -> None:
        self.unregister(ptr, nbytes)
        del self._mappings[ptr]

    def register(self, ptr: int, nbytes: int) -> None:
        mappings.lock(ptr, nbytes)
        self._locked.add(ptr, nbytes)

    def unregister(self, ptr: int, nbytes: int) -> None:
        self._locked.remove(ptr, nbytes)
        mappings.unlock(ptr, nbytes)


class Host(LockedMemory, HostFacts):
    fork_safe = True

    def record_fence(self) -> Fence:
        return PASSED
