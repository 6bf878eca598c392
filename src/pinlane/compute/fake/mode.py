"""The function mode of a fake device: placement, pinning, and a guard in front of autograd.

Autograd asks a tensor's device for its stream at a point where C++ may not throw. A build without
the backend has no answer, and the process aborts. So no call gets that far.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pinlane.compute.fake.methods import substitute
from pinlane.compute.fake.redirect import DEVICE_TYPES, Function, Redirect, on_accelerator
from pinlane.errors import PinlaneError
from pinlane.system import torch_private

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_NOT_DIFFERENTIABLE = ("detach", "detach_", "requires_grad_", "deepcopy", "__get__")


class FakeDeviceError(PinlaneError, RuntimeError):
    """The call needs a real device."""


class FakeDeviceMode(Redirect):
    """Sends accelerator tensors to the fake device, tracks pinning, and refuses autograd."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._trainable: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def place(self, device: torch.device | int) -> torch.device:
        if isinstance(device, int):
            return torch.device(self.device.type, device)
        if device.index is not None:
            return device
        return self.device if device.type == self.device.type else torch.device(device.type, 0)

    def call(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is Tensor.is_pinned:
            return self._is_pinned(args[0])
        if func is Tensor.pin_memory and self._is_pinned(args[0]):
            return args[0]
        if func is Tensor.pin_memory and args[0].device.type != "cpu":
            raise FakeDeviceError(f"cannot pin a tensor on {args[0].device}: only CPU tensors pin")
        with _without_autocast_cache(args, kwargs):
            result = self._guarded(substitute(func, args, kwargs), args, kwargs)
        if func is Tensor.pin_memory or kwargs.get("pin_memory"):
            self._pinned.add(result.untyped_storage())
        for tensor in tensors((args[:1], result)):
            if tensor.requires_grad and on_accelerator(tensor):
                self._trainable[id(tensor)] = tensor
        return result

    def freeze(self) -> None:
        """Make the tensors that outlive this mode safe to use without it."""
        for tensor in list(self._trainable.values()):
            if isinstance(tensor, torch_private.FakeTensor) and tensor.is_leaf:
                tensor.requires_grad_(False)

    def _is_pinned(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._pinned

    def _guarded(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call, unless it would record gradients on the fake device."""
        name = getattr(func, "__name__", str(func)).removeprefix("_fake_")
        if func in _BACKWARD and any(map(on_accelerator, tensors((args, kwargs)))):
            raise needs_no_grad(name)
        if not would_record(args, kwargs):
            return super().call(func, args, kwargs)
        # Only the result tells a question, such as size(), from a step that has a gradient.
        with torch.no_grad():
            result = super().call(func, args, kwargs)
        if name == "__setitem__" or _loses_gradient(name, result, tensors((args, kwargs))):
            raise needs_no_grad(name)
        return result


@contextmanager
def _without_autocast_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Keep weights out of autocast's cache, which casts with gradients on even under no_grad."""
    caches = (
        torch.is_autocast_cache_enabled()
        and any(map(torch.is_autocast_enabled, DEVICE_TYPES))
        and any(tensor.requires_grad for tensor in tensors((args, kwargs)))
    )
    try:
        if caches:
            torch.set_autocast_cache_enabled(False)
        yield
    finally:
        if caches:
            torch.set_autocast_cache_enabled(True)


def tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(nest) if isinstance(leaf, Tensor)]


def would_record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether autograd may meet an accelerator in a call with these arguments."""
    if not torch.is_grad_enabled():
        return False
    leaves = torch_private.tree_leaves((args, kwargs))
    return any(map(on_accelerator, leaves)) and any(map(_requires_grad, tensors(leaves)))


def _requires_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad or torch.func.debug_unwrap(tensor).requires_grad  # vmap hides it


def needs_no_grad(name: str) -> FakeDeviceError:
    """The error for a call that would use autograd on a fake device."""
    return FakeDeviceError(
        f"{name} would use autograd on a fake device, which can abort the process. Run it under "
        "torch.no_grad(), call requires_grad_(False) on the module and its inputs, or use "
        "export_for."
    )


def _loses_gradient(name: str, result: Any, inputs: list[Tensor]) -> bool:
    """Whether a call that ran under no_grad would have had a gradient otherwise."""
    if name in _NOT_DIFFERENTIABLE or name.startswith("new_") or "_like" in name:
        return False
    return any(
        (tensor.is_floating_point() or tensor.is_complex())
        and not any(tensor is source and source.requires_grad for source in inputs)
        for tensor in tensors(result)
    )
