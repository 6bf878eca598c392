"""Private CPU copies of a module and its inputs, so that tracing and checking change neither."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from pinlane.compute.fake.redirect import CPU
from pinlane.system import torch_private


def copy_module(module: Module) -> Module:
    """A frozen copy with real weights on the CPU. Tied weights stay tied."""
    if not isinstance(module, Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    memo: dict[int, Any] = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not has_values(tensor):
            raise ValueError(
                f"{name} has no values: it is a meta, fake or uninitialised tensor. Load the "
                "weights first, and pass a module that was not moved in an open fake_device block."
            )
        data = copy_tensor(tensor)
        memo[id(tensor)] = Parameter(data, False) if isinstance(tensor, Parameter) else data
    for owner in module.modules():  # a result kept from an earlier call, which deepcopy refuses
        for value in vars(owner).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = copy_tensor(value)
    try:
        return copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"cannot copy {type(module).__name__}, which is how it is left untouched: {error}. "
            "Remove that attribute, or define __deepcopy__."
        ) from error


def copy_inputs(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`args` and `kwargs`, with each tensor replaced by a copy on the CPU."""
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple such as (x,), not {type(args).__name__}")
    return torch_private.tree_map_only(Tensor, copy_tensor, (args, dict(kwargs or {})))  # type: ignore[no-any-return]


def has_values(tensor: Tensor) -> bool:
    """False for fake, meta and uninitialised tensors."""
    fake = isinstance(tensor, torch_private.FakeTensor)
    return not (fake or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta)


def copy_tensor(tensor: Tensor) -> Tensor:
    """A detached copy on the CPU; uninitialised if the tensor has no values."""
    if not has_values(tensor):  # an example input needs none
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    return tensor.detach().to(CPU, copy=True)
