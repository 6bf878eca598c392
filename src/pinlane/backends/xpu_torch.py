"""Intel GPUs under a torch that can register existing memory, as 2.16 and later can."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinlane.accelerator.fences import AllOf, EventPool
from pinlane.accelerator.hooks import Fence
from pinlane.accelerator.proofs import Proofs
from pinlane.accelerator.trials import DeviceProbe, PostponedError
from pinlane.accelerator.waiting import on_torch_device
from pinlane.backends.torch import CapturingTorchPool
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.system import torch_private
from pinlane.system.mappings import PAGE_BYTES, Mapping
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
        # torch offers no way to hold an XPU stream back, so fences cannot be put to a trial.
        self.proofs = Proofs(self, ("copy",))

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
        for device in self.devices_in_use():
            self.proofs.free_probe(device)

    def new_probe(self, device: int) -> "XpuProbe":
        """Return a stream and memory for trials on this device."""
        try:
            return XpuProbe(self, device)
        except self._torch.OutOfMemoryError as error:
            raise PostponedError(str(error)) from error

    def foreign_context(self) -> None:
        """Return None, since torch uses one SYCL context for all devices."""

    def current_streams(self) -> "CurrentXpuStreams":
        """Return the current stream of each device in use, since a copy runs on its target's."""
        devices = self.devices_in_use() if self.runtime.is_initialized() else []
        self.proofs.add_devices(devices)
        return CurrentXpuStreams(
            self, {device: self.runtime.current_stream(device) for device in devices}
        )

    def record_stream_fence(self) -> Fence:
        return self.record_on({})

    def record_on(self, streams: dict[int, Any]) -> Fence:
        """Return a fence behind these streams, and the current one of any other device in use."""
        streams = self.current_streams().streams | streams
        return AllOf([self._record(device, stream) for device, stream in streams.items()])

    def _record(self, device: int, stream: Any) -> Fence:
        return self._events.take(device, stream.record_event, device)


class XpuProbe(DeviceProbe):
    """A probe that copies through torch, as the program will."""

    def __init__(self, backend: RegisteringXpu, device: int) -> None:
        super().__init__()
        torch = backend._torch
        self._backend = backend
        self._device = torch.device(backend.torch_device_type, device)
        empty = torch_private.unpatched_empty
        with on_torch_device(device), torch.inference_mode(False):
            self._stream = torch.Stream(self._device)
            self._host = empty((2, PAGE_BYTES), dtype=torch.uint8, device="cpu", pin_memory=True)
            with self._stream:
                self._memory = empty(PAGE_BYTES, dtype=torch.uint8, device=self._device)

    def pages(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        return self._host[0].numpy(), self._host[1].numpy()

    def register(self, slot: Mapping) -> None:
        self._backend.register(slot.address, slot.nbytes)

    def round_trip(self, page: NDArray[np.uint8]) -> None:
        with on_torch_device(self._device.index), self._stream:
            self._memory.copy_(self._backend._torch.from_numpy(page), non_blocking=True)
            self._host[1].copy_(self._memory, non_blocking=True)

    def record(self) -> Fence:
        with on_torch_device(self._device.index):
            return self._backend._record(self._device.index, self._stream)

    def close(self) -> None:
        for slot in self.slots:
            self._backend.unregister(slot.address, slot.nbytes)


class CurrentXpuStreams(NamedTuple):
    """The streams that were current at some moment, by device."""

    backend: RegisteringXpu
    streams: dict[int, Any]

    def record(self) -> Fence:
        return self.backend.record_on(self.streams)
