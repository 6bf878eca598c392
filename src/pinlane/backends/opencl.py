"""Any OpenCL device, through pyopencl. `PYOPENCL_CTX` chooses the platform and its devices."""

import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.accelerator.hooks import DeviceView, Fence, RawAllocator
from pinlane.accelerator.streams import StreamOwner
from pinlane.errors import AcceleratorUnavailableError, PinlaneError
from pinlane.system import limits
from pinlane.system.mappings import bytes_at
from pinlane.system.ranges import Ranges

_COMPLETE = 0  # a command that failed has a status below this, and one under way above


def create() -> "OpenCL":
    """Start the opencl backend, or raise AcceleratorUnavailableError."""
    try:
        import pyopencl
        import pyopencl.array
    except ImportError as error:
        raise AcceleratorUnavailableError(
            "The opencl accelerator needs pyopencl: pip install pyopencl"
        ) from error
    try:
        devices = pyopencl.choose_devices(interactive=False)
    except (pyopencl.Error, RuntimeError) as error:
        raise AcceleratorUnavailableError(
            f"OpenCL has no device here ({error}). Check PYOPENCL_CTX, or install your device's "
            "driver; for the CPU: pip install 'pyopencl[pocl]'"
        ) from error
    return OpenCL(pyopencl, devices)


@dataclass(frozen=True)
class _Marker:
    """An OpenCL marker event, as a fence."""

    event: Any

    def done(self) -> bool:
        status: int = self.event.command_execution_status
        if status < _COMPLETE:
            raise PinlaneError(f"An OpenCL command failed with status {status}.")
        return status == _COMPLETE

    def wait(self) -> None:
        self.event.wait()


class Queue:
    """An in-order command queue as a stream."""

    def __init__(self, cl: Any, queue: Any, device: int) -> None:
        self.queue = queue
        self.device = device
        self._cl = cl
        self._lock = threading.RLock()
        self._copies: deque[Any] = deque()  # pyopencl waits for a copy whose event is dropped

    def allocate(self, nbytes: int) -> Any:
        return self._cl.Buffer(self.queue.context, self._cl.mem_flags.READ_WRITE, nbytes)

    def upload(self, ptr: int, nbytes: int) -> Any:
        self.upload_into(buffer := self.allocate(nbytes), 0, ptr, nbytes)
        return buffer

    def upload_into(self, memory: Any, offset: int, ptr: int, nbytes: int) -> None:
        self._copy(memory, bytes_at(ptr, nbytes), dst_offset=offset)

    def download(self, memory: Any, offset: int, ptr: int, nbytes: int) -> None:
        self._copy(bytes_at(ptr, nbytes), memory, src_offset=offset)

    def record(self) -> Fence:
        event = self._cl.enqueue_marker(self.queue)
        self.queue.flush()  # or a driver may never start the work that `done` asks about
        return _Marker(event)

    def wait_for(self, fence: Any) -> None:
        self._cl.enqueue_barrier(self.queue, wait_for=[fence.event])

    def _copy(self, target: Any, source: Any, **options: int) -> None:
        event = self._cl.enqueue_copy(self.queue, target, source, is_blocking=False, **options)
        with self._lock:
            while self._copies and self._copies[0].command_execution_status <= _COMPLETE:
                self._copies.popleft()
            self._copies.append(event)


class OpenCL(StreamOwner[Queue]):
    """The OpenCL backend. Pinned memory is a buffer that stays mapped on the host."""

    only_by_name = True
    reads_pageable_late = True

    def __init__(self, cl: Any, devices: list[Any]) -> None:
        super().__init__()
        self._cl = cl
        self._devices = devices
        self._context = cl.Context(devices)
        # Mapping has a queue of its own, so that pinning never waits for the user's work.
        self._mapper = cl.CommandQueue(self._context, devices[0])
        self._pinned = Ranges()
        self._mapped: dict[int, tuple[Any, Any]] = {}

    @property
    def runtime(self) -> Any:
        """The current `pyopencl.CommandQueue`, which also leads to the context and the device."""
        return self.current_stream().queue

    def is_pinned_ptr(self, ptr: int) -> bool:
        return self._pinned.find(ptr) is not None

    def pinned_allocator(self) -> RawAllocator:
        return self

    def allocate(self, nbytes: int) -> int:
        return self._map(self._cl.mem_flags.ALLOC_HOST_PTR, nbytes, None)

    def free(self, ptr: int, nbytes: int) -> None:
        self._pinned.remove(ptr, nbytes)
        buffer, mapped = self._mapped.pop(ptr)
        mapped.base.release(self._mapper).wait()
        buffer.release()

    def register(self, ptr: int, nbytes: int) -> None:
        if self._pinned.find(ptr, nbytes):  # the standard leaves this undefined
            raise PinlaneError(f"The {nbytes} bytes at {ptr:#x} are pinned for OpenCL already.")
        address = self._map(self._cl.mem_flags.USE_HOST_PTR, nbytes, bytes_at(ptr, nbytes))
        if address != ptr:
            self.free(address, nbytes)
            raise PinlaneError("This OpenCL driver copies host memory instead of pinning it.")

    def unregister(self, ptr: int, nbytes: int) -> None:
        self.free(ptr, nbytes)

    def _map(self, flag: int, nbytes: int, host: Any) -> int:
        """Create a buffer, over `host` if that is given, map it, and return its address."""
        cl = self._cl
        if nbytes > (most := min(device.max_mem_alloc_size for device in self._devices)):
            raise MemoryError(f"the OpenCL device takes at most {most} bytes in one buffer")
        try:
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | flag, nbytes, host)
            both = cl.map_flags.READ | cl.map_flags.WRITE
            mapped, _ = cl.enqueue_map_buffer(self._mapper, buffer, both, 0, (nbytes,), np.uint8)
        except cl.Error as error:
            status = cl.status_code
            full = (status.MEM_OBJECT_ALLOCATION_FAILURE, status.OUT_OF_HOST_MEMORY)
            if error.code in (*full, status.OUT_OF_RESOURCES):
                raise MemoryError(str(error)) from error
            raise
        address: int = mapped.ctypes.data
        self._mapped[address] = buffer, mapped
        self._pinned.add(address, nbytes)
        return address

    def record_fence(self) -> Fence:
        """Fence the queues that pinlane knows. OpenCL cannot list a context's others."""
        return self._record_all()

    def stream_of(self, queue: Any) -> Queue:
        """Adopt a queue of your own, so that fences cover it from now on."""
        with self._streams_lock:
            for stream in self._streams.values():
                if stream.queue == queue:
                    return stream
            unordered = self._cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
            if queue.context != self._context or queue.properties & unordered:
                raise ValueError(
                    "pinlane needs an in-order queue in its own OpenCL context. Make one with "
                    "pyopencl.CommandQueue(pinlane.current_accelerator().runtime.context)."
                )
            stream = self._streams[queue] = Queue(
                self._cl, queue, self._devices.index(queue.device)
            )
            return stream

    def _make_stream(self, index: int, *, default: bool) -> Queue:
        return Queue(self._cl, self._cl.CommandQueue(self._context, self._devices[index]), index)

    def array_of(self, view: DeviceView, stream: Queue) -> Any:
        place = {"data": view.memory, "offset": view.offset, "strides": view.strides}
        return self._cl.array.Array(stream.queue, view.shape, view.dtype, **place)

    def view_of(self, obj: Any) -> tuple[DeviceView, Queue] | None:
        if not isinstance(obj, self._cl.array.Array):
            return None
        view = DeviceView(obj.base_data, obj.offset, obj.dtype, obj.shape, obj.strides)
        # An array's kernels run on its own queue, so only there does a copy come after them.
        return view, self.current_stream() if obj.queue is None else self.stream_of(obj.queue)

    def device_count(self) -> int:
        return len(self._devices)

    def device_info(self, index: int | None) -> DeviceInfo:
        device = self._devices[self._index(index)]
        converts = "cl_intel_bfloat16_conversions" in device.extensions
        return DeviceInfo(
            name=device.name.strip(),
            architecture=device.version.strip(),
            core_count=device.max_compute_units,
            total_memory=device.global_mem_size,
            supports_bf16=converts,
            native_bf16=None if converts else False,
        )

    def mem_get_info(self, index: int | None) -> tuple[int, int]:
        device = self._devices[self._index(index)]
        if not device.type & self._cl.device_type.CPU:
            raise AcceleratorUnavailableError(
                "OpenCL does not tell a device's free memory. For the total, use device_info()."
            )
        return min(limits.host_memory()[0], device.global_mem_size), device.global_mem_size

    def list_processes(self, index: int | None) -> ProcessList:
        return ProcessList((), "OpenCL does not tell who uses a device; its vendor's tool may.")
