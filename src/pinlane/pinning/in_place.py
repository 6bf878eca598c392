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
from pinlane.pinning.pin import refuse_device_tensor

T = TypeVar("T")


def pin_in_place(obj: T) -> T:
    """Pin a tensor, array, buffer or any nest of them where it lies, with no copy.

    A view pins all the memory that it is a view of. The pin ends with `unpin`, or by itself once
    nothing refers to the memory, and in either case after the copies that were pending.

    Args:
        obj: What to pin.

    Returns:
        `obj` itself.

    Raises:
        OutOfPinnedMemoryError: The limit or the driver allows no more.
        TypeError: `obj` is an iterator, such as `model.parameters()`, or a collection of them.
        ValueError: An array is on a device.

    Example:
        >>> weights = pinlane.pin_in_place(list(model.parameters()))
    """
    if claims := _claims(obj, "pin_in_place"):
        in_place.pin(current_accelerator(), claims)
    return obj


def unpin(obj: object) -> None:
    """Undo `pin_in_place`, after waiting for the device.

    Args:
        obj: What was pinned. Memory that was not pinned in place is left as it is.

    Raises:
        TypeError: `obj` is an iterator, or a collection of them.

    Example:
        >>> pinlane.unpin(weights)
    """
    in_place.unpin([view for _, view in _claims(obj, "unpin")])


def _claims(obj: Any, function: str) -> list[tuple[Owner, Range]]:
    """Return the bytes of each array in `obj`, and the owner of the memory that they lie in."""
    claims = []
    nest = Nest(dlpack.whole(obj), _open)
    nest.refuse_iterators(function)
    for leaf in nest.leaves:
        if isinstance(leaf, SharedMemory):
            owner = owners.owner_of(leaf)
            claims.append((owner, (owner.start, owner.end)))
        elif (location := leaves.locate(leaf)) is leaves.DEVICE:
            refuse_device_tensor(leaf)
        elif location is leaves.HOST and (extent := leaves.extent(leaf)).nbytes:
            owner = owners.owner_of(owners.root_of(extent.array))
            claims.append((owner, (extent.start, extent.start + extent.nbytes)))
    return claims


def _open(obj: Any) -> Any:
    if isinstance(obj, SharedMemory):
        return LEAF
    if dlpack.is_producer(obj) and not isinstance(obj, np.ndarray | dlpack.PinnedArray):
        if leaves.is_tensor(obj):
            return leaves.open_leaf(obj)
        if not owners.has_buffer(obj):
            raise TypeError(
                f"pinlane cannot tell how long the memory of a {type(obj).__name__} lives. "
                "Pin np.from_dlpack() of it, and keep that array."
            )
        obj = memoryview(obj)
    return dlpack.open_any(obj)
