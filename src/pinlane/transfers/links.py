"""Finds the link to a device, or the one that a device array came by."""

from functools import cache
from typing import Any

import numpy as np

from pinlane.accelerator import devices
from pinlane.accelerator.current import current_accelerator
from pinlane.accelerator.hooks import AcceleratorHooks, SupportsCopies
from pinlane.arrays import leaves
from pinlane.arrays.nests import LEAF, Opener, Reduction
from pinlane.errors import AcceleratorUnavailableError
from pinlane.pinning import dlpack
from pinlane.transfers.interface import DeviceLink
from pinlane.transfers.via_hooks import HooksLink

_vendors: dict[AcceleratorHooks, bool] = {}
"""Whether each accelerator met so far has arrays of its own."""


def link_to(device: Any, hooks: AcceleratorHooks | None = None) -> DeviceLink | None:
    """Return the link to a device, or None for the host. `hooks` replaces the current backend."""
    kind, index = devices.parse(device)
    link: DeviceLink | None = None
    if kind is None or kind == "meta":
        hooks = hooks or current_accelerator()
    elif hooks is None or kind not in (hooks.name, hooks.torch_device_type):
        hooks = devices.resolve(device).hooks
    if kind == "meta":
        link = via_torch().link(hooks, kind, index)
    elif hooks.name == "host":
        devices.check_index(hooks, index, 1)
    elif hooks.torch_device_type is not None:
        link = via_torch().link(hooks, hooks.torch_device_type, index)
    elif has_arrays(hooks):
        link = HooksLink(hooks, index)
    else:
        raise AcceleratorUnavailableError(
            f"Cannot copy to the {hooks.name} accelerator: torch does not drive it, and its "
            "backend lacks pinlane.hooks.SupportsCopies. Import a build of torch for this device "
            "first, or pass device='cpu'."
        )
    return link


@cache
def via_torch() -> Any:
    """Import the module `via_torch` on first use, because it imports torch."""
    from pinlane.transfers import via_torch

    return via_torch


def has_arrays(hooks: AcceleratorHooks) -> bool:
    """Whether a backend has its own type of device array. If so, `link_from` will recognise it."""
    if hooks not in _vendors:
        _vendors[hooks] = isinstance(hooks, SupportsCopies)
    return _vendors[hooks]


def link_from(obj: Any) -> DeviceLink | None:
    """Return the link to the device that an array is on, or None if it is not a device array."""
    if isinstance(obj, np.ndarray):
        return None
    if not leaves.is_tensor(obj):
        vendors: list[Any] = [hooks for hooks, has in _vendors.copy().items() if has]
        return next((HooksLink(v) for v in vendors if v.view_of(obj) is not None), None)
    if leaves.locate(obj) is not leaves.DEVICE:
        return None
    link: DeviceLink = via_torch().link_on(current_accelerator(), obj.device)
    return link


def open_array(obj: Any) -> Reduction | None:
    """Tell `Nest` to treat each array as one leaf, whether it is on the host or on a device."""
    whole = isinstance(obj, np.ndarray) or leaves.is_tensor(obj) or link_from(obj) is not None
    return LEAF if whole else leaves.open_compiled(obj)


def opener_for(link: DeviceLink) -> Opener:
    """Return a `Nest` opener for uploads through `link`. It turns DLPack objects into arrays."""

    def open_source(obj: Any) -> Reduction | None:
        if (reduction := link.open(obj) or open_array(obj)) or not dlpack.is_producer(obj):
            return reduction
        return lambda array: array, (dlpack.as_array(obj),)

    return open_source
