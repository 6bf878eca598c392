"""The contract with a vendor: two required hooks, and capabilities found by their methods."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np


class RawAllocator(Protocol):
    """The driver's own pinned allocation. pinlane does the caching."""

    def allocate(self, nbytes: int) -> int:
        """The address of new pinned bytes, aligned to 64. Raises MemoryError if there are none."""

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

    def around_torch_pool(self) -> AbstractContextManager[None]:
        """Entered for each allocation from torch's pool, whose driver calls we cannot see."""
        return nullcontext()

    def __repr__(self) -> str:
        return f"<accelerator {self.name or type(self).__name__}>"


@runtime_checkable
class SupportsRegister(Protocol):
    """Pins memory that exists already. With fences, the loader lends its slots without a copy."""

    def register(self, ptr: int, nbytes: int) -> None:
        """Pin bytes that share no page with another registration, and may begin or end inside one.

        MemoryError means "too much".
        """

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


class Stream(Protocol):
    """Work that a device does in order. Nothing here blocks.

    pinlane keeps the memory on both sides of a copy alive until a fence behind it has completed.
    The host side lies within one allocation or registration, or is not pinned at all.
    """

    @property
    def device(self) -> Any:
        """The index of its device."""

    def upload(self, ptr: int, nbytes: int) -> Any:
        """Begin to copy host bytes into new device memory, and return that memory."""

    def download(self, memory: Any, offset: int, ptr: int, nbytes: int) -> None:
        """Begin to copy device memory, from `offset` on, to the host."""

    def record(self) -> Fence:
        """Mark the work so far."""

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
    """Has device arrays of its own. Needed only where torch does not drive the device."""

    def current_stream(self, index: int | None = None) -> Stream:
        """The stream that the calling thread's work on a device goes to."""

    def new_stream(self, index: int | None = None) -> Stream: ...

    def array_of(self, view: DeviceView, stream: Any) -> Any:
        """The vendor's array over `view`, for use on `stream`. It must allow weak references."""

    def view_of(self, obj: Any) -> tuple[DeviceView, Stream] | None:
        """Where a vendor's array lies, and the stream to read it on. None for any other object."""
