"""For vendors: the types that a back end is written against."""

from pinlane.accelerator.facts import SupportsDeviceInfo
from pinlane.accelerator.hooks import (
    Fence,
    RawAllocator,
    SupportsFences,
    SupportsGraphCapture,
    SupportsRegister,
    SupportsStreamFences,
    SupportsSynchronize,
)

__all__ = [
    "Fence",
    "RawAllocator",
    "SupportsDeviceInfo",
    "SupportsFences",
    "SupportsGraphCapture",
    "SupportsRegister",
    "SupportsStreamFences",
    "SupportsSynchronize",
]
