"""Tensors and NumPy arrays behind one interface. torch is imported only once a tensor is met."""

import enum
import math
import sys
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from pinlane.arrays import layout, ndarrays
from pinlane.arrays.layout import Extent, Member, Region
from pinlane.arrays.nests import LEAF, Nest, Opener, Reduction
from pinlane.memory.lease import Bytes, SubBlock
from pinlane.system import torch_private

if TYPE_CHECKING:
    import torch


class Location(enum.Enum):
    """Where the bytes of a leaf are."""

    HOST = enum.auto()
    DEVICE = enum.auto()
    FAKE = enum.auto()
    """Nowhere: a fake tensor names a device but has no bytes."""


HOST, DEVICE, FAKE = Location


@cache
def adapter() -> Any:
    """The module `tensors`, for code that must not import torch before it has met a tensor."""
    from pinlane.arrays import tensors

    return tensors


@cache
def _tensor_parts() -> Any:
    from pinlane.arrays import tensor_parts

    return tensor_parts


def is_tensor(obj: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(obj, torch.Tensor)


def is_plain(obj: Any) -> bool:
    """Whether it is a contiguous host tensor that is only its bytes. Does not import torch."""
    return sys.modules.get("torch") is not None and adapter().is_plain(obj)


def locate(leaf: Any) -> Location:
    """Where a NumPy array, a tensor or a vendor's device array lies."""
    if not is_tensor(leaf):
        return HOST if isinstance(leaf, np.ndarray) else DEVICE
    return FAKE if is_fake(leaf) else HOST if leaf.is_cpu else DEVICE


def is_fake(tensor: "torch.Tensor") -> bool:
    """Whether torch takes it as a fake tensor, as it does every tensor in a fake mode."""
    return isinstance(tensor, torch_private.FakeTensor) or (
        torch_private.dispatch_depth() > 0
        and torch_private.dispatch_mode(torch_private.fake_mode_key) is not None
    )


def open_leaf(obj: Any) -> Reduction | None:
    """Tell a `Nest` that its leaves are dense host arrays, and whole device or fake tensors."""
    if isinstance(obj, np.ndarray):
        return ndarrays.open_array(obj)
    if (torch := sys.modules.get("torch")) is None:
        return None
    reduction: Reduction | None = None
    if isinstance(obj, torch.Tensor):
        reduction = _tensor_parts().open_tensor(obj) if obj.is_cpu and not is_fake(obj) else LEAF
    elif isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
        reduction = _tensor_parts().open_storage(obj)
    return reduction or open_compiled(obj)


def open_compiled(obj: Any) -> Reduction | None:
    """The reduction of a TorchScript or FX module. None for anything else."""
    torch = sys.modules.get("torch")
    if torch and isinstance(obj, (torch.jit.ScriptModule, torch.fx.GraphModule, torch.fx.Graph)):
        from pinlane.arrays import models

        return models.open_compiled(obj)
    return None


def take_apart(obj: Any, opener: Opener) -> Nest:
    """Return a nest that is about to be copied: a `ModelNest` if it has a Module or Optimizer."""
    if (torch := sys.modules.get("torch")) is None:
        return Nest(obj, opener)
    found = [obj]
    if not isinstance(obj, torch.nn.Module):
        nest = Nest(obj, opener)
        kinds = (torch.nn.Module, torch.optim.Optimizer)
        if not (found := [other for other in nest.objects if isinstance(other, kinds)]):
            return nest
    from pinlane.arrays.models import ModelNest

    return ModelNest(obj, opener, [other for other in found if isinstance(other, torch.nn.Module)])


def extent(leaf: Any) -> Extent:
    """Where a dense host array of either framework lies."""
    result: Extent = ndarrays.extent(leaf) if type(leaf) is np.ndarray else adapter().extent(leaf)
    return result


def regions(extents: Sequence[Extent], most_bytes: float = math.inf) -> list[Region]:
    """Group host arrays that overlap, or that are neighbours in one storage."""
    return layout.regions(extents, _storage_of, most_bytes)


def _storage_of(leaf: Any) -> object:
    return ndarrays.storage_of(leaf) if type(leaf) is np.ndarray else leaf.untyped_storage()


def tensors_on(storage: "torch.UntypedStorage") -> int:
    """How many tensors view a torch storage."""
    count: int = torch_private.storage_use_count(torch_private.storage_handle(storage))
    return count - 1  # the Python storage object is one


def has_tensor(members: Sequence[Member]) -> bool:
    return True in [member.form.is_tensor for member in members]


def views(buffer: Bytes, offset: int, nbytes: int, members: Sequence[Member]) -> list[Any]:
    """Make the arrays of a region that lies at `offset`. Its tensors share one storage."""
    at, form = members[0]
    if len(members) == 1 and form.is_tensor:
        return [adapter().view(buffer, offset + at, form)]
    if len(members) > 1 and has_tensor(members):
        return views_of_storage(adapter().storage(buffer[offset : offset + nbytes]), members)
    if nbytes and nbytes < buffer.nbytes:
        buffer = np.asarray(SubBlock(buffer, offset, nbytes))
        offset = 0
    return [ndarrays.view(buffer, offset + at, form) for at, form in members]


def views_of_storage(storage: "torch.UntypedStorage", members: Sequence[Member]) -> list[Any]:
    """Make the arrays of a region that fills this whole storage."""
    tensors = adapter()
    return [
        tensors.view_of_storage(storage, at, form)
        if form.is_tensor
        else ndarrays.view(tensors.as_bytes(storage).numpy(), at, form)
        for at, form in members
    ]


def bare(leaf: Any) -> Any:
    """A strided tensor without its class and its gradient. Any other leaf as it is."""
    if not is_tensor(leaf):
        return leaf
    with torch_private.no_subclass_functions():
        return leaf.detach()


def stand_in(source: Any, copy: Any) -> Any:
    """Give a bare copy of a tensor the class and the gradient that `copy_` would have."""
    return _tensor_parts().stand_in(source, copy) if is_tensor(source) else copy
