"""What is known of a device: what it is, its memory, and who uses it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, overload, runtime_checkable

from pinlane.accelerator.devices import check_index, resolve
from pinlane.errors import AcceleratorUnavailableError
from pinlane.system.warn import warn


@dataclass(frozen=True)
class DeviceInfo:
    """A description of one device. A field is None where the driver does not report it."""

    name: str | None = None
    """The product name."""
    architecture: str | None = None
    """Such as "sm_90", "gfx942" or "x86_64"."""
    core_count: int | None = None
    """In the vendor's unit: multiprocessors, compute units, GPU cores or usable CPUs."""
    total_memory: int | None = None
    """Bytes."""
    supports_bf16: bool | None = None
    """Whether bfloat16 works, in hardware or by emulation."""
    native_bf16: bool | None = None
    """Whether the hardware computes in bfloat16."""


@dataclass(frozen=True)
class ProcessInfo:
    """A process that uses a device."""

    pid: int
    bytes: int | None
    """Its memory on the device; None where the system does not tell."""


@dataclass(frozen=True)
class ProcessList(Sequence[ProcessInfo]):
    """The processes that use a device, as a sequence, with a note if some may be missing."""

    processes: tuple[ProcessInfo, ...] = ()
    incomplete: str | None = None
    """Why processes may be missing, and what to do about it; None when none are."""

    @classmethod
    def of(
        cls, usage: Iterable[tuple[int, int | None]], incomplete: str | None = None
    ) -> "ProcessList":
        """Build a list from (pid, bytes) pairs in any order. The last pair of a pid counts."""
        return cls(tuple(ProcessInfo(*pair) for pair in sorted(dict(usage).items())), incomplete)

    def __len__(self) -> int:
        return len(self.processes)

    @overload
    def __getitem__(self, at: int) -> ProcessInfo: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[ProcessInfo]: ...
    def __getitem__(self, at: int | slice) -> ProcessInfo | Sequence[ProcessInfo]:
        return self.processes[at]


@runtime_checkable
class SupportsDeviceInfo(Protocol):
    """The capability to describe devices.

    An index is below `device_count()`, or None for the current device.
    """

    def device_count(self) -> int: ...

    def device_info(self, index: int | None) -> DeviceInfo: ...

    def mem_get_info(self, index: int | None) -> tuple[int, int]:
        """Return (free, total) bytes, or raise AcceleratorUnavailableError if they are unknown."""

    def list_processes(self, index: int | None) -> ProcessList:
        """List the device's processes. A missing library or permission must not raise."""


def device_info(device: object = None) -> DeviceInfo:
    """Return the name, architecture, core count, memory and bfloat16 support of a device.

    Args:
        device: None for the current device, an index, a name such as "cuda:1" or "cpu", or a
            torch.device.

    Returns:
        A DeviceInfo, with None for whatever the backend does not report.

    Raises:
        AcceleratorUnavailableError: There is no such device.

    Example:
        >>> cores = pinlane.device_info("cpu").core_count
    """
    describer, index = _find_describer(device)
    return DeviceInfo() if isinstance(describer, str) else describer.device_info(index)


def mem_get_info(device: object = None) -> tuple[int, int]:
    """Return the free and the total memory of a device.

    Args:
        device: As for `device_info`. The host's figures respect the container's limit.

    Returns:
        (free, total) in bytes, like `torch.cuda.mem_get_info`.

    Raises:
        AcceleratorUnavailableError: There is no such device, or its driver cannot tell.

    Example:
        >>> free, total = pinlane.mem_get_info()
    """
    describer, index = _find_describer(device)
    if isinstance(describer, str):
        raise AcceleratorUnavailableError(describer)
    return describer.mem_get_info(index)


def list_processes(device: object = None) -> ProcessList:
    """Return the processes that use a device. If some may be missing, warn and say why.

    Args:
        device: As for `device_info`.

    Returns:
        A ProcessList, sorted by pid.

    Raises:
        AcceleratorUnavailableError: There is no such device.

    Example:
        >>> usage = {process.pid: process.bytes for process in pinlane.list_processes()}
    """
    describer, index = _find_describer(device)
    if isinstance(describer, str):
        found = ProcessList((), describer)
    else:
        found = describer.list_processes(index)
    if found.incomplete:
        warn(f"The list of processes is incomplete. {found.incomplete}")
    return found


def is_bf16_supported(device: object = None, including_emulation: bool = True) -> bool:
    """Return whether a device is known to run bfloat16.

    Args:
        device: As for `device_info`.
        including_emulation: If False, count only support in the hardware.

    Returns:
        False also where the driver does not tell.

    Raises:
        AcceleratorUnavailableError: There is no such device.

    Example:
        >>> dtype = torch.bfloat16 if pinlane.is_bf16_supported() else torch.float32
    """
    info = device_info(device)
    return bool(info.native_bf16 or (including_emulation and info.supports_bf16))


def _find_describer(device: object) -> tuple[SupportsDeviceInfo | str, int | None]:
    """Return the backend that describes `device` (or why it cannot), and the device's index."""
    found = resolve(device)
    hooks = found.hooks
    if not isinstance(hooks, SupportsDeviceInfo):
        return (
            f"The {hooks.name} accelerator does not describe its devices; its backend would need "
            "pinlane.hooks.SupportsDeviceInfo. For the host, pass device='cpu'."
        ), None
    check_index(hooks, found.index, hooks.device_count())
    return hooks, found.index
