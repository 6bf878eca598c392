"""For vendors: the types that a backend is written against."""

from pinlane.accelerator.facts import SupportsDeviceInfo
from pinlane.accelerator.hooks import (
    DeviceView,
    Fence,
    RawAllocator,
    Stream,
    SupportsCopies,
    SupportsFences,
    SupportsGraphCapture,
    SupportsRegister,
    SupportsStreamFences,
    SupportsSynchronize,
)

__all__ = [
    "DeviceView",
    "Fence",
    "RawAllocator",
    "Stream",
    "SupportsCopies",
    "SupportsDeviceInfo",
    "SupportsFences",
    "SupportsGraphCapture",
    "SupportsRegister",
    "SupportsStreamFences",
    "SupportsSynchronize",
]
