"""`pin_memory`, `is_pinned` and `empty`."""

import ctypes
import math
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pinlane.accelerator.current import current_accelerator, running_accelerator
from pinlane.accelerator.detect import is_pinned_for_torch
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import layout, leaves
from pinlane.arrays.layout import Extent
from pinlane.arrays.leaves import DEVICE, FAKE, HOST
from pinlane.arrays.nests import Nest
from pinlane.errors import AcceleratorUnavailableError
from pinlane.memory import pools
from pinlane.pinning import dlpack, placing
from pinlane.system import forks
from pinlane.system.sizes import ALIGNMENT_BYTES, MIB
from pinlane.system.warn import deprecated

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def pin_memory(obj: T, device: object = None) -> T:
    """Copy a tensor, a NumPy array or any nest of them into pinned memory.

    Types, strides and aliasing are kept, and so are the keys of mappings. A Module gets leaf
    Parameters of its own. In a worker of `pinlane.DataLoader` the copy is not pinned yet: like
    `empty`, it goes to the batch's slot, which the trainer's process pins.

    Args:
        obj: What to copy. A DLPack or buffer object in it becomes a `PinnedArray`.
        device: Deprecated and ignored. Memory is pinned for the current accelerator.

    Returns:
        The copy. Whatever was pinned already, or holds no arrays, is shared with `obj`.

    Raises:
        OutOfPinnedMemoryError: The limit or the driver allows no more.
        TypeError: `obj` is an iterator, such as `model.parameters()`, or a collection of them.
        ValueError: An array is on a device.

    Example:
        >>> batch = pinlane.pin_memory({"image": torch.rand(3, 8, 8), "name": "cat"})
    """
    if device is not None:
        _warn_of_device(device, "pin_memory")
    if leaves.is_plain(obj) and not forks.is_worker:  # the commonest call needs no nest
        hooks = current_accelerator()
        tensor: Any = obj
        if placing.covers(hooks, tensor.data_ptr(), tensor.nbytes):
            return obj
        target = empty_tensor(hooks, tensor.shape, tensor.dtype)
        return leaves.adapter().copy_plain(target, tensor)  # type: ignore[no-any-return]
    nest = leaves.take_apart(dlpack.whole(obj), dlpack.open_any)
    nest.refuse_iterators("pin_memory")
    copy: T = nest.replace(pinned_leaves(None, nest.leaves))
    return copy


def empty_like(hooks: AcceleratorHooks | None, tensor: Any) -> Any:
    """Allocate a pinned tensor like a contiguous one, down to the strides of axes of size 1."""
    pinned = empty_tensor(hooks, shape := tensor.shape, tensor.dtype)
    return pinned.as_strided_(shape, tensor.stride()) if 1 in shape or 0 in shape else pinned


def pin_for(hooks: AcceleratorHooks, obj: Any) -> Any:
    """`pin_memory` of tensors and NumPy arrays, for a given accelerator."""
    nest = Nest(obj, leaves.open_leaf)
    return nest.replace(pinned_leaves(hooks, nest.leaves))


def pinned_leaves(hooks: AcceleratorHooks | None, found: list[Any]) -> list[Any]:
    """Pinned copies of a nest's leaves. Without hooks, for the current accelerator."""
    results = list(found)
    on_host = []
    for index, leaf in enumerate(found):
        if (location := leaves.locate(leaf)) is HOST:
            on_host.append(index)
        elif location is FAKE:
            results[index] = leaf.pin_memory()
        else:
            refuse_device_tensor(leaf)
    if on_host:
        hooks = hooks or placing.pinning_accelerator()
        copies = pinned_copies(hooks, [found[index] for index in on_host])
        for index, copy in zip(on_host, copies, strict=True):
            results[index] = copy
    return results


def refuse_device_tensor(tensor: Any) -> NoReturn:
    raise ValueError(
        f"Cannot pin a tensor that is on {tensor.device}: only host memory can be pinned. "
        "Use pinlane.to_host() to copy it into pinned memory."
    )


def pinned_copies(
    hooks: AcceleratorHooks | None,
    arrays: list[Any],
    place: placing.Place = placing.place,
    *,
    even_pinned: bool = False,
    keep_alignment: bool = False,
) -> list[Any]:
    """Replace the dense host arrays in this list by pinned copies, and return it.

    CPU kernels round differently at another alignment. With `keep_alignment` each array keeps its
    own, and shares a storage only with those that it overlaps.
    """
    extents = [leaves.extent(array) for array in arrays]
    regions = leaves.regions(extents, 0 if keep_alignment else math.inf)
    if keep_alignment:
        regions = [
            r if r.misaligned else r._replace(lead=r.start % ALIGNMENT_BYTES) for r in regions
        ]
    if hooks is not None and not even_pinned:
        regions = [r for r in regions if not placing.covers(hooks, r.start, r.nbytes)]
    requests = [layout.contents(region, extents) for region in regions]
    for region, (address, views) in zip(regions, place(hooks, requests), strict=True):
        first = arrays[region.indices[0]]
        if region.nbytes >= MIB and len(views) == 1 and leaves.is_plain(first):
            leaves.adapter().copy_plain(views[0], first)
        else:
            ctypes.memmove(address + region.lead, region.start, region.nbytes)
        for index, view in zip(region.indices, views, strict=True):
            arrays[index] = view
    return arrays


def is_pinned(obj: object, device: object = None) -> bool:
    """Whether `obj` holds array data, and all of it is pinned. This starts no driver.

    Args:
        obj: Anything that `pin_memory` takes. The keys of mappings do not count.
        device: Deprecated and ignored. The answer is for the current accelerator.

    Returns:
        False also for an array on a device, and for an object without arrays.

    Raises:
        TypeError: `obj` is an iterator, or a collection of them.

    Example:
        >>> pinlane.is_pinned(pinlane.empty(8, torch.float32))
        True
    """
    _warn_of_device(device, "is_pinned")
    extents: list[Extent] = []
    try:
        nest = Nest(dlpack.whole(obj), dlpack.open_any)
    except dlpack.UnpinnableError:
        return False
    nest.refuse_iterators("is_pinned")
    for leaf in nest.leaves:
        if (location := leaves.locate(leaf)) is HOST:
            extents.append(leaves.extent(leaf))
        elif location is DEVICE or not leaf.is_pinned():
            return False
    if not extents:
        return bool(nest.leaves)
    try:
        hooks = running_accelerator()
    except AcceleratorUnavailableError:
        if forks.generation:  # nothing is pinned for a driver that this process cannot use
            return False
        raise
    extents = [extent for extent in extents if extent.nbytes] or extents
    if hooks is None:  # we have pinned nothing yet, but torch may have
        return not forks.generation and all([is_pinned_for_torch(e.start) for e in extents])  # noqa: C419
    for extent in extents:  # noqa: SIM110
        if not placing.covers(hooks, extent.start, extent.nbytes):
            return False
    return True


def _warn_of_device(device: object, function: str) -> None:
    if device is not None:
        deprecated(
            f"The device argument of {function}()",
            "memory is pinned for the current accelerator. Leave it out, or use use_accelerator().",
        )


@overload
def empty(shape: int | Sequence[int], dtype: "torch.dtype") -> "torch.Tensor": ...
@overload
def empty(shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]: ...
def empty(shape: int | Sequence[int], dtype: Any) -> Any:
    """Allocate uninitialised pinned memory.

    In a DataLoader worker's `collate_fn` it lies in the batch's slot, so it needs no copy.

    Args:
        shape: A size, or a sequence of sizes.
        dtype: A torch dtype, or anything that `np.dtype` takes.

    Returns:
        A contiguous tensor for a torch dtype, and a NumPy array for any other.

    Raises:
        OutOfPinnedMemoryError: The limit or the driver allows no more.
        TypeError: A size is not an integer, or the items are Python objects.
        ValueError: A size is negative.

    Example:
        >>> images = pinlane.empty((64, 3, 224, 224), torch.uint8)
    """
    if type(shape) is not tuple:
        shape = _checked_shape(shape)
    for size in shape:
        if type(size) is not int or size < 0:  # a tuple of sizes, the usual case, needs no call
            shape = _checked_shape(shape)
            break
    torch = sys.modules.get("torch")
    if torch is not None and type(dtype) is torch.dtype:
        return empty_tensor(None if forks.is_worker else current_accelerator(), shape, dtype)
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise TypeError(f"Cannot pin items of dtype {dtype}, which are Python objects.")
    nbytes = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, placing.allocate(placing.pinning_accelerator(), nbytes))


def empty_tensor(hooks: AcceleratorHooks | None, shape: tuple[int, ...], dtype: Any) -> Any:
    """Allocate a tensor pinned for an accelerator or, with None, lies in a worker's slot."""
    tensors = leaves.adapter()
    nbytes = math.prod(shape) * dtype.itemsize
    if hooks is not None and hooks.torch_device_type and placing.uses_torch_pool(hooks):
        if nbytes:
            return tensors.empty_in_torch_pool(hooks, shape, dtype, nbytes)
        storage = tensors.from_torch_pool(hooks, ALIGNMENT_BYTES)
        return tensors.view_of_storage(storage, 0, tensors.contiguous_form(shape, dtype))
    if hooks is not None and nbytes and (typestr := tensors.TYPESTRS.get(dtype)):
        return tensors.from_numpy(pools.allocator_for(hooks).allocate(nbytes, shape, typestr))
    return tensors.contiguous(placing.allocate(hooks, nbytes), 0, shape, dtype)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if hasattr(shape, "__len__") else (shape,)))
    except TypeError:
        raise TypeError(f"A shape is an integer or a sequence of integers; got {shape!r}") from None
    if sizes and min(sizes) < 0:
        raise ValueError(f"A shape cannot have negative sizes; got {shape!r}")
    return sizes
