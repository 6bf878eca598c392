"""Which accelerator this process has, when nobody named one. Never raises, makes no context."""

import sys
from functools import cache

from pinlane.accelerator import registry
from pinlane.errors import AcceleratorUnavailableError
from pinlane.system import forks

_found = (0, "host")


def detect() -> str:
    global _found
    # Importing torch, or a vendor's extension of it, can change the answer. In a forked child the
    # parent's answer stands, since asking again would call the driver.
    modules = len(sys.modules)
    if _found[0] != modules and not (forks.generation and _found[1] != "host"):
        name = _following_torch() if "torch" in sys.modules else _without_torch()
        _found = (len(sys.modules), name)
    return _found[1]


def _following_torch() -> str:
    torch = sys.modules["torch"]
    try:
        device = torch.accelerator.current_accelerator(check_available=True)
    except Exception:  # a broken driver, or torch still importing
        return "host"
    if device is None:
        return "host"
    name = "rocm" if device.type == "cuda" and torch.version.hip else device.type
    # Without the vendor's binding, torch's own pool still pins for the right device.
    return name if _usable(name) else "torch"


@cache
def _without_torch() -> str:
    return next((name for name in ("cuda", "rocm", "xpu") if _usable(name)), "host")


def _usable(name: str) -> bool:
    try:
        return not getattr(registry.get(name), "only_by_name", False)
    except AcceleratorUnavailableError:
        return False
