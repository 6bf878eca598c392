"""From a `device` argument to an accelerator and one of its devices."""

import contextlib
import operator
import re
import sys
from dataclasses import dataclass
from typing import Any

from pinlane.accelerator import registry
from pinlane.accelerator.current import current_accelerator
from pinlane.accelerator.detect import detect
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import AcceleratorUnavailableError

_TEXT = re.compile(r"([^:\s]+)(?::([0-9]+))?")


@dataclass(frozen=True)
class Device:
    """One device of an accelerator."""

    hooks: AcceleratorHooks
    index: int | None
    """None means the accelerator's current device."""


def resolve(device: object) -> Device:
    """Return the device meant by None, an index, "cuda", "cuda:1", "cpu" or a torch.device."""
    kind, index = parse(device)
    return Device(current_accelerator() if kind is None else _accelerator_of(kind), index)


def parse(device: Any) -> tuple[str | None, int | None]:
    """Split a `device` argument into (type, index), with None for a part that is left out."""
    if device is None:
        return None, None
    if type(device) is getattr(sys.modules.get("torch"), "device", None):
        return device.type, device.index
    problem = (
        "device must be None, an index from 0, a name such as 'cuda' or 'cuda:1', or a "
        f"torch.device; got {device!r}"
    )
    if isinstance(device, str):
        if (match := _TEXT.fullmatch(device)) is None or match[1].isdigit():
            raise ValueError(problem)
        return match[1], None if match[2] is None else int(match[2])
    if isinstance(device, bool) or not hasattr(device, "__index__"):
        raise TypeError(problem)
    if (index := operator.index(device)) < 0:
        raise ValueError(problem)
    return None, index


def check_index(hooks: AcceleratorHooks, index: int | None, count: int) -> None:
    """Raise AcceleratorUnavailableError if `index` is not among the `count` devices."""
    if index is not None and index >= count:
        raise AcceleratorUnavailableError(
            f"There is no device {index}: this process sees {count} {hooks.name} "
            f"device{'' if count == 1 else 's'}, numbered from 0."
        )


def _accelerator_of(kind: str) -> AcceleratorHooks:
    """Return the accelerator for a device type, by pinlane's name for it or by torch's."""
    if kind in ("cpu", "host"):
        return registry.get("host")
    # torch has its own names: "cuda" on ROCm, and whatever an extension calls its devices.
    for find in (current_accelerator, lambda: registry.get(detect())):
        with contextlib.suppress(AcceleratorUnavailableError):
            hooks = find()
            if kind in (hooks.name, hooks.torch_device_type):
                return hooks
    return registry.get(kind)
