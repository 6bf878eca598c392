"""Detection of the accelerator when the user named none. It never raises or makes a context."""

import ctypes
import os
import sys
from functools import cache
from typing import Any, NamedTuple

from pinlane.accelerator import registry
from pinlane.errors import AcceleratorUnavailableError
from pinlane.system import forks, installed

_DRIVERS = ("cuda", "rocm", "xpu")


class _Detection(NamedTuple):
    """The answer of the last detection, and how many modules were loaded at that time."""

    modules: int
    name: str | None


_found = _Detection(0, None)


def detect() -> str:
    """Return the name of this process's accelerator. This may start its driver."""
    global _found
    # Importing torch, or a vendor's extension of it, can change the answer.
    modules, name = _found
    if modules != len(sys.modules) and not _parent_decides():
        name = _following_torch() if sys.modules.get("torch") else _without_torch()
        _found = _Detection(len(sys.modules), name)
    return name or "host"


def detect_quietly() -> str | None:
    """Like `detect`, but return None rather than start a driver.

    A started driver cannot be used by any process that is forked later.
    """
    modules, name = _found
    if modules == len(sys.modules) or _parent_decides():
        return name or "host"
    if sys.modules.get("torch"):
        kind = _torch_device_type(check_available=False)
        return detect() if kind in (None, "mps") or _torch_has_started(kind) else name
    return detect() if name or any(map(is_running, _DRIVERS)) else "host"


def is_running(name: str) -> bool:
    """Whether the accelerator called `name` can be used without starting a driver."""
    if name not in (*_DRIVERS, "opencl", "torch") or registry.is_made(name):
        return True
    if name != "cuda" or forks.generation or not installed.POSIX:
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))  # fails before cuInit


def is_pinned_for_torch(ptr: int) -> bool:
    """Whether torch calls this address pinned. It starts no driver and reads no memory."""
    torch = sys.modules.get("torch")
    if torch is None or not ptr:
        return False
    byte = torch.frombuffer((ctypes.c_char * 1).from_address(ptr), dtype=torch.uint8)
    return bool(torch.ops.aten.is_pinned.default(byte))  # the method may be patched to ask us


def _parent_decides() -> bool:
    """Whether this is a forked process that must keep its parent's answer.

    Detecting again would call a driver that the parent may have started.
    """
    _, name = _found
    return bool(forks.generation) and (forks.is_worker or name not in (None, "host"))


def _torch_device_type(*, check_available: bool) -> str | None:
    try:
        device = sys.modules["torch"].accelerator.current_accelerator(check_available)
    except Exception:  # a broken driver, or torch still importing
        return None
    return None if device is None else str(device.type)


def _torch_has_started(kind: Any) -> bool:
    module = getattr(sys.modules["torch"], kind, None)
    return bool(getattr(module, "is_initialized", bool)())


def _following_torch() -> str:
    """Return the backend for torch's current accelerator."""
    kind = _torch_device_type(check_available=True)
    if kind is None:
        return "host"
    name = "rocm" if kind == "cuda" and sys.modules["torch"].version.hip else kind
    # Without the vendor's binding, torch's own pool still pins for the right device.
    return next(filter(_usable, (name, "torch")), "host")


@cache
def _without_torch() -> str:
    """Return the first vendor backend that finds a GPU."""
    return next(filter(_usable, _DRIVERS), "host")


def _usable(name: str) -> bool:
    """Whether the backend starts, and may be chosen by detection."""
    try:
        return not registry.get(name).only_by_name
    except AcceleratorUnavailableError:
        return False
