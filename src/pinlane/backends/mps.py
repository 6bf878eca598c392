"""Apple GPUs, through torch's events and IOKit.

Memory is unified, so pinned means only locked in RAM. What matters is the fence: a non-blocking
copy reads its source later, pinned or not.
"""

import ctypes
import os
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_int64, c_long, c_uint32, c_void_p
from functools import cached_property
from typing import Any, NamedTuple

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.accelerator.fences import AllOf, EventPool
from pinlane.accelerator.hooks import Fence
from pinlane.backends.host import LockedMemory
from pinlane.errors import AcceleratorUnavailableError
from pinlane.system import limits

_STREAM_DRAWS = 256  # whole turns of torch's pool of 32, so the program's next stream is the same
_UTF8 = 0x08000100
_INT64 = 4
_SIGNATURES: dict[str, dict[str, tuple[Any, ...]]] = {  # the result, then the arguments
    "IOKit": {
        "IOServiceMatching": (c_void_p, c_char_p),
        "IOServiceGetMatchingService": (c_uint32, c_uint32, c_void_p),
        "IORegistryEntryCreateCFProperty": (c_void_p, c_uint32, c_void_p, c_void_p, c_uint32),
        "IOObjectRelease": (ctypes.c_int, c_uint32),
    },
    "CoreFoundation": {
        "CFStringCreateWithCString": (c_void_p, c_void_p, c_char_p, c_uint32),
        "CFStringGetCString": (c_bool, c_void_p, c_void_p, c_long, c_uint32),
        "CFNumberGetValue": (c_bool, c_void_p, c_long, c_void_p),
        "CFGetTypeID": (ctypes.c_ulong, c_void_p),
        "CFStringGetTypeID": (ctypes.c_ulong,),
        "CFNumberGetTypeID": (ctypes.c_ulong,),
        "CFRelease": (None, c_void_p),
    },
}


def create() -> "Mps":
    """Start the mps backend, or raise AcceleratorUnavailableError."""
    try:
        import torch
    except ImportError as error:
        raise AcceleratorUnavailableError(
            "The mps accelerator needs torch: pip install torch"
        ) from error
    if not torch.backends.mps.is_available():
        raise AcceleratorUnavailableError(
            "torch finds no Metal device. The mps accelerator needs a Mac with Apple silicon "
            "and the macOS build of torch."
        )
    return (MpsWithStreams if hasattr(torch.mps, "Stream") else Mps)(torch)


class Mps(LockedMemory):
    """The backend for Apple GPUs: `mlock` to pin, and torch's events as fences."""

    torch_device_type = "mps"
    reads_pageable_late = True

    def __init__(self, torch: Any) -> None:
        super().__init__()
        self._torch = torch
        self._events = EventPool()

    @property
    def runtime(self) -> Any:
        return self._torch.mps

    def record_fence(self) -> Fence:
        """Record an event on torch's one Metal queue, which before 2.15 covers the device."""
        return self._record(0)

    def record_stream_fence(self) -> Fence:
        return self.record_fence()

    def _record(self, stream_id: int) -> Fence:
        """Record an event on the current stream, which has this id."""
        fence = self._events.take(stream_id, lambda spare: spare or self.runtime.Event())
        fence.event.record()
        return fence

    def synchronize(self, index: int | None = None) -> None:
        self.runtime.synchronize()

    def device_count(self) -> int:
        return 1

    def device_info(self, index: int | None) -> DeviceInfo:
        name, cores = _gpu_properties("model", "gpu-core-count")
        has_bf16 = bool(self._torch.backends.mps.is_macos_or_newer(14, 0))
        return DeviceInfo(
            name=name if isinstance(name, str) else None,
            core_count=cores if isinstance(cores, int) else None,
            total_memory=self.runtime.recommended_max_memory(),
            supports_bf16=has_bf16,
            native_bf16=None if has_bf16 else False,  # Metal does not say how it computes
        )

    def mem_get_info(self, index: int | None) -> tuple[int, int]:
        total = self.runtime.recommended_max_memory()
        unused = max(total - self.runtime.driver_allocated_memory(), 0)
        return min(unused, limits.host_memory()[0]), total

    def list_processes(self, index: int | None) -> ProcessList:
        return ProcessList.of(
            [(os.getpid(), self.runtime.driver_allocated_memory())],
            "Metal tells a process only of its own memory; see Activity Monitor for the others.",
        )


class MpsWithStreams(Mps):
    """The backend from torch 2.15 on, where an event covers only the current stream."""

    def record_fence(self) -> Fence:
        return AllOf([stream.record() for stream in self._streams.values()])

    def current_streams(self) -> "_MpsStream":
        return self._streams[self.runtime.current_stream().stream_id]

    def record_stream_fence(self) -> Fence:
        return self.current_streams().record()

    def record_on(self, stream: Any) -> Fence:
        with self.runtime.stream(stream):
            return self._record(stream.stream_id)

    @cached_property
    def _streams(self) -> dict[int, "_MpsStream"]:
        """Every stream, by id. torch hands out a fixed pool in turn, and cannot list it."""
        drawn = [self.runtime.Stream() for _ in range(_STREAM_DRAWS)]
        return {s.stream_id: _MpsStream(self, s) for s in [self.runtime.default_stream(), *drawn]}


class _MpsStream(NamedTuple):
    """One of torch's streams, which can be fenced while another is current."""

    backend: MpsWithStreams
    stream: Any

    def record(self) -> Fence:
        return self.backend.record_on(self.stream)


def _framework(name: str) -> ctypes.CDLL:
    """Load a macOS framework, and declare the functions that we call."""
    library = ctypes.CDLL(f"/System/Library/Frameworks/{name}.framework/{name}")
    for symbol, (result, *arguments) in _SIGNATURES[name].items():
        function = getattr(library, symbol)
        function.restype = result
        function.argtypes = arguments
    return library


def _gpu_properties(*keys: str) -> list[str | int | None]:
    """Read the GPU's properties from the I/O registry. In a virtual machine they are all None."""
    iokit = _framework("IOKit")
    core = _framework("CoreFoundation")
    # The call takes over the dictionary, so that is not ours to release.
    service = iokit.IOServiceGetMatchingService(0, iokit.IOServiceMatching(b"AGXAccelerator"))
    if not service:
        return [None] * len(keys)
    values = []
    with ExitStack() as owned:
        owned.callback(iokit.IOObjectRelease, service)
        for key in keys:
            name = core.CFStringCreateWithCString(None, key.encode(), _UTF8)
            owned.callback(core.CFRelease, name)
            if value := iokit.IORegistryEntryCreateCFProperty(service, name, None, 0):
                owned.callback(core.CFRelease, value)
            values.append(_unwrap(core, value) if value else None)
    return values


def _unwrap(core: ctypes.CDLL, value: int) -> str | int | None:
    """Convert a Core Foundation number or string to Python's. Anything else gives None."""
    kind = core.CFGetTypeID(value)
    number = c_int64()
    text = ctypes.create_string_buffer(256)
    if kind == core.CFNumberGetTypeID():
        return number.value if core.CFNumberGetValue(value, _INT64, ctypes.byref(number)) else None
    if kind == core.CFStringGetTypeID() and core.CFStringGetCString(value, text, len(text), _UTF8):
        return text.value.decode()
    return None
