"""AMD GPUs, through ctypes on the HIP runtime of ROCm 6 or later."""

import contextlib
import ctypes
import io
import os
import re
import struct
import sys
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from importlib import metadata
from pathlib import Path
from typing import Any

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.backends import gpu_driver
from pinlane.backends.gpu import Gpu
from pinlane.backends.gpu_driver import DriverError, text_of
from pinlane.errors import AcceleratorUnavailableError, PinlaneError
from pinlane.system.mappings import libc

OLDEST_VERSION = 60_000_000  # ROCm 5 numbers its memory types differently
HOST_MEMORY = 1

# Of hipDeviceProp_tR0600, a frozen layout: name, totalGlobalMem, multiProcessorCount, gcnArchName.
_PROPERTIES = struct.Struct("=256s32xQ92xi768x256s56x")
_NATIVE_BF16 = re.compile(r"gfx(908|90a|9[4-9].|1[1-9]..)")  # CDNA, and RDNA from 3


def create() -> Gpu:
    """Start the rocm backend, or raise AcceleratorUnavailableError."""
    try:
        return Gpu(HipDriver(_library()))
    except DriverError as error:
        raise AcceleratorUnavailableError(
            f"HIP offers no usable GPU: {error}. Check amd-smi, HIP_VISIBLE_DEVICES, and that "
            "this user may open /dev/kfd."
        ) from error


def _library() -> ctypes.CDLL:
    """Load the HIP runtime. One that is loaded already wins: a second would not know its memory."""
    with contextlib.suppress(OSError):
        if found := re.search(r"/.*/libamdhip64[^/\s]*$", _own_maps(), re.MULTILINE):
            return ctypes.CDLL(found[0])
    with contextlib.suppress(metadata.PackageNotFoundError):
        if "torch" not in sys.modules and "rocm" in metadata.version("torch"):
            raise AcceleratorUnavailableError(
                "The installed torch brings its own HIP runtime, which the rocm accelerator "
                "must share. Import torch first."
            )
    problems = []
    for folder in ("", os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")):
        for suffix in (".7", ".6", ""):
            path = os.path.join(folder, f"libamdhip64.so{suffix}")
            try:
                return ctypes.CDLL(path)
            except OSError as error:
                if not str(error).startswith(f"{path}: cannot open"):  # there, but broken
                    problems.append(str(error))
    cause = problems[0] if problems else "there is no libamdhip64.so"
    raise AcceleratorUnavailableError(
        f"The HIP runtime could not be loaded: {cause}. "
        "Install ROCm 6 or later and set ROCM_PATH, or import a ROCm build of torch first."
    )


def _own_maps() -> str:
    return os.fsdecode(Path("/proc/self/maps").read_bytes())


class HipDriver:
    """AMD's implementation of `gpu_driver.Driver`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.runtime = library
        self._library = ctypes.CDLL(library._name)  # users may set argtypes on theirs
        self._library.hipGetErrorName.restype = ctypes.c_char_p
        if (version := self._get(c_int, "hipRuntimeGetVersion")) < OLDEST_VERSION:
            raise AcceleratorUnavailableError(
                f"The HIP runtime is of ROCm {version // 10_000_000}. Install ROCm 6 or later."
            )
        self.device_count = self._get(c_int, "hipGetDeviceCount")

    def _call(self, function: str, *arguments: Any, expected: int = 0) -> bool:
        """Call HIP and return whether it succeeded. Errors other than `expected` are raised."""
        code = getattr(self._library, function)(*arguments)
        if code:
            self._library.hipGetLastError()  # or torch would blame its next kernel
            if code != expected:
                raise DriverError(function, code, self._library.hipGetErrorName(code).decode())
        return not code

    def _get(self, kind: Any, function: str, *arguments: Any) -> int:
        """Call a function whose first argument receives a result of ctypes type `kind`."""
        result = kind()
        self._call(function, byref(result), *arguments)
        return result.value or 0

    def is_built_into(self, torch: Any) -> bool:
        return bool(torch.version.hip)

    def is_active(self, device: int) -> bool:
        active = c_int()
        self._call("hipDevicePrimaryCtxGetState", device, byref(c_uint()), byref(active))
        return bool(active.value)

    def thread_device(self) -> int:
        return self._get(c_int, "hipGetDevice")

    def foreign_context(self) -> None:
        """Return None, since HIP has only one context for each device."""

    def in_context(self, context: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def exchange_capture_mode(self, mode: int) -> int:
        swapped = c_int(mode)
        self._call("hipThreadExchangeStreamCaptureMode", byref(swapped))
        return swapped.value

    @contextlib.contextmanager
    def on(self, device: int) -> Iterator[None]:
        previous = self.thread_device()
        self._call("hipSetDevice", device)  # unlike CUDA's, it sets nothing up on the device
        try:
            yield
        finally:
            self._call("hipSetDevice", previous)

    def is_host_memory(self, ptr: int) -> bool:
        attributes = (c_int * 8)()  # hipPointerAttribute_t, whose first field is the type
        asked = "hipPointerGetAttributes", attributes, c_void_p(ptr)
        return (
            self._call(*asked, expected=gpu_driver.INVALID_VALUE) and attributes[0] == HOST_MEMORY
        )

    def allocate(self, nbytes: int) -> int:
        return self._get(c_void_p, "hipHostMalloc", c_size_t(nbytes), gpu_driver.PORTABLE)

    def free(self, ptr: int) -> None:
        self._call("hipHostFree", c_void_p(ptr))

    def register(self, ptr: int, nbytes: int) -> None:
        self._call("hipHostRegister", c_void_p(ptr), c_size_t(nbytes), gpu_driver.PORTABLE)

    def unregister(self, ptr: int) -> None:
        self._call("hipHostUnregister", c_void_p(ptr))

    def create_event(self) -> Any:
        return c_void_p(
            self._get(c_void_p, "hipEventCreateWithFlags", gpu_driver.EVENT_WITHOUT_TIMING)
        )

    def record_event(self, event: Any, stream: int) -> None:
        self._call("hipEventRecord", event, c_void_p(stream))

    def record_context_event(self, event: Any, device: int) -> None:
        raise PinlaneError("HIP has no event that covers a whole device.")

    def is_event_done(self, event: Any) -> bool:
        return self._call("hipEventQuery", event, expected=gpu_driver.NOT_READY)

    def wait_event(self, event: Any) -> None:
        self._call("hipEventSynchronize", event)

    def synchronize(self) -> None:
        self._call("hipDeviceSynchronize")

    def blocks_default_stream(self) -> bool:
        asked = "hipStreamIsCapturing", c_void_p(gpu_driver.DEFAULT_STREAM), byref(c_int())
        return not self._call(*asked, expected=gpu_driver.CAPTURE_IMPLICIT)

    def mem_get_info(self) -> tuple[int, int]:
        free = c_size_t()
        total = c_size_t()
        self._call("hipMemGetInfo", byref(free), byref(total))
        return free.value, total.value

    def create_stream(self) -> int:
        return self._get(c_void_p, "hipStreamCreateWithFlags", gpu_driver.NON_BLOCKING)

    def destroy_stream(self, stream: int) -> None:
        self._call("hipStreamDestroy", c_void_p(stream))

    def allocate_on_device(self, nbytes: int) -> int:
        return self._get(c_void_p, "hipMalloc", c_size_t(nbytes))

    def free_on_device(self, ptr: int) -> None:
        self._call("hipFree", c_void_p(ptr))

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._copy("hipMemcpyHtoDAsync", target, source, nbytes, stream)

    def download(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._copy("hipMemcpyDtoHAsync", target, source, nbytes, stream)

    def _copy(self, function: str, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call(function, c_void_p(target), c_void_p(source), c_size_t(nbytes), c_void_p(stream))

    def make_gate(self, ptr: int) -> tuple[Callable[[int], None], Callable[[], None]]:
        # HIP's wait for a value is documented only for signal memory. So the stream calls
        # `sem_wait` instead, a C function that needs no GIL.
        semaphore = c_void_p(ptr)
        libc.sem_init(semaphore, 0, 0)

        def wait_on(stream: int) -> None:
            self._call("hipLaunchHostFunc", c_void_p(stream), libc.sem_wait, semaphore)

        return wait_on, lambda: libc.sem_post(semaphore)

    def device_info(self, device: int) -> DeviceInfo:
        properties = ctypes.create_string_buffer(_PROPERTIES.size)
        self._call("hipGetDevicePropertiesR0600", properties, device)
        name, total, units, target = _PROPERTIES.unpack(properties.raw)
        architecture = text_of(target).partition(":")[0]  # as in gfx942:sramecc+:xnack-
        return DeviceInfo(
            name=text_of(name) or None,
            architecture=architecture or None,
            core_count=units,
            total_memory=total,
            supports_bf16=True,
            native_bf16=bool(_NATIVE_BF16.fullmatch(architecture)) if architecture else None,
        )

    def list_processes(self, device: int) -> ProcessList:
        # AMD SMI numbers devices in its own way, so only the address finds the same GPU.
        bus_id = ctypes.create_string_buffer(32)
        self._call("hipDeviceGetPCIBusId", bus_id, len(bus_id), device)
        return _smi_processes(bus_id.value.decode())


def _smi_processes(bus_id: str) -> ProcessList:
    """Return the processes on the GPU at this PCI address, from AMD SMI."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            import amdsmi
    except Exception as error:  # without its library it prints, then raises KeyError
        return ProcessList(
            (),
            f"Listing them needs amdsmi and its libamd_smi.so ({type(error).__name__}: {error}). "
            "Install ROCm's amd-smi-lib, then its own binding: pip install "
            "/opt/rocm/share/amd_smi",
        )
    try:
        amdsmi.amdsmi_init()
        try:
            handle = amdsmi.amdsmi_get_processor_handle_from_bdf(bus_id)
            found = amdsmi.amdsmi_get_gpu_process_list(handle)
        finally:
            amdsmi.amdsmi_shut_down()
    except amdsmi.AmdSmiException as error:
        return ProcessList(
            (),
            f"AMD SMI answered: {' '.join(str(error).split())}. It refuses while other users "
            "have jobs on the GPU, unless it is run as root.",
        )
    return ProcessList.of((entry["pid"], entry["memory_usage"]["vram_mem"]) for entry in found)
