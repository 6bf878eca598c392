"""The contract with a vendor: two required hooks, and capabilities found by their methods."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np


class RawAllocator(Protocol):
    """The driver's own allocator of pinned memory. pinlane caches on top of it."""

    def allocate(self, nbytes: int) -> int:
        """Return the address of new pinned bytes, aligned to 64, or raise MemoryError."""

    def free(self, ptr: int, nbytes: int) -> None:
        """Free an allocation. Without fences or `synchronize`, wait for pending copies first."""


class Fence(Protocol):
    """A marker in a device's work, such as an event. It completes once all earlier work has."""

    def done(self) -> bool:
        """Whether all work before the marker has finished. Never blocks."""

    def wait(self) -> None:
        """Block until that work has finished."""


class AcceleratorHooks(ABC):
    """The base class of a backend.

    Override `is_pinned_ptr` and `pinned_allocator`. Everything else is optional: a backend gains
    a capability, such as `SupportsFences`, by having its methods.

    Example:
        >>> class MyDevice(pinlane.AcceleratorHooks):
        ...     def is_pinned_ptr(self, ptr):
        ...         return my_driver.is_pinned(ptr)
        ...
        ...     def pinned_allocator(self):
        ...         return my_driver.allocator
        >>> pinlane.register_accelerator("mydevice", MyDevice)
    """

    name: str = ""
    """The name that it was registered under."""

    torch_device_type: str | None = None
    """The torch device type that this is, where torch drives it and has a pinned pool for it."""

    fork_safe: bool = False
    """Whether a forked child may make and use a new instance. Real drivers forbid it."""

    only_by_name: bool = False
    """Whether detection skips it, as it skips a SYCL runtime that has only the CPU."""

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
        """Return the allocator that pinned memory comes from."""

    def around_torch_pool(self) -> AbstractContextManager[None]:
        """A context entered around each allocation from torch's pool, which calls the driver."""
        return nullcontext()

    def __repr__(self) -> str:
        return f"<accelerator {self.name or type(self).__name__}>"


@runtime_checkable
class SupportsRegister(Protocol):
    """The capability to pin existing memory. With fences, it lets the loader lend its slots."""

    def register(self, ptr: int, nbytes: int) -> None:
        """Pin a range that shares no page with another registration. It need not be aligned.

        Raises:
            MemoryError: The driver cannot pin that much.
        """

    def unregister(self, ptr: int, nbytes: int) -> None:
        """Undo one `register`, given the same arguments. Pending copies have finished."""


@runtime_checkable
class SupportsFences(Protocol):
    """The capability to fence all work so far, on every stream of every device in use."""

    def record_fence(self) -> Fence:
        """Record such a fence, without blocking."""


@runtime_checkable
class SupportsStreamFences(Protocol):
    """The capability to fence the work so far on the calling thread's current stream."""

    def record_stream_fence(self) -> Fence:
        """Record such a fence, without blocking."""


@runtime_checkable
class SupportsSynchronize(Protocol):
    """The capability to block until a device is idle."""

    def synchronize(self, index: int | None = None) -> None:
        """Wait for one device, or with None for every device that this process has used."""


@runtime_checkable
class SupportsGraphCapture(Protocol):
    """A backend whose device captures graphs, which a device-wide fence or wait would break."""

    def is_capturing(self) -> bool:
        """Whether the calling thread's current stream is capturing."""


class Stream(Protocol):
    """A queue of work that a device runs in order. None of its methods blocks.

    pinlane keeps the memory on both sides of a copy alive until a fence behind it has completed.
    The host side lies within one allocation or registration, or is not pinned at all.

    Two more methods are optional, and come together. `allocate(nbytes)` returns new device memory,
    and `upload_into(memory, offset, ptr, nbytes)` begins to copy host bytes into it. They allow
    `to_device(out=)`, and uploads of arrays that are larger than the limit on pinned memory.
    """

    @property
    def device(self) -> Any:
        """The index of its device."""

    def upload(self, ptr: int, nbytes: int) -> Any:
        """Begin to copy host bytes into new device memory, and return that memory."""

    def download(self, memory: Any, offset: int, ptr: int, nbytes: int) -> None:
        """Begin to copy device memory, from `offset` on, to the host."""

    def record(self) -> Fence:
        """Record a fence behind the work so far."""

    def wait_for(self, fence: Any) -> None:
        """Hold later work back until a fence from the `record` of any stream has completed."""


@dataclass(frozen=True)
class DeviceView:
    """Where an array lies in device memory. The offset of its first item and strides are bytes."""

    memory: Any
    """What `Stream.upload` returns. Two views of the same memory must give the same object."""
    offset: int
    dtype: np.dtype[Any]
    """Opaque items of the right width for what NumPy lacks, such as bfloat16."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@runtime_checkable
class SupportsCopies(Protocol):
    """The capability to copy to and from the vendor's own arrays, where torch cannot."""

    def current_stream(self, index: int | None = None) -> Stream:
        """Return the stream that the calling thread's work on a device goes to."""

    def new_stream(self, index: int | None = None) -> Stream:
        """Return a stream other than the default one, for copies that overlap compute."""

    def array_of(self, view: DeviceView, stream: Any) -> Any:
        """Return the vendor's array over `view`, for `stream`. It must allow weak references."""

    def view_of(self, obj: Any) -> tuple[DeviceView, Stream] | None:
        """Return where a vendor's array lies and the stream to read it on, or else None."""
