"""Calls that fail on a fake device, each spelt in a way that works.

Those in `METHODS` first make the tensor's device current, which a build without that backend
cannot do. The operators they stand for need no such step.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pinlane.compute.fake import indexing
from pinlane.compute.fake.redirect import Function, on_accelerator
from pinlane.system import torch_private

aten = torch.ops.aten


def _copy(tensor: Tensor, other: Any, non_blocking: bool = False) -> Any:
    if not isinstance(other, Tensor):
        return tensor.fill_(other)
    return aten.copy_.default(tensor, other, non_blocking)


def _nonzero(tensor: Tensor, *, as_tuple: bool = False) -> Any:
    return tuple(aten.nonzero_numpy.default(tensor)) if as_tuple else aten.nonzero.default(tensor)


def _new_tensor(tensor: Tensor, data: Any, **options: Any) -> Tensor:
    given = {name: value for name, value in options.items() if value is not None}
    return torch.tensor(data, **{"dtype": tensor.dtype, "device": tensor.device, **given})


METHODS: dict[str, Function] = {
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "__invert__": aten.bitwise_not.default,
    "contiguous": aten.contiguous.default,
    "copy_": _copy,
    "new_tensor": _new_tensor,
    "nonzero": _nonzero,
}


def substitute(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function:
    """What a function mode should call in place of `func`, with the same arguments."""
    if func is torch.nonzero and args and "out" not in kwargs and on_accelerator(args[0]):
        return _nonzero
    if func is Tensor.__deepcopy__:
        return _fake_deepcopy
    if func is aten.detach_.default and not args[0].requires_grad:
        return Tensor.detach  # a loaded program's constants become views, which it would refuse
    if func is Tensor.to and getattr(args[0], "constant", None) is not None:
        return _fake_to
    if func in (torch.tensor, torch.as_tensor) and on_accelerator(kwargs.get("device")):
        return partial(_literal, func) if torch.compiler.is_exporting() else func
    return func


def _fake_deepcopy(tensor: Tensor, memo: Any) -> Tensor:
    """Deep-copy a fake tensor. torch's version reads its data pointer and copies the fake mode."""
    twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin


def _fake_to(constant: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Move a constant as a fake tensor. Export would really move it, which needs the device."""
    options = {name: value for name, value in kwargs.items() if name != "copy"}
    device, dtype, _, _ = torch_private.parse_to(*args, **options)
    if not on_accelerator(device):
        return constant.to(*args, **kwargs)
    moved = torch.empty(constant.shape, dtype=dtype or constant.dtype, device=device)
    return _copy(moved, constant)


def _literal(make: Function, *args: Any, device: torch.device, **kwargs: Any) -> Any:
    tensor = make(*args, **kwargs)
    return substitute(Tensor.to, (tensor,), {})(tensor, device)
