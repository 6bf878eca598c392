"""Intel's devices: torch's pool where torch drives them, and otherwise SYCL through dpctl.

Existing memory can be registered only through torch 2.16 or later: see `xpu_torch`. Otherwise the
loader copies each batch once.
"""

import ctypes
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.accelerator.fences import EventFence
from pinlane.accelerator.hooks import AcceleratorHooks, DeviceView, Fence, RawAllocator
from pinlane.accelerator.streams import StreamOwner
from pinlane.backends import torch as torch_backend
from pinlane.backends.xpu_torch import RegisteringXpu
from pinlane.errors import AcceleratorUnavailableError
from pinlane.system import limits, torch_private
from pinlane.system.mappings import bytes_at

_USM_HOST = 3  # DPCTL_USM_HOST in dpctl_sycl_enum_types.h
_ALIGNMENT_BYTES = 64


def create() -> AcceleratorHooks:
    """Start the xpu backend, or raise AcceleratorUnavailableError."""
    if _torch_xpu() is not None:
        if (registration := torch_private.xpu_registration()) is not None:
            return RegisteringXpu(sys.modules["torch"], registration)
        return torch_backend.create()
    try:
        import dpctl
        import dpctl.memory
        import dpctl.utils
    except ImportError as error:
        raise AcceleratorUnavailableError(
            "The xpu accelerator needs the XPU build of torch, imported first, or else dpctl: "
            "pip install dpctl"
        ) from error
    usable = [d for d in dpctl.get_devices() if d.has_aspect_usm_host_allocations]
    if not usable:
        raise AcceleratorUnavailableError(
            "SYCL finds no device. Install Intel's GPU driver; for the CPU, install "
            "intel-opencl-rt and set OCL_ICD_FILENAMES to its libintelocl.so."
        )
    # Host memory belongs to one platform's context. SYCL's own ranking prefers Level Zero GPUs.
    platform = max(usable, key=lambda device: device.default_selector_score).sycl_platform
    return Sycl(dpctl, [device for device in usable if device.sycl_platform == platform])


def _torch_xpu() -> Any:
    """`torch.xpu`, if torch is loaded and finds an Intel GPU."""
    xpu = getattr(sys.modules.get("torch"), "xpu", None)
    return xpu if xpu is not None and xpu.is_available() else None


@dataclass(frozen=True, eq=False)
class _Usm:
    """An address in device memory, and the object that keeps it allocated."""

    ptr: int
    owner: Any


class UsmArray:
    """An array in SYCL's device memory. dpctl has no array type; dpnp's can wrap this one."""

    def __init__(self, view: DeviceView, queue: Any) -> None:
        self.shape = view.shape
        self.dtype = view.dtype
        self.sycl_queue = queue
        self._memory = view.memory
        self.__sycl_usm_array_interface__ = {
            "data": (view.memory.ptr, False),
            "shape": view.shape,
            "strides": tuple(stride // view.dtype.itemsize for stride in view.strides),
            "offset": view.offset // view.dtype.itemsize,
            "typestr": view.dtype.str,
            "syclobj": queue,
            "version": 1,
        }

    def __repr__(self) -> str:
        return f"UsmArray(shape={self.shape}, dtype={self.dtype})"


@dataclass(frozen=True)
class _Barrier:
    """A SYCL barrier's event, as a fence."""

    event: Any

    def done(self) -> bool:
        return bool(self.event.execution_status.name == "complete")

    def wait(self) -> None:
        self.event.wait()


class XpuQueue:
    """A SYCL queue as a stream. dpctl's own queues are out of order, so barriers give the order."""

    def __init__(self, sycl: "Sycl", queue: Any, device: int) -> None:
        self.queue = queue
        self.device = device
        self._sycl = sycl

    def allocate(self, nbytes: int) -> _Usm:
        target = self._sycl.dpctl.memory.MemoryUSMDevice(
            nbytes, alignment=_ALIGNMENT_BYTES, queue=self.queue
        )
        return self._sycl.memory_of(target)

    def upload(self, ptr: int, nbytes: int) -> _Usm:
        self.upload_into(memory := self.allocate(nbytes), 0, ptr, nbytes)
        return memory

    def upload_into(self, memory: _Usm, offset: int, ptr: int, nbytes: int) -> None:
        self._copy(self._part(memory, offset, nbytes), bytes_at(ptr, nbytes), nbytes)

    def download(self, memory: _Usm, offset: int, ptr: int, nbytes: int) -> None:
        self._copy(bytes_at(ptr, nbytes), self._part(memory, offset, nbytes), nbytes)

    def _part(self, memory: _Usm, offset: int, nbytes: int) -> Any:
        """Some bytes of device memory, as dpctl takes them."""
        start = _Usm(memory.ptr + offset, memory)
        array = UsmArray(DeviceView(start, 0, np.dtype(np.uint8), (nbytes,), (1,)), self.queue)
        return self._sycl.dpctl.memory.as_usm_memory(array)

    def record(self) -> Fence:
        return _Barrier(self.queue.submit_barrier())

    def wait_for(self, fence: Any) -> None:
        self.queue.submit_barrier([fence.event])

    def _copy(self, target: Any, source: Any, nbytes: int) -> None:
        self.queue.memcpy_async(target, source, nbytes, [self.queue.submit_barrier()])
        self.queue.submit_barrier()


class Sycl(StreamOwner[XpuQueue]):
    """The xpu backend without torch. Pinned memory is SYCL's USM host memory."""

    reads_pageable_late = True

    def __init__(self, dpctl: Any, devices: list[Any]) -> None:
        super().__init__()
        self.dpctl = dpctl
        self._devices = devices
        self.only_by_name = not devices[0].is_gpu
        self._context: Any = None
        self._blocks: dict[int, Any] = {}
        self._memories: weakref.WeakValueDictionary[int, _Usm] = weakref.WeakValueDictionary()
        library = ctypes.CDLL(str(Path(dpctl.__file__).with_name("libDPCTLSyclInterface.so")))
        self._pointer_type = library.DPCTLUSM_GetPointerType  # Python cannot ask of any address
        self._pointer_type.argtypes = (ctypes.c_void_p, ctypes.c_void_p)

    @property
    def torch_device_type(self) -> str | None:  # type: ignore[override]
        """torch's name for the device, once torch is imported. It shares our SYCL context."""
        return "xpu" if not self.only_by_name and _torch_xpu() is not None else None

    @property
    def runtime(self) -> Any:
        """The current `dpctl.SyclQueue`."""
        return self.current_stream().queue

    def is_pinned_ptr(self, ptr: int) -> bool:
        if self._context is None and self.torch_device_type and _torch_xpu().is_initialized():
            self._start()
        if self._context is None:
            return False
        return bool(self._pointer_type(ptr, self._context.addressof_ref()) == _USM_HOST)

    def pinned_allocator(self) -> RawAllocator:
        return self

    def allocate(self, nbytes: int) -> int:
        memory = self.dpctl.memory
        try:
            block = memory.MemoryUSMHost(nbytes, alignment=_ALIGNMENT_BYTES, queue=self.runtime)
        except memory.USMAllocationError as error:
            raise MemoryError(str(error)) from error
        ptr: int = block.__sycl_usm_array_interface__["data"][0]
        self._blocks[ptr] = block
        return ptr

    def free(self, ptr: int, nbytes: int) -> None:
        del self._blocks[ptr]

    def record_stream_fence(self) -> Fence:
        if self.torch_device_type is None:
            return super().record_stream_fence()
        stream = _torch_xpu().current_stream()
        return EventFence(stream.record_event(), torch_index=stream.device_index)

    def synchronize(self, index: int | None = None) -> None:
        """Wait for our streams and torch's. SYCL cannot list a device's other queues."""
        super().synchronize(index)
        if self.torch_device_type and (xpu := _torch_xpu()).is_initialized():
            for device in range(xpu.device_count()) if index is None else [index]:
                if xpu.memory_reserved(device):
                    xpu.synchronize(device)

    def stream_of(self, queue: Any) -> XpuQueue:
        """Adopt a queue of your own, so that pinlane waits for it from now on."""
        with self._streams_lock:
            if queue.sycl_device not in self._devices or queue.sycl_context != self._start():
                raise ValueError(
                    "pinlane needs a queue in the default context of one of its SYCL devices. Make "
                    "one with dpctl.SyclQueue(pinlane.current_accelerator().runtime.sycl_device)."
                )
            index = self._devices.index(queue.sycl_device)
            self._stream(index, None)  # which may be this very queue
            for stream in self._streams.values():
                if stream.queue == queue:
                    return stream
            return self._streams.setdefault(queue, XpuQueue(self, queue, index))

    def _start(self) -> Any:
        """Return the platform's default context, which is created on first use."""
        if self._context is None:
            self._context = self._devices[0].sycl_platform.default_context
        return self._context

    def _make_stream(self, index: int, *, default: bool) -> XpuQueue:
        context = self._start()
        device = self._devices[index]
        if default:  # the queue that dpnp uses too: it refuses to mix arrays of different queues
            return XpuQueue(self, self.dpctl.get_device_cached_queue(device), index)
        return XpuQueue(self, self.dpctl.SyclQueue(context, device, property="in_order"), index)

    def memory_of(self, owner: Any) -> _Usm:
        """Return the one `_Usm` for this object's address, which all its views share."""
        ptr = owner.__sycl_usm_array_interface__["data"][0]
        return self._memories.setdefault(ptr, _Usm(ptr, owner))

    def array_of(self, view: DeviceView, stream: XpuQueue) -> UsmArray:
        return UsmArray(view, stream.queue)

    def view_of(self, obj: Any) -> tuple[DeviceView, XpuQueue] | None:
        if not isinstance(found := getattr(obj, "__sycl_usm_array_interface__", None), dict):
            return None
        dtype = np.dtype(found["typestr"])
        shape = tuple(found["shape"])
        items = found.get("strides") or [np.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        strides = tuple(int(stride) * dtype.itemsize for stride in items)
        offset = found.get("offset", 0) * dtype.itemsize
        view = DeviceView(self.memory_of(obj), offset, dtype, shape, strides)
        has_queue = isinstance(found["syclobj"], self.dpctl.SyclQueue)
        return view, self.stream_of(found["syclobj"]) if has_queue else self.current_stream()

    def device_count(self) -> int:
        return len(self._devices)

    def device_info(self, index: int | None) -> DeviceInfo:
        device = self._devices[self._index(index)]
        return DeviceInfo(
            device.name.strip(), None, device.max_compute_units, device.global_mem_size
        )

    def mem_get_info(self, index: int | None) -> tuple[int, int]:
        device = self._devices[self._index(index)]
        if device.is_cpu:
            return min(limits.host_memory()[0], device.global_mem_size), device.global_mem_size
        if (free := self.dpctl.utils.intel_device_info(device).get("free_memory")) is None:
            raise AcceleratorUnavailableError(
                "This SYCL device does not tell its free memory. For an Intel GPU on Level Zero, "
                "set ZES_ENABLE_SYSMAN=1; for the total, use device_info()."
            )
        return free, device.global_mem_size

    def list_processes(self, index: int | None) -> ProcessList:
        return ProcessList(
            (), "SYCL does not tell who uses a device; for Intel GPUs, xpu-smi does."
        )
