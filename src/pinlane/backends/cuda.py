"""NVIDIA GPUs, through the driver API of cuda-bindings. Only primary contexts are used."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.accelerator.hooks import Fence
from pinlane.backends import gpu_driver
from pinlane.backends.gpu import Events, Gpu
from pinlane.backends.gpu_driver import DriverError, text_of
from pinlane.errors import AcceleratorUnavailableError

OLDEST_BINDINGS = (12, 9, 1)  # older ones hold the GIL while they wait for the device
CONTEXT_EVENTS_VERSION = 12050
INVALID_CONTEXT = 201
AT_LEAST = 0  # CU_STREAM_WAIT_VALUE_GEQ


def create() -> Gpu:
    """Start the cuda backend, or raise AcceleratorUnavailableError."""
    try:
        from cuda.bindings import __version__ as version
        from cuda.bindings import driver as bindings
    except ImportError as error:
        raise AcceleratorUnavailableError(
            f"The cuda accelerator needs cuda-bindings ({error}): pip install cuda-bindings"
        ) from error
    if tuple(map(int, re.findall(r"\d+", version))) < OLDEST_BINDINGS:
        oldest = ".".join(map(str, OLDEST_BINDINGS))
        raise AcceleratorUnavailableError(
            f"The cuda accelerator needs cuda-bindings {oldest} or later, and {version} is "
            f"installed: pip install 'cuda-bindings>={oldest}'"
        )
    try:
        driver = CudaDriver(bindings)
    except DriverError as error:
        raise AcceleratorUnavailableError(
            f"The NVIDIA driver offers no usable GPU: {error}. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES. A process forked after CUDA started cannot use it."
        ) from error
    except RuntimeError as error:
        raise AcceleratorUnavailableError(
            "The NVIDIA driver (libcuda.so.1) could not be loaded. Install it, or give the "
            "container a GPU (docker run --gpus all)."
        ) from error
    return FencingCuda(driver) if driver.has_context_events else Gpu(driver)


class CudaDriver:
    """NVIDIA's implementation of `gpu_driver.Driver`."""

    def __init__(self, bindings: Any) -> None:
        self.runtime = bindings
        self._call("cuInit", 0)
        self.device_count: int = self._call("cuDeviceGetCount")
        if not self.device_count:
            raise DriverError("cuDeviceGetCount", gpu_driver.NO_DEVICE, "CUDA_ERROR_NO_DEVICE")
        self.has_context_events = self._call("cuDriverGetVersion") >= CONTEXT_EVENTS_VERSION
        self._devices = [self._call("cuDeviceGet", i) for i in range(self.device_count)]
        self._contexts: dict[int, Any] = {}
        self._ordinary_handles = {0}  # no context at all, and the primary ones

    def _call(self, function: str, *arguments: Any) -> Any:
        """Call the driver and return its results, or raise DriverError."""
        status, *results = getattr(self.runtime, function)(*arguments)
        if status:
            raise DriverError(function, int(status), status.name)
        return results[0] if len(results) == 1 else results

    def _try(self, function: str, expected: int, *arguments: Any) -> bool:
        """Like `_call`, but return whether it succeeded, and allow the `expected` error."""
        status = getattr(self.runtime, function)(*arguments)[0]
        if status and status != expected:
            raise DriverError(function, int(status), status.name)
        return not status

    def is_built_into(self, torch: Any) -> bool:
        return bool(torch.version.cuda and not torch.version.hip)

    def is_active(self, device: int) -> bool:
        return bool(self._call("cuDevicePrimaryCtxGetState", self._devices[device])[1])

    def thread_device(self) -> int:
        return int(self._call("cuCtxGetDevice")) if int(self._call("cuCtxGetCurrent")) else 0

    def exchange_capture_mode(self, mode: int) -> int:
        wanted = self.runtime.CUstreamCaptureMode(mode)
        return int(self._call("cuThreadExchangeStreamCaptureMode", wanted))

    def foreign_context(self) -> Any:
        context = self._call("cuCtxGetCurrent")
        if int(context) not in self._ordinary_handles:
            # Retaining a primary context that is not active would create it.
            for device in filter(self.is_active, range(self.device_count)):
                self._primary_context(device)
        return None if int(context) in self._ordinary_handles else context

    def _primary_context(self, device: int) -> Any:
        if device not in self._contexts:
            # Never released: pinned memory dies with the context that it was made in.
            context = self._call("cuDevicePrimaryCtxRetain", self._devices[device])
            self._ordinary_handles.add(int(context))
            self._contexts[device] = context
        return self._contexts[device]

    def on(self, device: int) -> AbstractContextManager[None]:
        return self.in_context(self._primary_context(device))

    @contextmanager
    def in_context(self, context: Any) -> Iterator[None]:
        self._call("cuCtxPushCurrent", context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def is_host_memory(self, ptr: int) -> bool:
        asked = self.runtime.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        status, kind = self.runtime.cuPointerGetAttribute(asked, ptr)
        if status == INVALID_CONTEXT:  # borrow one; where none exists, nothing is pinned
            for device in filter(self.is_active, range(self.device_count)):
                with self.on(device):
                    status, kind = self.runtime.cuPointerGetAttribute(asked, ptr)
                break
        return not status and bool(kind == self.runtime.CUmemorytype.CU_MEMORYTYPE_HOST)

    def allocate(self, nbytes: int) -> int:
        return int(self._call("cuMemHostAlloc", nbytes, gpu_driver.PORTABLE))

    def free(self, ptr: int) -> None:
        self._call("cuMemFreeHost", ptr)

    def register(self, ptr: int, nbytes: int) -> None:
        self._call("cuMemHostRegister", ptr, nbytes, gpu_driver.PORTABLE)

    def unregister(self, ptr: int) -> None:
        self._call("cuMemHostUnregister", ptr)

    def create_event(self) -> Any:
        return self._call("cuEventCreate", gpu_driver.EVENT_WITHOUT_TIMING)

    def record_event(self, event: Any, stream: int) -> None:
        self._call("cuEventRecord", event, stream)

    def record_context_event(self, event: Any, device: int) -> None:
        self._call("cuCtxRecordEvent", self._contexts[device], event)

    def is_event_done(self, event: Any) -> bool:
        return self._try("cuEventQuery", gpu_driver.NOT_READY, event)

    def wait_event(self, event: Any) -> None:
        self._call("cuEventSynchronize", event)

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    def blocks_default_stream(self) -> bool:
        return not self._try(
            "cuStreamIsCapturing", gpu_driver.CAPTURE_IMPLICIT, gpu_driver.DEFAULT_STREAM
        )

    def mem_get_info(self) -> tuple[int, int]:
        free, total = self._call("cuMemGetInfo")
        return free, total

    def create_stream(self) -> int:
        return int(self._call("cuStreamCreate", gpu_driver.NON_BLOCKING))

    def destroy_stream(self, stream: int) -> None:
        self._call("cuStreamDestroy", stream)

    def allocate_on_device(self, nbytes: int) -> int:
        return int(self._call("cuMemAlloc", nbytes))

    def free_on_device(self, ptr: int) -> None:
        self._call("cuMemFree", ptr)

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call("cuMemcpyHtoDAsync", target, source, nbytes, stream)

    def download(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync", target, source, nbytes, stream)

    def make_gate(self, ptr: int) -> tuple[Callable[[int], None], Callable[[], None]]:
        flag = ctypes.c_uint32.from_address(ptr)
        flag.value = 0
        # With unified addressing, memory from cuMemHostAlloc has the same address on the device.
        return (
            lambda stream: self._call("cuStreamWaitValue32", stream, ptr, 1, AT_LEAST),
            lambda: setattr(flag, "value", 1),
        )

    def device_info(self, device: int) -> DeviceInfo:
        def attribute(name: str) -> int:
            asked = getattr(self.runtime.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._call("cuDeviceGetAttribute", asked, self._devices[device]))

        major = attribute("COMPUTE_CAPABILITY_MAJOR")
        return DeviceInfo(
            name=text_of(self._call("cuDeviceGetName", 256, self._devices[device])),
            architecture=f"sm_{major}{attribute('COMPUTE_CAPABILITY_MINOR')}",
            core_count=attribute("MULTIPROCESSOR_COUNT"),
            total_memory=self._call("cuDeviceTotalMem", self._devices[device]),
            supports_bf16=True,  # before 8.0, kernels convert to float32 and back
            native_bf16=major >= 8,
        )

    def list_processes(self, device: int) -> ProcessList:
        # NVML ignores CUDA_VISIBLE_DEVICES, so only the address finds the same GPU.
        return _nvml_processes(
            text_of(self._call("cuDeviceGetPCIBusId", 32, self._devices[device]))
        )


class FencingCuda(Gpu):
    """The cuda backend on drivers from 12.5, where one event can cover a whole context."""

    _claims = ("copy", "stream_fence", "device_fence")

    def record_fence(self) -> Fence:
        """Fence every context in use. `Fencing.record` offers this only once it is proved."""
        return Events(self, dict.fromkeys(self.devices_in_use()))


def _nvml_processes(bus_id: str) -> ProcessList:
    """Return the processes on the GPU at this PCI address, from NVML."""
    try:
        import pynvml
    except ImportError:
        return ProcessList((), "Listing them needs nvidia-ml-py: pip install nvidia-ml-py")
    usage: list[tuple[int, int | None]] = []
    try:
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
            for kind in ("Compute", "Graphics"):
                found = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses")(handle)
                usage += [(process.pid, process.usedGpuMemory) for process in found]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return ProcessList.of(
            usage,
            f"NVML answered: {error}. It needs the driver's libnvidia-ml.so.1, and on some "
            "machines root; see whether nvidia-smi can list them.",
        )
    return ProcessList.of(usage)
