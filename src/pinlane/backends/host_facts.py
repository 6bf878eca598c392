"""The machine as a device: its processor, its memory and its processes."""

import contextlib
import ctypes
import platform
import re
from functools import cache
from pathlib import Path

import psutil

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.system import limits
from pinlane.system.mappings import libc

_CPUINFO = Path("/proc/cpuinfo")
_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16", "svebf16"}  # two of x86, two of Arm


class HostFacts:
    """`SupportsDeviceInfo` for the host, which counts as one device."""

    def device_count(self) -> int:
        return 1

    def device_info(self, index: int | None) -> DeviceInfo:
        name, native_bf16 = _processor()
        return DeviceInfo(
            name=name,
            architecture=platform.machine() or None,
            core_count=limits.usable_cores(),
            total_memory=limits.host_memory()[1],
            supports_bf16=True,
            native_bf16=native_bf16,
        )

    def mem_get_info(self, index: int | None) -> tuple[int, int]:
        return limits.host_memory()

    def list_processes(self, index: int | None) -> ProcessList:
        found = (process.info for process in psutil.process_iter(["pid", "memory_info"]))
        return ProcessList.of((p["pid"], getattr(p["memory_info"], "rss", None)) for p in found)


@cache
def _processor() -> tuple[str | None, bool | None]:
    """Return the processor's name, and whether it has bfloat16 instructions."""
    if platform.system() == "Darwin":
        return sysctl_text("machdep.cpu.brand_string"), any(
            _sysctl("hw.optional.arm.FEAT_BF16") or b""
        )
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        fields = dict(re.findall(r"^(.+?)[ \t]*: (.*)$", _CPUINFO.read_text(), re.MULTILINE))
    flags = fields.get("flags") or fields.get("Features")
    name = fields.get("model name") or platform.processor() or None
    return name, None if flags is None else not _BF16_FLAGS.isdisjoint(flags.split())


def sysctl_text(name: str) -> str | None:
    """Return a macOS kernel setting as text, or None."""
    return (_sysctl(name) or b"").rstrip(b"\0").decode(errors="replace") or None


def _sysctl(name: str) -> bytes | None:
    """Return a macOS kernel setting; None where this machine has none of that name."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(256)
    failed = libc.sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return None if failed else value.raw[: size.value]
