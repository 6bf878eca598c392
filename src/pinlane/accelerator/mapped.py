"""A base for the accelerators that have no allocator of their own."""

from abc import abstractmethod

from pinlane.accelerator.hooks import AcceleratorHooks, RawAllocator
from pinlane.system import mappings
from pinlane.system.ranges import Ranges


class MappedMemory(AcceleratorHooks):
    """A backend that allocates by mapping ordinary memory and registering it."""

    def __init__(self) -> None:
        super().__init__()
        self._pinned = Ranges()
        self._mappings: dict[int, mappings.Mapping] = {}

    def is_pinned_ptr(self, ptr: int) -> bool:
        return self._pinned.find(ptr) is not None

    def pinned_allocator(self) -> RawAllocator:
        return self

    def allocate(self, nbytes: int) -> int:
        mapping = mappings.Mapping(nbytes)
        try:
            self.register(mapping.address, nbytes)
        except BaseException:
            if self.is_pinned_ptr(mapping.address):  # Ctrl-C came after the driver's call
                self.unregister(mapping.address, nbytes)
            raise
        self._mappings[mapping.address] = mapping
        return mapping.address

    def free(self, ptr: int, nbytes: int) -> None:
        try:
            self.unregister(ptr, nbytes)
        except BaseException:
            if not self.is_pinned_ptr(ptr):
                del self._mappings[ptr]
            raise
        del self._mappings[ptr]

    @abstractmethod
    def register(self, ptr: int, nbytes: int) -> None: ...

    @abstractmethod
    def unregister(self, ptr: int, nbytes: int) -> None: ...
