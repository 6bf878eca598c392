"""Tensors and NumPy arrays behind one interface. torch is imported only once a tensor is met."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from pinlane.arrays import layout, ndarrays
from pinlane.arrays.layout import Extent, Form, Region
from pinlane.arrays.nests import LEAF, Reduction
from pinlane.memory.lease import Bytes, Part
from pinlane.system import torch_private

if TYPE_CHECKING:
    import torch

Member = tuple[int, Form]
"""An array in a region: the offset of its first item, and its form."""


@cache
def adapter() -> Any:
    from pinlane.arrays import tensors

    return tensors


@cache
def _parts() -> Any:
    from pinlane.arrays import tensor_parts

    return tensor_parts


def is_tensor(obj: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(obj, torch.Tensor)


def is_plain_tensor(obj: Any) -> bool:
    """Whether it is a contiguous host tensor that is nothing but its bytes."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(obj) is torch.Tensor
        and adapter().is_dense(obj)
        and obj.is_contiguous()
        and not (obj.requires_grad or obj.is_conj() or obj.is_neg() or vars(obj))
        and obj.data_ptr() != 0
        and not torch_private.dispatch_depth()
    )


def is_fake(tensor: "torch.Tensor") -> bool:
    """Whether torch takes it as a fake tensor, which has a device but no bytes."""
    return hasattr(tensor, "fake_mode") or (
        torch_private.dispatch_depth() > 0
        and torch_private.dispatch_mode(torch_private.fake_mode_key) is not None
    )


def open_leaf(obj: Any) -> Reduction | None:
    """The opener of nests whose leaves are dense host arrays, or tensors that lie elsewhere."""
    if isinstance(obj, np.ndarray):
        return ndarrays.open_array(obj)
    if (torch := sys.modules.get("torch")) is None:
        return None
    recipe: Reduction | None = None
    if isinstance(obj, torch.Tensor):
        recipe = _parts().open_tensor(obj) if obj.is_cpu and not is_fake(obj) else LEAF
    elif isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
        recipe = _parts().open_storage(obj)
    return recipe


def extent(leaf: Any) -> Extent:
    result: Extent = ndarrays.extent(leaf) if type(leaf) is np.ndarray else adapter().extent(leaf)
    return result


def regions(extents: Sequence[Extent]) -> list[Region]:
    return layout.regions(extents, _storage_of)


def _storage_of(leaf: Any) -> object:
    return ndarrays.storage_of(leaf) if type(leaf) is np.ndarray else leaf.untyped_storage()


def members(region: Region, extents: Sequence[Extent]) -> list[Member]:
    base = region.start - region.lead
    return [(extents[index].origin - base, extents[index].form) for index in region.members]


def has_tensor(members: Sequence[Member]) -> bool:
    return any(type(form[0]) is str for _, form in members)


def views(buffer: Bytes, offset: int, nbytes: int, members: Sequence[Member]) -> list[Any]:
    """The arrays of a region that lies at `offset`. Its tensors share one storage."""
    if len(members) > 1 and has_tensor(members):
        return views_of_storage(adapter().storage(buffer[offset : offset + nbytes]), members)
    if nbytes and nbytes < buffer.nbytes and type(members[0][1][0]) is not str:
        buffer, offset = np.asarray(Part(buffer, offset, nbytes)), 0
    return [
        (adapter().view if type(form[0]) is str else ndarrays.view)(buffer, offset + at, form)
        for at, form in members
    ]


def views_of_storage(storage: "torch.UntypedStorage", members: Sequence[Member]) -> list[Any]:
    tensors = adapter()
    return [
        tensors.view_of_storage(storage, at, form)
        if type(form[0]) is str
        else ndarrays.view(tensors.as_bytes(storage).numpy(), at, form)
        for at, form in members
    ]
