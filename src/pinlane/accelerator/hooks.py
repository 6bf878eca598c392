"""The contract with a vendor: two required hooks, and capabilities that are found by their methods."""

from abc import ABC, abstractmethod
from typing import Any, Protocol, runtime_checkable


class RawAllocator(Protocol):
    """The driver's own pinned allocation. pinlane does the caching."""

    def allocate(self, nbytes: int) -> int:
        """The address of new pinned bytes, aligned to 64. Raises MemoryError when there are none."""

    def free(self, ptr: int, nbytes: int) -> None:
        """Free an allocation. Without fences or `synchronize`, wait for pending copies first."""


class Fence(Protocol):
    """A point in a device's work."""

    def done(self) -> bool:
        """Whether all work before the point has finished. Never blocks."""

    def wait(self) -> None:
        """Block until it has."""


class AcceleratorHooks(ABC):
    """Base class of a back end. Override the two methods; all else is optional."""

    name: str = ""
    """The name that it was registered under."""

    torch_device_type: str | None = None
    """The torch device type that this is, where torch drives it and has a pinned pool for it."""

    fork_safe: bool = False
    """Whether a forked child may make and use a new instance. Real drivers forbid it."""

    only_by_name: bool = False
    """Whether detection passes it over, as it does a SYCL runtime that has only the CPU."""

    reads_pageable_late: bool = False
    """Whether a copy from memory that is not pinned may also outlast the call that started it."""

    @property
    def runtime(self) -> Any:
        """The vendor's raw handle, or None."""
        return None

    @abstractmethod
    def is_pinned_ptr(self, ptr: int) -> bool:
        """Whether the byte at `ptr` is pinned for this accelerator. Never initialises a driver."""

    @abstractmethod
    def pinned_allocator(self) -> RawAllocator:
        """The source of pinned memory."""

    def __repr__(self) -> str:
        return f"<accelerator {self.name or type(self).__name__}>"


@runtime_checkable
class SupportsRegister(Protocol):
    """Pins memory that exists already. With fences, the loader lends its slots without a copy."""

    def register(self, ptr: int, nbytes: int) -> None:
        """Pin whole pages that overlap no other registration. MemoryError means "too much"."""

    def unregister(self, ptr: int, nbytes: int) -> None:
        """Undo one `register`, given the same arguments. Pending copies have finished."""


@runtime_checkable
class SupportsFences(Protocol):
    """Marks all work so far, on every stream of every device in use, without blocking."""

    def record_fence(self) -> Fence: ...


@runtime_checkable
class SupportsStreamFences(Protocol):
    """Marks the work so far on the calling thread's current stream, without blocking."""

    def record_stream_fence(self) -> Fence: ...


@runtime_checkable
class SupportsSynchronize(Protocol):
    """Blocks until a device is idle."""

    def synchronize(self, index: int | None = None) -> None:
        """Wait for one device, or with None for every device that this process has used."""


@runtime_checkable
class SupportsGraphCapture(Protocol):
    """Has graph captures, which any device-wide fence or wait would break."""

    def is_capturing(self) -> bool:
        """Whether the calling thread's current stream is capturing."""
