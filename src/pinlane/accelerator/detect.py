"""Which accelerator this process has, when nobody named one. Never raises, makes no context."""

import ctypes
import os
import sys
from functools import cache
from typing import Any

from pinlane.accelerator import registry
from pinlane.errors import AcceleratorUnavailableError
from pinlane.system import forks

_DRIVERS = ("cuda", "rocm", "xpu")

_found: tuple[int, str | None] = (0, None)
"""How many modules were loaded at the last detection, and its answer."""


def detect() -> str:
    global _found
    # Importing torch, or a vendor's extension of it, can change the answer.
    modules, name = _found
    if modules != len(sys.modules) and not _parent_decides():
        name = _following_torch() if "torch" in sys.modules else _without_torch()
        _found = (len(sys.modules), name)
    return name or "host"


def detect_quietly() -> str | None:
    """`detect` without starting a driver, which would spoil later forks. None: ask torch."""
    modules, name = _found
    if modules == len(sys.modules) or _parent_decides():
        return name or "host"
    if "torch" in sys.modules:
        kind = _torch_device_type(check_available=False)
        return detect() if kind in (None, "mps") or _torch_has_started(kind) else name
    return detect() if name or any(map(is_running, _DRIVERS)) else "host"


def is_running(name: str) -> bool:
    """Whether the accelerator called `name` can be had without starting a driver."""
    if name not in (*_DRIVERS, "opencl", "torch") or registry.is_made(name):
        return True
    if name != "cuda" or forks.generation:
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))  # fails before cuInit


def is_pinned_for_torch(ptr: int) -> bool:
    """torch's own answer, for which it starts nothing and reads no byte."""
    torch = sys.modules.get("torch")
    if torch is None or not ptr:
        return False
    byte = torch.frombuffer((ctypes.c_char * 1).from_address(ptr), dtype=torch.uint8)
    return bool(torch.ops.aten.is_pinned.default(byte))  # the method may be patched to ask us


def _parent_decides() -> bool:
    """Asking again in a forked process would call a driver that the parent may have started."""
    return bool(forks.generation) and (forks.is_worker or _found[1] not in (None, "host"))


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
    kind = _torch_device_type(check_available=True)
    if kind is None:
        return "host"
    name = "rocm" if kind == "cuda" and sys.modules["torch"].version.hip else kind
    # Without the vendor's binding, torch's own pool still pins for the right device.
    return next(filter(_usable, (name, "torch")), "host")


@cache
def _without_torch() -> str:
    return next(filter(_usable, _DRIVERS), "host")


def _usable(name: str) -> bool:
    try:
        return not registry.get(name).only_by_name
    except AcceleratorUnavailableError:
        return False
