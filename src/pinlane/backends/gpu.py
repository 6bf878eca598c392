"""What CUDA and ROCm share: choosing a device, keeping out of graph captures, and fences."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.accelerator.fences import EventFence, EventPool
from pinlane.accelerator.hooks import AcceleratorHooks, Fence, RawAllocator
from pinlane.accelerator.registry import forked_error
from pinlane.errors import OutOfPinnedMemoryError, PinlaneError
from pinlane.system import forks, limits
from pinlane.system.ranges import Ranges
from pinlane.system.sizes import format_size

# CUDA and HIP number these alike.
INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, NOT_READY, CAPTURE_IMPLICIT = 1, 2, 100, 600, 906
PORTABLE = 1  # pinned for every device, not only for the current one
EVENT_WITHOUT_TIMING = 2
RELAXED_CAPTURE = 2
DEFAULT_STREAM = 0

# A driver that cannot pin any more has many ways to say so: out of memory, invalid value,
# operating system error, unknown. So we list the errors that are known to mean something else.
_NOT_ABOUT_MEMORY = {
    *(3, 4, 201),  # the driver or the context is not running
    *(214, 220, 226),  # a hardware fault
    *range(700, 800),  # a fault in an earlier kernel, or memory that is registered already
    *range(801, 999),  # not supported on this system, or not allowed during a graph capture
}


class DriverError(PinlaneError):
    """A CUDA or HIP call failed. `code` is the driver's error number."""

    def __init__(self, function: str, code: int, name: str) -> None:
        super().__init__(function, code, name)
        self.code = code

    def __str__(self) -> str:
        return "{} failed with error {} ({})".format(*self.args)


class Driver(Protocol):
    """The calls that `Gpu` needs from a vendor's driver.

    Those from `allocate` onwards act on the current device, so they are made inside `on(device)`.
    """

    runtime: Any
    device_count: int

    def is_built_into(self, torch: Any) -> bool:
        """Whether this build of torch is for this vendor's GPUs."""

    def is_active(self, device: int) -> bool:
        """Whether this process has a context on the device."""

    def thread_device(self) -> int:
        """The calling thread's current device."""

    def exchange_capture_mode(self, mode: int) -> int:
        """Set the thread's graph capture mode, and return the previous one."""

    def is_host_memory(self, ptr: int) -> bool:
        """Whether the address is pinned host memory, whoever pinned it."""

    def device_info(self, device: int) -> DeviceInfo: ...
    def list_processes(self, device: int) -> ProcessList: ...
    def on(self, device: int) -> AbstractContextManager[None]:
        """Make the device current inside a `with` block."""

    def allocate(self, nbytes: int) -> int: ...
    def free(self, ptr: int) -> None: ...
    def register(self, ptr: int, nbytes: int) -> None: ...
    def unregister(self, ptr: int) -> None: ...
    def create_event(self) -> Any: ...
    def record_event(self, event: Any, stream: int) -> None: ...
    def is_event_done(self, event: Any) -> bool: ...
    def wait_event(self, event: Any) -> None: ...
    def synchronize(self) -> None: ...
    def blocks_default_stream(self) -> bool:
        """Whether a graph capture forbids using the default stream now."""

    def mem_get_info(self) -> tuple[int, int]: ...


class Gpu(AcceleratorHooks):
    """The backend for CUDA and ROCm, on top of a vendor's `Driver`.

    It has no `record_fence`, because only newer CUDA drivers can fence a whole device.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._generation = forks.generation
        self._pinned = Ranges()
        self._in_use: frozenset[int] = frozenset()
        self._events = EventPool()
        self._torch_drives: bool | None = None

    @property
    def runtime(self) -> Any:
        return self._driver.runtime

    @property
    def torch_device_type(self) -> str | None:  # type: ignore[override]
        return "cuda" if self._torch_cuda() else None

    def is_pinned_ptr(self, ptr: int) -> bool:
        if forks.generation != self._generation:
            return False
        return self._pinned.find(ptr) is not None or self._driver.is_host_memory(ptr)

    def pinned_allocator(self) -> RawAllocator:
        return self

    def around_torch_pool(self) -> AbstractContextManager[None]:
        return self._on(self.current_device())

    def allocate(self, nbytes: int) -> int:
        with self._pinning(nbytes):
            ptr = self._driver.allocate(nbytes)
        self._pinned.add(ptr, nbytes)
        return ptr

    def free(self, ptr: int, nbytes: int) -> None:
        with self._on(self.current_device()):
            self._pinned.remove(ptr, nbytes)
            self._driver.free(ptr)

    def register(self, ptr: int, nbytes: int) -> None:
        if self._pinned.find(ptr, nbytes):  # HIP would accept it
            raise PinlaneError(f"{format_size(nbytes)} at {ptr:#x} overlap pinned memory.")
        with self._pinning(nbytes, existing=True):
            self._driver.register(ptr, nbytes)
        self._pinned.add(ptr, nbytes)

    def unregister(self, ptr: int, nbytes: int) -> None:
        with self._on(self.current_device()):
            # After Ctrl-C in `register` or here, only the driver may know the range.
            if self._pinned.find(ptr) or not self._driver.is_host_memory(ptr):
                self._pinned.remove(ptr, nbytes)
            self._driver.unregister(ptr)

    def current_streams(self) -> "CurrentStreams":
        """Each device has a current stream of its own, and a copy runs on its target's."""
        cuda = self._torch_cuda()
        started = cuda and cuda.is_initialized()
        handles = {
            device: cuda.current_stream(device).cuda_stream if started else DEFAULT_STREAM
            for device in self._devices_in_use()
        }
        return CurrentStreams(self, handles)

    def record_stream_fence(self) -> Fence:
        return self.current_streams().record()

    def synchronize(self, index: int | None = None) -> None:
        for device in self._devices_in_use():
            if index in (None, device):
                with self._on(device):
                    self._driver.synchronize()

    def is_capturing(self) -> bool:
        self._refuse_fork()
        if (cuda := self._torch_cuda()) and cuda.is_initialized():
            return bool(cuda.is_current_stream_capturing())
        for device in self._devices_in_use():
            with self._driver.on(device):
                if self._driver.blocks_default_stream():
                    return True
        return False

    def device_count(self) -> int:
        return self._driver.device_count

    def device_info(self, index: int | None) -> DeviceInfo:
        return self._driver.device_info(self._chosen(index))

    def mem_get_info(self, index: int | None) -> tuple[int, int]:
        with self._on(self._chosen(index)):
            return self._driver.mem_get_info()

    def list_processes(self, index: int | None) -> ProcessList:
        return self._driver.list_processes(self._chosen(index))

    def current_device(self) -> int:
        """The device to make driver calls on: normally the thread's current one.

        Every new thread and every rank starts on device 0. If that device is not in use we avoid
        it, because touching it would create a context on another rank's GPU.
        """
        in_use, cuda = self._devices_in_use(), self._torch_cuda()
        started = cuda and cuda.is_initialized()
        device: int = cuda.current_device() if started else self._driver.thread_device()
        if device or device in in_use:
            return device
        if in_use:
            return min(in_use)
        rank = os.environ.get("LOCAL_RANK", "")
        return int(rank) % self._driver.device_count if rank.isdecimal() else 0

    def _chosen(self, index: int | None) -> int:
        self._refuse_fork()
        return self.current_device() if index is None else index

    def _devices_in_use(self) -> frozenset[int]:
        """The devices on which this process has a context."""
        self._refuse_fork()
        driver, known = self._driver, self._in_use
        found = [d for d in range(driver.device_count) if d not in known and driver.is_active(d)]
        self._in_use = known = known.union(found)
        return known

    @contextmanager
    def _on(self, device: int) -> Iterator[None]:
        """Make the device current, in the relaxed capture mode.

        In any other mode, even an allocation or a query invalidates a capture on another thread.
        """
        self._refuse_fork()
        mode = self._driver.exchange_capture_mode(RELAXED_CAPTURE)
        try:
            with self._driver.on(device):
                yield
        finally:
            self._driver.exchange_capture_mode(mode)

    @contextmanager
    def _pinning(self, nbytes: int, *, existing: bool = False) -> Iterator[None]:
        """Wrap a driver call that pins memory, and turn its refusal into OutOfPinnedMemoryError."""
        device, has_context = self.current_device(), False
        try:
            with self._on(device):
                if cuda := self._torch_cuda():
                    cuda.init()  # or torch's is_pinned() says False. This makes no context.
                has_context = True
                yield
        except DriverError as error:
            refused = has_context and error.code not in _NOT_ABOUT_MEMORY
            if not refused and error.code != OUT_OF_MEMORY:
                raise
            raise OutOfPinnedMemoryError(_refusal(self.name, nbytes, error, existing)) from error

    def _torch_cuda(self) -> Any:
        """`torch.cuda`, if torch drives these devices. It may be imported long after we start."""
        torch: Any = sys.modules.get("torch")
        if self._torch_drives is None and hasattr(torch, "accelerator"):
            self._refuse_fork()
            self._torch_drives = self._driver.is_built_into(torch) and torch.cuda.is_available()
            if self._torch_drives and self._pinned.find(0, sys.maxsize):
                torch.cuda.init()
        return torch.cuda if self._torch_drives else None

    def _refuse_fork(self) -> None:
        if forks.generation != self._generation:
            raise forked_error(self.name)


class CurrentStreams(NamedTuple):
    """The streams that were current at some moment, by device."""

    gpu: Gpu
    handles: dict[int, int]

    def record(self) -> Fence:
        fence = Events(self.gpu)
        for device in self.gpu._devices_in_use():
            with self.gpu._on(device):
                stream = self.handles.get(device, DEFAULT_STREAM)
                self.gpu._driver.record_event(fence.add(device), stream)
        return fence


class Events:
    """A fence of one event per device."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._events: dict[int, EventFence] = {}

    def add(self, device: int) -> Any:
        """An event for the caller to record. The device is current."""
        create = self._gpu._driver.create_event
        taken = self._gpu._events.take(device, lambda spare: create() if spare is None else spare)
        self._events[device] = taken
        return taken.event

    def done(self) -> bool:
        for device, taken in self._events.items():
            with self._gpu._on(device):
                if not self._gpu._driver.is_event_done(taken.event):
                    return False
        return True

    def wait(self) -> None:
        for device, taken in self._events.items():
            with self._gpu._on(device):
                self._gpu._driver.wait_event(taken.event)


def text_of(buffer: bytes) -> str:
    """Decode a NUL-terminated C string."""
    return buffer.partition(b"\0")[0].decode(errors="replace")


def _refusal(name: str, nbytes: int, error: DriverError, existing: bool) -> str:
    """The message for a refused pin. `existing` says that the memory was the caller's own."""
    advice = "Keep fewer pinned batches, or lower prefetch_factor."
    if limits.is_wsl():
        advice += " WSL allows little pinned memory, however much is free."
    if existing and error.code != OUT_OF_MEMORY:
        advice += (
            " The driver also gives this error for memory that it can never pin, such as a "
            "read-only or file-backed mapping: copy that with pin_memory() instead."
        )
    return (
        f"The {name} driver refused to pin {format_size(nbytes)} of host memory: {error}. {advice}"
    )
