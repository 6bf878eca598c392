"""`module.to(...)` on a fake device, in a way that can be undone.

torch's own conversion drops the real weights for good, and unties shared ones.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from pinlane.compute.fake.redirect import Function


class Moves:
    """The original tensors of the modules that were converted, so that they can be put back."""

    def __init__(self) -> None:
        self._originals: dict[tuple[int, str], tuple[Module, Tensor]] = {}
        # Each source is held with its result, so that its id stays its own.
        self._converted: dict[int, tuple[Tensor, Tensor]] = {}
        self._conversion: Function | None = None

    def convert(self, module: Module, conversion: Function) -> None:
        """Replace the module's own tensors, leaving the old ones as they are."""
        if conversion is not self._conversion:  # a new call of `to`, with ties of its own to keep
            self._conversion = conversion
            self._converted = {}
        options: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
        for name, tensor in [*module.named_parameters(**options), *module.named_buffers(**options)]:
            if id(tensor) not in self._converted:
                self._converted[id(tensor)] = tensor, _convert(module, tensor, conversion)
            self._originals.setdefault((id(module), name), (module, tensor))
            setattr(module, name, self._converted[id(tensor)][1])

    def undo(self) -> None:
        for (_, name), (module, tensor) in self._originals.items():
            setattr(module, name, tensor)


def _convert(module: Module, tensor: Tensor, conversion: Function) -> Tensor:
    with torch.no_grad():
        result: Tensor = conversion(tensor)
    if result is tensor or not isinstance(tensor, Parameter):
        return result
    # TorchScript reads its weights in C++, where nothing could refuse their gradients.
    return Parameter(
        result, tensor.requires_grad and not isinstance(module, torch.jit.ScriptModule)
    )
