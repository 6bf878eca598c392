"""A function mode that decides where requests for an accelerator go."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pinlane.system import torch_private

CPU = torch.device("cpu")
DEVICE_TYPES = ("cuda", "xpu", "mps")

Function = Callable[..., Any]

_MOVES: dict[Function, str] = {Tensor.cuda: "cuda", Tensor.xpu: "xpu"}


def parse_device(device: torch.device | str) -> torch.device:
    """The device with its index, which is 0 where none is given."""
    advice = f"use one of: {', '.join(DEVICE_TYPES)}, with or without an index as in 'cuda:1'"
    try:
        parsed = torch.device(device) if isinstance(device, str | torch.device) else CPU
    except RuntimeError:
        parsed = CPU
    if parsed.type not in DEVICE_TYPES:
        raise ValueError(f"cannot fake device {device!r}; {advice}")
    return torch.device(parsed.type, parsed.index or 0)


def on_accelerator(value: Any) -> bool:
    """Whether this is a device of a type that can be faked, or a tensor on one."""
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and device.type in DEVICE_TYPES


class Redirect(torch.overrides.TorchFunctionMode):
    """Runs code that names an accelerator on the CPU. A subclass may choose another place."""

    def place(self, device: torch.device | int) -> torch.device:
        """Where tensors go that were asked for on this accelerator, or at this bare index."""
        return CPU

    def call(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is Tensor.pin_memory:
            return args[0].clone()
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _MOVES:
            args, kwargs = _as_to(_MOVES[func], *args, **kwargs)
            func = Tensor.to
        position = 1 if func is Tensor.to else 0 if func is torch_private.parse_to else len(args)
        if position < len(args):
            args = (*args[:position], self._placed(args[position]), *args[position + 1 :])
        if "device" in kwargs:
            kwargs["device"] = self._placed(kwargs["device"])
        return self.call(func, tuple(args), kwargs)

    def _placed(self, value: Any) -> Any:
        if type(value) is int:
            return self.place(value)
        if isinstance(value, str | torch.device) and torch.device(value).type in DEVICE_TYPES:
            return self.place(torch.device(value))
        return value


def _as_to(
    kind: str,
    tensor: Tensor,
    device: torch.device | str | int | None = None,
    non_blocking: bool = False,
    **options: Any,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of `tensor.cuda(...)` as those of `tensor.to(...)`."""
    if device is None:
        device = tensor.device if tensor.device.type == kind else kind
    elif isinstance(device, int):
        device = torch.device(kind, device)
    return (tensor, device), {"non_blocking": non_blocking, **options}
