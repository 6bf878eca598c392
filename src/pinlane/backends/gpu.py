"""What CUDA and ROCm share: choosing a device, keeping out of graph captures, and fences."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.accelerator.fences import EventFence, EventPool
from pinlane.accelerator.hooks import AcceleratorHooks, Fence, RawAllocator
from pinlane.accelerator.proofs import Claim, Proofs
from pinlane.accelerator.registry import forked_error
from pinlane.backends.gpu_driver import (
    DEFAULT_STREAM,
    OUT_OF_MEMORY,
    RELAXED_CAPTURE,
    Driver,
    DriverError,
)
from pinlane.backends.gpu_probe import GpuProbe
from pinlane.errors import OutOfPinnedMemoryError, PinlaneError
from pinlane.system import forks, limits
from pinlane.system.ranges import Ranges
from pinlane.system.sizes import format_size

# A driver that cannot pin any more has many ways to say so: out of memory, invalid value,
# operating system error, unknown. So we list the errors that are known to mean something else.
_NOT_ABOUT_MEMORY = {
    *(3, 4, 201),  # the driver or the context is not running
    *(214, 220, 226),  # a hardware fault
    *range(700, 800),  # a fault in an earlier kernel, or memory that is registered already
    *range(801, 999),  # not supported on this system, or not allowed during a graph capture
}


class Gpu(AcceleratorHooks):
    """The backend for CUDA and ROCm, on top of a vendor's `Driver`.

    It has no `record_fence`, because only newer CUDA drivers can fence a whole device.
    """

    _claims: tuple[Claim, ...] = ("copy", "stream_fence")

    def __init__(self, driver: Driver) -> None:
        self.proofs = Proofs(self, self._claims)
        self._has_asked_for_streams = False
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
        with self._on(device := self.current_device()):
            self._pinned.remove(ptr, nbytes)
            self._driver.free(ptr)
        self.proofs.free_probe(device)

    def register(self, ptr: int, nbytes: int) -> None:
        if self._pinned.find(ptr, nbytes):  # HIP would accept it
            raise PinlaneError(f"{format_size(nbytes)} at {ptr:#x} overlap pinned memory.")
        with self._pinning(nbytes, existing=True):
            self._driver.register(ptr, nbytes)
        self._pinned.add(ptr, nbytes)

    def unregister(self, ptr: int, nbytes: int) -> None:
        with self._on(device := self.current_device()):
            # After Ctrl-C in `register` or here, only the driver may know the range.
            if self._pinned.find(ptr) or not self._driver.is_host_memory(ptr):
                self._pinned.remove(ptr, nbytes)
            self._driver.unregister(ptr)
        self.proofs.free_probe(device)

    def new_probe(self, device: int) -> GpuProbe:
        """Return a stream and memory for trials on this device."""
        return GpuProbe(
            self._driver,
            partial(self._on, device),
            lambda stream: Events(self, {device: stream}),
        )

    def foreign_context(self) -> Any:
        """Return this thread's current context unless it is a primary one; otherwise None."""
        self._refuse_fork()
        return self._driver.foreign_context()

    def carry_thread_state(self) -> Callable[[], AbstractContextManager[None]]:
        """Return a scope in which `synchronize`, on any thread, covers this thread's context."""
        context = self.foreign_context()
        return nullcontext if context is None else partial(self._driver.in_context, context)

    def current_streams(self) -> "CurrentStreams":
        """Return the current stream of each device in use, since a copy runs on its target's."""
        cuda = self._torch_cuda()
        started = cuda and cuda.is_initialized()
        devices = self.devices_in_use()
        self.proofs.add_devices(devices)
        if started and devices and not self._has_asked_for_streams:
            with self._on(min(devices)):  # torch's first answer makes a context on the current one
                cuda.current_stream(min(devices))
            self._has_asked_for_streams = True
        handles = {
            device: cuda.current_stream(device).cuda_stream if started else DEFAULT_STREAM
            for device in devices
        }
        return CurrentStreams(self, handles)

    def record_stream_fence(self) -> Fence:
        return self.current_streams().record()

    def synchronize(self, index: int | None = None) -> None:
        for device in self.devices_in_use():
            if index in (None, device):
                with self._on(device):
                    self._driver.synchronize()
        if self.foreign_context() is not None and index in (None, self._driver.thread_device()):
            self._driver.synchronize()

    def is_capturing(self) -> bool:
        self._refuse_fork()
        if (cuda := self._torch_cuda()) and cuda.is_initialized():
            return bool(cuda.is_current_stream_capturing())
        for device in self.devices_in_use():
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
        """Return the device to make driver calls on: normally the thread's current one.

        Every new thread and every rank starts on device 0. If that device is not in use we avoid
        it, because touching it would create a context on another rank's GPU.
        """
        in_use = self.devices_in_use()
        cuda = self._torch_cuda()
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

    def devices_in_use(self) -> frozenset[int]:
        """Return the devices on which this process has a context."""
        self._refuse_fork()
        driver = self._driver
        known = self._in_use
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
        device = self.current_device()
        has_context = False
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
        devices = self.gpu.devices_in_use()
        return Events(self.gpu, {d: self.handles.get(d, DEFAULT_STREAM) for d in devices})


class Events:
    """A fence of one event per device."""

    def __init__(self, gpu: Gpu, streams: dict[int, int | None]) -> None:
        """Record an event on each device's stream. None stands for all of its streams."""
        self._gpu = gpu
        self._events: dict[int, EventFence] = {}
        driver = gpu._driver
        for device, stream in streams.items():
            with gpu._on(device):
                taken = gpu._events.take(
                    device, lambda spare: driver.create_event() if spare is None else spare
                )
                self._events[device] = taken
                if stream is None:
                    driver.record_context_event(taken.event, device)
                else:
                    driver.record_event(taken.event, stream)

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


def _refusal(name: str, nbytes: int, error: DriverError, existing: bool) -> str:
    """The message for a refused pin. `existing` says that the memory was the caller's own."""
    advice = "Keep fewer pinned batches, or lower prefetch_factor."
    if limits.is_wsl():
        advice += " WSL allows little pinned memory, however much is free."
    if existing and error.code != OUT_OF_MEMORY:
        advice += (
            " The driver also gives this error for memory that it can never pin, such as a "
            "read-only mapping or a shared one of a file on disk: copy that with pin_memory() "
            "instead."
        )
    return (
        f"The {name} driver refused to pin {format_size(nbytes)} of host memory: {error}. {advice}"
    )
