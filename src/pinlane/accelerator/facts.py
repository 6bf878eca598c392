"""What is known of a device: what it is, its memory, and who uses it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, overload, runtime_checkable

from pinlane.accelerator.devices import check_index, resolve
from pinlane.errors import AcceleratorUnavailableError
from pinlane.system.warn import warn


@dataclass(frozen=True)
class DeviceInfo:
    """None stands for what the driver does not tell."""

    name: str | None = None
    architecture: str | None = None
    core_count: int | None = None
    """In the vendor's unit: multiprocessors, compute units, GPU cores or usable CPUs."""
    total_memory: int | None = None
    """Bytes."""
    supports_bf16: bool | None = None
    """Whether bfloat16 works at all, be it by emulation."""
    native_bf16: bool | None = None
    """Whether the hardware computes in bfloat16."""


@dataclass(frozen=True)
class ProcessInfo:
    pid: int
    bytes: int | None
    """Its memory on the device; None where the system does not tell."""


@dataclass(frozen=True)
class ProcessList(Sequence[ProcessInfo]):
    """A sequence of processes that knows whether it is the whole answer."""

    processes: tuple[ProcessInfo, ...] = ()
    incomplete: str | None = None
    """Why processes may be missing, and what to do about it; None when none are."""

    @classmethod
    def of(
        cls, usage: Iterable[tuple[int, int | None]], incomplete: str | None = None
    ) -> "ProcessList":
        """From pairs of pid and bytes, in any order. The last pair of a pid counts."""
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
    """Describes devices. An index is below `device_count()`, or None for the current device."""

    def device_count(self) -> int: ...

    def device_info(self, index: int | None) -> DeviceInfo: ...

    def mem_get_info(self, index: int | None) -> tuple[int, int]:
        """(free, total) bytes. Raises AcceleratorUnavailableError where the driver cannot tell."""

    def list_processes(self, index: int | None) -> ProcessList:
        """A missing library or permission gives an incomplete list, never an error."""


def device_info(device: object = None) -> DeviceInfo:
    """The name, architecture, core count, memory and bfloat16 support of a device."""
    source, index = _source(device)
    return DeviceInfo() if isinstance(source, str) else source.device_info(index)


def mem_get_info(device: object = None) -> tuple[int, int]:
    """(free, total) bytes of a device. For the host, within the container's limit."""
    source, index = _source(device)
    if isinstance(source, str):
        raise AcceleratorUnavailableError(source)
    return source.mem_get_info(index)


def list_processes(device: object = None) -> ProcessList:
    """The processes that use a device. Where some may be missing, it warns and says why."""
    source, index = _source(device)
    found = ProcessList((), source) if isinstance(source, str) else source.list_processes(index)
    if found.incomplete:
        warn(f"The list of processes is incomplete. {found.incomplete}")
    return found


def is_bf16_supported(device: object = None, including_emulation: bool = True) -> bool:
    """Whether a device is known to run bfloat16; without emulation, in its hardware."""
    info = device_info(device)
    return bool(info.native_bf16 or (including_emulation and info.supports_bf16))


def _source(device: object) -> tuple[SupportsDeviceInfo | str, int | None]:
    """Who can describe the device, or else why nobody can; and its index."""
    found = resolve(device)
    hooks = found.hooks
    if not isinstance(hooks, SupportsDeviceInfo):
        return (
            f"The {hooks.name} accelerator does not describe its devices; its back end would need "
            "pinlane.hooks.SupportsDeviceInfo. For the host, pass device='cpu'."
        ), None
    check_index(hooks, found.index, hooks.device_count())
    return hooks, found.index
