"""Intel GPUs under a torch that can register existing memory, as 2.16 and later can."""

from typing import Any, NamedTuple

from pinlane.accelerator.fences import AllOf, EventPool
from pinlane.accelerator.hooks import Fence
from pinlane.backends.torch import CapturingTorchPool
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.system.mappings import PAGE_BYTES
from pinlane.system.ranges import Ranges
from pinlane.system.sizes import format_size, round_up


class RegisteringXpu(CapturingTorchPool):
    """torch's pinned pool, with registering and stream fences, which let the loader lend slots.

    It has no `record_fence`, because SYCL cannot fence a whole device.
    """

    def __init__(self, torch: Any, registration: Any) -> None:
        """`registration` is torch's module with `pin_memory` and `unpin_memory`."""
        super().__init__(torch, "xpu")
        self._registration = registration
        self._registered = Ranges()
        self._events = EventPool()

    def is_pinned_ptr(self, ptr: int) -> bool:
        return self._registered.find(ptr) is not None or super().is_pinned_ptr(ptr)

    def register(self, ptr: int, nbytes: int) -> None:
        start = ptr - ptr % PAGE_BYTES  # the driver takes only whole pages
        self.runtime.init()
        try:
            self._registration.pin_memory(start, round_up(ptr + nbytes, PAGE_BYTES) - start)
        except RuntimeError as error:
            raise OutOfPinnedMemoryError(
                f"The xpu driver refused to pin {format_size(nbytes)} of existing memory: {error}. "
                "That needs Level Zero's v2 adapter and a driver from 25.44 on, and may fail for a "
                "mapped file: copy such memory with pin_memory() instead."
            ) from error
        self._registered.add(ptr, nbytes)

    def unregister(self, ptr: int, nbytes: int) -> None:
        self._registered.discard(ptr, nbytes)
        self._registration.unpin_memory(ptr - ptr % PAGE_BYTES)

    def current_streams(self) -> "CurrentXpuStreams":
        """Each device has a current stream of its own, and a copy runs on its target's."""
        devices = self._devices_in_use() if self.runtime.is_initialized() else []
        return CurrentXpuStreams(
            self, {device: self.runtime.current_stream(device) for device in devices}
        )

    def record_stream_fence(self) -> Fence:
        return self.record_on({})

    def record_on(self, streams: dict[int, Any]) -> Fence:
        """A fence behind these streams, and the current one of any other device in use."""
        streams = self.current_streams().streams | streams
        return AllOf([self._events.take(device, s.record_event) for device, s in streams.items()])


class CurrentXpuStreams(NamedTuple):
    """The streams that were current at some moment, by device."""

    backend: RegisteringXpu
    streams: dict[int, Any]

    def record(self) -> Fence:
        return self.backend.record_on(self.streams)
