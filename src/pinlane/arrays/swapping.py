"""Gives tensors other memory, on any device, while they stay the same Python objects."""

import contextlib
from collections.abc import Sequence

import torch

from pinlane.arrays import leaves, tensors
from pinlane.errors import PinlaneError
from pinlane.system import torch_private


def swap_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Give each tensor the data beside it: all of them, or after an error none."""
    pairs = [(tensor, data) for tensor, data in pairs if not _is_same(tensor, data)]
    with torch.inference_mode(False), torch.no_grad():
        before = [leaves.bare(tensor) for tensor, _ in pairs]
        # A tensor cannot be swapped while it is another's gradient.
        gradients = [(t, t.grad) for t, _ in pairs if t.is_leaf and t.grad is not None]
        begun = 0
        try:
            for tensor, _ in gradients:
                tensor.grad = None
            for tensor, data in pairs:
                _swap(tensor, data)
                begun += 1
        except BaseException:
            for (tensor, _), data in zip(pairs[: begun + 1], before, strict=False):
                if not _is_same(tensor, data):
                    with contextlib.suppress(PinlaneError):  # the one that has just been refused
                        _swap(tensor, data)
            raise
        finally:
            for tensor, gradient in gradients:
                tensor.grad = gradient


def _is_same(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    with torch_private.no_subclass_functions():
        return tensors.is_strided(tensor) and tensor.untyped_storage() is data.untyped_storage()


def _swap(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Setting `.data` is the gentler way, but torch allows it only between its built-in devices."""
    settable = not tensors.is_wrapper(tensor) and torch_private.can_set_data(tensor, data)
    if not settable or torch_private.is_view(tensor):  # a view would keep its base's memory
        try:
            return _swap_contents(tensor, data)
        except RuntimeError as error:
            if not settable:
                raise PinlaneError(
                    f"Cannot move a tensor of shape {tuple(tensor.shape)} in place while a view, "
                    f"a graph or a weak reference holds it. Drop that first. torch says: {error}"
                ) from error
    tensor.data = data


def _swap_contents(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if tensors.is_wrapper(tensor):
        other = data.detach().requires_grad_(tensor.requires_grad)
    else:
        other = torch_private.make_subclass(type(tensor), data, tensor.requires_grad)
    if tensor.is_leaf and tensor.requires_grad:
        other.grad_dtype = tensor.grad_dtype
    for name, value in vars(tensor).items():
        vars(other).setdefault(name, value)
    torch.utils.swap_tensors(tensor, other)
    torch_private.reattach_hooks(tensor)
