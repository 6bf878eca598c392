"""Any accelerator that torch can pin for. The memory is torch's, so torch tracks its copies."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from pinlane.accelerator.detect import is_pinned_for_torch
from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.accelerator.hooks import AcceleratorHooks, RawAllocator
from pinlane.accelerator.waiting import on_torch_device
from pinlane.errors import AcceleratorUnavailableError, OutOfPinnedMemoryError
from pinlane.system import torch_private
from pinlane.system.sizes import format_size

# How torch and its extensions say that a device does not offer something.
_UNSUPPORTED = (AttributeError, RuntimeError, TypeError)


def create() -> "TorchPool":
    """Start the torch backend, or raise AcceleratorUnavailableError."""
    try:
        import torch
    except ImportError as error:
        raise AcceleratorUnavailableError(
            "The torch accelerator needs torch: pip install torch"
        ) from error
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        raise AcceleratorUnavailableError(
            f"torch {torch.__version__} has no accelerator here. Install the build of torch for "
            "your device, or import its vendor's extension first."
        )
    if device.type == "mps":
        raise AcceleratorUnavailableError("torch cannot pin for mps. Use the mps accelerator.")
    captures = hasattr(torch.get_device_module(device), "is_current_stream_capturing")
    return (CapturingTorchPool if captures else TorchPool)(torch, device.type)


class TorchPool(AcceleratorHooks):
    """A backend that allocates from torch's pinned pool, and asks torch about the device."""

    def __init__(self, torch: Any, device_type: str) -> None:
        self.torch_device_type = device_type
        self._torch = torch
        self._module = torch.get_device_module(device_type)
        self._blocks: dict[int, Any] = {}

    @property
    def runtime(self) -> Any:
        return self._module

    def is_pinned_ptr(self, ptr: int) -> bool:
        return is_pinned_for_torch(ptr)

    def pinned_allocator(self) -> RawAllocator:
        return self

    def allocate(self, nbytes: int) -> int:
        torch = self._torch
        try:
            block = torch_private.unpatched_empty(
                nbytes, dtype=torch.uint8, device="cpu", pin_memory=True
            )
        except RuntimeError as error:
            raise OutOfPinnedMemoryError(
                f"torch could not pin {format_size(nbytes)} for {self.torch_device_type}: {error}"
            ) from error
        ptr: int = block.data_ptr()
        self._blocks[ptr] = block
        return ptr

    def free(self, ptr: int, nbytes: int) -> None:
        del self._blocks[ptr]

    def synchronize(self, index: int | None = None) -> None:
        devices = self.devices_in_use() if index is None else [index]
        current = self.current_device()
        for device in devices:
            # torch ends by setting the earlier device again, which makes a context there.
            with self._torch.accelerator.device_index(current if current in devices else device):
                try:
                    self._torch.accelerator.synchronize(device)
                except RuntimeError as error:
                    if "doesn't support" not in str(error):
                        raise
                    self._synchronize_by_extension(device)

    def current_device(self) -> int:
        """Return the calling thread's current device."""
        return int(self._torch.accelerator.current_device_index())

    def carry_thread_state(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Return a scope that gives any thread the calling thread's current device."""
        return partial(on_torch_device, self.current_device())

    def _synchronize_by_extension(self, device: int) -> None:
        """Wait for a device whose extension does not support `torch.accelerator.synchronize`."""
        accelerator = self._torch.accelerator
        with accelerator.device_index(device):
            # An extension with neither kind of synchronise has no streams to choose from.
            owner = self._module if hasattr(self._module, "synchronize") else None
            (owner or accelerator.current_stream()).synchronize()

    def devices_in_use(self) -> list[int]:
        """Return the devices where torch holds memory. Only those can have a copy under way.

        The current device would be no guide: every new thread starts on device 0.
        """
        devices = list(range(self.device_count()))
        if len(devices) > 1:
            for api in (self._module, self._torch.accelerator):
                with contextlib.suppress(*_UNSUPPORTED):
                    return [device for device in devices if api.memory_reserved(device)]
        return devices

    def device_count(self) -> int:
        return int(self._torch.accelerator.device_count())

    def device_info(self, index: int | None) -> DeviceInfo:
        module = self._module
        device = self._chosen(index)
        found = _or_none(lambda: module.get_device_properties(device))
        architecture = _first(found, "gcnArchName") if self._torch.version.hip else None
        if self.torch_device_type == "cuda" and not self._torch.version.hip:
            architecture = f"sm_{found.major}{found.minor}"
        return DeviceInfo(
            name=_first(found, "name") or _or_none(lambda: module.get_device_name(device)),
            architecture=architecture and architecture.partition(":")[0],
            core_count=_first(found, "multi_processor_count", "max_compute_units"),
            total_memory=_first(found, "total_memory"),
            supports_bf16=self._bf16(device),
            native_bf16=self._bf16(device, including_emulation=False),
        )

    def mem_get_info(self, index: int | None) -> tuple[int, int]:
        device = self._chosen(index)
        found = _or_none(lambda: self._module.mem_get_info(device)) or _or_none(
            lambda: self._torch.accelerator.get_memory_info(device)
        )
        if found is None:
            raise AcceleratorUnavailableError(
                f"torch cannot tell the free memory of {self.torch_device_type} devices. Use "
                "their vendor's tool; for the host, pass device='cpu'."
            )
        return found[0], found[1]

    def list_processes(self, index: int | None) -> ProcessList:
        own = _or_none(lambda: self._module.memory_reserved(self._chosen(index)))
        return ProcessList.of(
            [(os.getpid(), own)] if own else [],
            f"torch knows only its own use of {self.torch_device_type} devices; their vendor's "
            "tool lists the other processes.",
        )

    def _chosen(self, index: int | None) -> int:
        return self.current_device() if index is None else index

    def _bf16(self, device: int, **options: bool) -> bool | None:
        """Whether the device supports bfloat16, or None if torch cannot tell."""
        with contextlib.suppress(*_UNSUPPORTED), self._torch.accelerator.device_index(device):
            return bool(self._module.is_bf16_supported(**options))
        return None


class CapturingTorchPool(TorchPool):
    """A TorchPool for a device that has graph capture."""

    def is_capturing(self) -> bool:
        return bool(self._module.is_initialized() and self._module.is_current_stream_capturing())


def _or_none(ask: Callable[[], Any]) -> Any:
    """Return `ask()`, or None if the device does not support it."""
    with contextlib.suppress(*_UNSUPPORTED):
        return ask()
    return None


def _first(record: Any, *names: str) -> Any:
    """Return the first of these attributes that `record` has, or None."""
    return next((getattr(record, name) for name in names if hasattr(record, name)), None)
