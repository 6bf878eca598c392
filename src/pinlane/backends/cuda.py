"""NVIDIA GPUs, through the driver API of cuda-bindings. Only primary contexts are used."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.accelerator.hooks import Fence
from pinlane.backends import gpu
from pinlane.backends.gpu import DriverError, Events, Gpu, text_of
from pinlane.errors import AcceleratorUnavailableError

OLDEST_BINDINGS = (12, 9, 1)  # older ones hold the GIL while they wait for the device
CONTEXT_EVENTS_VERSION = 12050
INVALID_CONTEXT = 201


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
    """NVIDIA's implementation of `gpu.Driver`."""

    def __init__(self, bindings: Any) -> None:
        self.runtime = bindings
        self._call("cuInit", 0)
        self.device_count: int = self._call("cuDeviceGetCount")
        if not self.device_count:
            raise DriverError("cuDeviceGetCount", gpu.NO_DEVICE, "CUDA_ERROR_NO_DEVICE")
        self.has_context_events = self._call("cuDriverGetVersion") >= CONTEXT_EVENTS_VERSION
        self._devices = [self._call("cuDeviceGet", i) for i in range(self.device_count)]
        self._contexts: dict[int, Any] = {}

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

    @contextmanager
    def on(self, device: int) -> Iterator[None]:
        if device not in self._contexts:
            # Never released: pinned memory dies with the context that it was made in.
            self._contexts[device] = self._call("cuDevicePrimaryCtxRetain", self._devices[device])
        self._call("cuCtxPushCurrent", self._contexts[device])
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
        return int(self._call("cuMemHostAlloc", nbytes, gpu.PORTABLE))

    def free(self, ptr: int) -> None:
        self._call("cuMemFreeHost", ptr)

    def register(self, ptr: int, nbytes: int) -> None:
        self._call("cuMemHostRegister", ptr, nbytes, gpu.PORTABLE)

    def unregister(self, ptr: int) -> None:
        self._call("cuMemHostUnregister", ptr)

    def create_event(self) -> Any:
        return self._call("cuEventCreate", gpu.EVENT_WITHOUT_TIMING)

    def record_event(self, event: Any, stream: int) -> None:
        self._call("cuEventRecord", event, stream)

    def record_context_event(self, event: Any, device: int) -> None:
        self._call("cuCtxRecordEvent", self._contexts[device], event)

    def is_event_done(self, event: Any) -> bool:
        return self._try("cuEventQuery", gpu.NOT_READY, event)

    def wait_event(self, event: Any) -> None:
        self._call("cuEventSynchronize", event)

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    def blocks_default_stream(self) -> bool:
        return not self._try("cuStreamIsCapturing", gpu.CAPTURE_IMPLICIT, gpu.DEFAULT_STREAM)

    def mem_get_info(self) -> tuple[int, int]:
        free, total = self._call("cuMemGetInfo")
        return free, total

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

    _driver: CudaDriver

    def record_fence(self) -> Fence:
        fence = Events(self)
        for device in self._devices_in_use():
            with self._on(device):
                self._driver.record_context_event(fence.add(device), device)
        return fence


def _nvml_processes(bus_id: str) -> ProcessList:
    """The processes on the GPU at this PCI address, from NVML."""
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
