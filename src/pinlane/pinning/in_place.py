"""`pin_in_place` and `unpin`."""

from multiprocessing.shared_memory import SharedMemory
from typing import Any, TypeVar

import numpy as np

from pinlane.accelerator.current import current_accelerator
from pinlane.arrays import leaves
from pinlane.arrays.nests import LEAF, Nest
from pinlane.memory import in_place
from pinlane.memory.registrations import Range
from pinlane.pinning import dlpack, owners
from pinlane.pinning.owners import Owner

T = TypeVar("T")


def pin_in_place(obj: T) -> T:
    """Pin a tensor, array, buffer or any nest of them where it lies, and return `obj`.

    A view pins all the memory that it is a view of. The pin ends with `unpin`, or by itself once
    nothing refers to the memory, and in either case after the copies that were pending.
    """
    if claims := _claims(obj):
        in_place.pin(current_accelerator(), claims)
    return obj


def unpin(obj: object) -> None:
    """Undo `pin_in_place`, after waiting for the device. Anything else is left as it is."""
    in_place.unpin([view for _, view in _claims(obj)])


def _claims(obj: Any) -> list[tuple[Owner, Range]]:
    claims = []
    for leaf in Nest(dlpack.whole(obj), _open).leaves:
        if isinstance(leaf, SharedMemory):
            owner = owners.owner_of(leaf)
            claims.append((owner, (owner.start, owner.end)))
        elif type(leaf) is np.ndarray or not leaves.is_fake(leaf):
            if type(leaf) is not np.ndarray and not leaf.is_cpu:
                raise ValueError(
                    f"Cannot pin a tensor that is on {leaf.device}: only host memory can be "
                    "pinned. Use pinlane.to_host() to copy it into pinned memory."
                )
            extent = leaves.extent(leaf)
            if extent.nbytes:
                owner = owners.owner_of(owners.root_of(extent.array))
                claims.append((owner, (extent.start, extent.start + extent.nbytes)))
    return claims


def _open(obj: Any) -> Any:
    if isinstance(obj, SharedMemory):
        return LEAF
    if hasattr(type(obj), "__dlpack__") and not isinstance(obj, np.ndarray | dlpack.PinnedArray):
        if leaves.is_tensor(obj):
            return leaves.open_leaf(obj)
        if not owners.has_buffer(obj):
            raise TypeError(
                f"pinlane cannot tell how long the memory of a {type(obj).__name__} lives. "
                "Pin np.from_dlpack() of it, and keep that array."
            )
        obj = memoryview(obj)
    return dlpack.open_any(obj)
