"""`pin_memory`, `is_pinned` and `empty`."""

import ctypes
import math
import operator
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pinlane.accelerator.current import current_accelerator, running_accelerator
from pinlane.accelerator.detect import is_pinned_for_torch
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import leaves
from pinlane.arrays.layout import ALIGNMENT_BYTES, Extent
from pinlane.arrays.nests import Nest, Opener
from pinlane.errors import AcceleratorUnavailableError
from pinlane.memory import pools
from pinlane.memory.lease import Bytes
from pinlane.pinning import dlpack, placing
from pinlane.system import forks
from pinlane.system.sizes import MIB
from pinlane.system.warn import deprecated

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

slot_bytes: ContextVar[Callable[[int], Bytes] | None] = ContextVar("pinlane_slot", default=None)
"""Allocates in the batch's slot. A DataLoader worker sets it while a `collate_fn` runs."""


def pin_memory(obj: T, device: object = None) -> T:
    """A pinned copy of a tensor, a NumPy array or any nest of them.

    Types, strides and aliasing are kept; any other DLPack or buffer object becomes a `PinnedArray`.
    What is pinned already is returned as it is. `device` is deprecated: memory is always pinned
    for the current accelerator.
    """
    _refuse_device(device, "pin_memory")
    copy = _pin_plain(obj) if leaves.is_plain_tensor(obj) else None
    result: T = pin_for(None, dlpack.whole(obj), dlpack.open_any) if copy is None else copy
    return result


def _pin_plain(tensor: Any) -> Any:
    """The commonest call, without the cost of a nest. None leaves it to the general way."""
    hooks, tensors, nbytes = current_accelerator(), leaves.adapter(), tensor.nbytes
    if placing.uses_torch_pool(hooks) or placing.covers(hooks, tensor.data_ptr(), nbytes):
        return None
    pinned = tensors.contiguous(_bytes(hooks, nbytes), 0, tensor.shape, tensor.dtype)
    return pinned.copy_(tensor) if pinned.stride() == tensor.stride() else None


def pin_for(hooks: AcceleratorHooks | None, obj: Any, opener: Opener = leaves.open_leaf) -> Any:
    nest = Nest(obj, opener)
    return nest.replace(pinned_leaves(hooks, nest.leaves))


def pinned_leaves(hooks: AcceleratorHooks | None, found: list[Any]) -> list[Any]:
    results = list(found)
    on_host = []
    for index, leaf in enumerate(results):
        if type(leaf) is np.ndarray or (leaf.is_cpu and not leaves.is_fake(leaf)):
            on_host.append(index)
        elif leaves.is_fake(leaf):
            results[index] = leaf.pin_memory()
        else:
            raise ValueError(
                f"Cannot pin a tensor that is on {leaf.device}: only host memory can be pinned. "
                "Use pinlane.to_host() to copy it into pinned memory."
            )
    if on_host:
        copies = _pinned_copies(hooks or current_accelerator(), [results[i] for i in on_host])
        for index, copy in zip(on_host, copies, strict=True):
            results[index] = copy
    return results


def _pinned_copies(hooks: AcceleratorHooks, arrays: list[Any]) -> list[Any]:
    extents = [leaves.extent(array) for array in arrays]
    regions = [r for r in leaves.regions(extents) if not placing.covers(hooks, r.start, r.nbytes)]
    requests = [(r.lead + r.nbytes, leaves.members(r, extents)) for r in regions]
    for region, (address, views) in zip(regions, placing.place(hooks, requests), strict=True):
        first = arrays[region.members[0]]
        if region.nbytes >= MIB and len(views) == 1 and leaves.is_plain_tensor(first):
            views[0].copy_(first)  # on all of torch's threads
        else:
            ctypes.memmove(address + region.lead, region.start, region.nbytes)
        for index, view in zip(region.members, views, strict=True):
            arrays[index] = view
    return arrays


def is_pinned(obj: object, device: object = None) -> bool:
    """Whether `obj` holds array data and all of it is pinned for the current accelerator."""
    _refuse_device(device, "is_pinned")
    extents: list[Extent] = []
    try:
        found = Nest(dlpack.whole(obj), dlpack.open_any).leaves
    except dlpack.UnpinnableError:
        return False
    for leaf in found:
        if type(leaf) is not np.ndarray and leaves.is_fake(leaf):
            if not leaf.is_pinned():
                return False
        elif type(leaf) is np.ndarray or leaf.is_cpu:
            extents.append(leaves.extent(leaf))
        else:
            return False
    if not extents:
        return bool(found)
    try:
        hooks = running_accelerator()
    except AcceleratorUnavailableError:
        if forks.generation:  # nothing is pinned for a driver that this process cannot use
            return False
        raise
    extents = [extent for extent in extents if extent.nbytes] or extents
    if hooks is None:  # we have pinned nothing yet, but torch may have
        return not forks.generation and all(is_pinned_for_torch(e.start) for e in extents)
    return all(placing.covers(hooks, extent.start, extent.nbytes) for extent in extents)


def _refuse_device(device: object, function: str) -> None:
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
    """Uninitialised pinned memory: a tensor for a torch dtype, a NumPy array for any other.

    In a DataLoader worker's `collate_fn` it lies in the batch's slot, so it needs no copy.
    """
    shape = _checked_shape(shape)
    torch = sys.modules.get("torch")
    if torch is None or type(dtype) is not torch.dtype:
        dtype = np.dtype(dtype)
        if dtype.hasobject:
            raise TypeError(f"Cannot pin items of dtype {dtype}, which are Python objects.")
        return np.ndarray(shape, dtype, _bytes(None, math.prod(shape) * dtype.itemsize))
    return empty_tensor(None if forks.is_worker else current_accelerator(), shape, dtype)


def empty_tensor(hooks: AcceleratorHooks | None, shape: tuple[int, ...], dtype: Any) -> Any:
    tensors, nbytes = leaves.adapter(), math.prod(shape) * dtype.itemsize
    if hooks is not None and placing.uses_torch_pool(hooks):
        storage = tensors.from_torch_pool(hooks, nbytes or ALIGNMENT_BYTES)
        return tensors.view_of_storage(storage, 0, tensors.contiguous_form(shape, dtype))
    return tensors.contiguous(_bytes(hooks, nbytes), 0, shape, dtype)


def _bytes(hooks: AcceleratorHooks | None, nbytes: int) -> Bytes:
    if forks.is_worker:
        allocate, nbytes = slot_bytes.get(), nbytes or ALIGNMENT_BYTES
        return allocate(nbytes) if allocate else np.empty(nbytes, np.uint8)
    return pools.allocator_for(hooks or current_accelerator()).allocate(nbytes or ALIGNMENT_BYTES)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if hasattr(shape, "__len__") else (shape,)))
    except TypeError:
        raise TypeError(f"A shape is an integer or a sequence of integers; got {shape!r}") from None
    if sizes and min(sizes) < 0:
        raise ValueError(f"A shape cannot have negative sizes; got {shape!r}")
    return sizes
