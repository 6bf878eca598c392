"""The calls and error codes that the CUDA and HIP drivers have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.errors import PinlaneError

# CUDA and HIP number these alike.
INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NO_DEVICE = 100
NOT_READY = 600
CAPTURE_IMPLICIT = 906
PORTABLE = 1  # pinned for every device, not only for the current one
NON_BLOCKING = 1  # a stream that the default stream does not wait for
EVENT_WITHOUT_TIMING = 2
RELAXED_CAPTURE = 2
DEFAULT_STREAM = 0

GATE_BYTES = 64  # room for a flag or a semaphore


class DriverError(PinlaneError):
    """A CUDA or HIP call failed. `code` is the driver's error number."""

    def __init__(self, function: str, code: int, name: str) -> None:
        super().__init__(function, code, name)
        self.code = code

    def __str__(self) -> str:
        return "{} failed with error {} ({})".format(*self.args)


class Driver(Protocol):
    """The calls that `Gpu` needs from a vendor's driver.

    Those from `allocate` onwards act on the current device, so they are made inside `on(device)`.
    """

    runtime: Any
    device_count: int

    def is_built_into(self, torch: Any) -> bool:
        """Whether this build of torch is for this vendor's GPUs."""

    def is_active(self, device: int) -> bool:
        """Whether this process has a context on the device."""

    def thread_device(self) -> int:
        """Return the calling thread's current device."""

    def foreign_context(self) -> Any:
        """Return the thread's current context unless it is a primary one; otherwise None."""

    def in_context(self, context: Any) -> AbstractContextManager[None]:
        """Make a result of `foreign_context` current inside a `with` block."""

    def exchange_capture_mode(self, mode: int) -> int:
        """Set the thread's graph capture mode, and return the previous one."""

    def is_host_memory(self, ptr: int) -> bool:
        """Whether the address is pinned host memory, whoever pinned it."""

    def device_info(self, device: int) -> DeviceInfo: ...
    def list_processes(self, device: int) -> ProcessList: ...
    def on(self, device: int) -> AbstractContextManager[None]:
        """Make the device current inside a `with` block."""

    def allocate(self, nbytes: int) -> int: ...
    def free(self, ptr: int) -> None: ...
    def register(self, ptr: int, nbytes: int) -> None: ...
    def unregister(self, ptr: int) -> None: ...
    def create_event(self) -> Any: ...
    def record_event(self, event: Any, stream: int) -> None: ...
    def record_context_event(self, event: Any, device: int) -> None:
        """Record an event behind every stream. Only CUDA from 12.5 can."""

    def is_event_done(self, event: Any) -> bool: ...
    def wait_event(self, event: Any) -> None: ...
    def synchronize(self) -> None: ...
    def blocks_default_stream(self) -> bool:
        """Whether a graph capture forbids using the default stream now."""

    def mem_get_info(self) -> tuple[int, int]: ...

    # The rest serve only the trials.
    def create_stream(self) -> int: ...
    def destroy_stream(self, stream: int) -> None: ...
    def allocate_on_device(self, nbytes: int) -> int: ...
    def free_on_device(self, ptr: int) -> None: ...
    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None: ...
    def download(self, target: int, source: int, nbytes: int, stream: int) -> None: ...
    def make_gate(self, ptr: int) -> tuple[Callable[[int], None], Callable[[], None]]:
        """Make a closed gate in `GATE_BYTES` of pinned memory.

        Returns:
            A function that makes a stream wait at the gate, and one that opens it.
        """


def text_of(buffer: bytes) -> str:
    """Decode a NUL-terminated C string."""
    return buffer.partition(b"\0")[0].decode(errors="replace")
