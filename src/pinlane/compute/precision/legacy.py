"""Keep `torch.export` working inside a scope, and explain the states in which it cannot.

Export saves and restores cuDNN's settings with `set_flags`, as `cudnn.flags()` does. That function
resets the "cuda" layer unasked, and writes "no tf32" as "inherit", even under a layer of tf32.
Either leaves the legacy flag at odds with the operators, and the next read of it raises.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pinlane.compute.precision import state
from pinlane.compute.precision.layers import Layers, cudnn_conflict, matmul_conflict
from pinlane.errors import PinlaneError
from pinlane.system import torch_private

_PRECISION_POSITION = 5  # of `_fp32_precision` among the parameters of `set_flags`


class LegacyFlagError(PinlaneError, RuntimeError):
    """Something read a legacy flag that cannot express the precision of the scope."""


@contextmanager
def explaining(layers: Layers) -> Iterator[None]:
    """Replace torch's complaint about mixing two APIs, which the user has not done."""
    try:
        yield
    except RuntimeError as error:
        reason = cudnn_conflict(layers) if "cuDNN" in str(error) else matmul_conflict(layers)
        if reason and "legacy and new APIs" in str(error):
            raise LegacyFlagError(reason) from error
        raise


@contextmanager
def corrected_set_flags(repair: Callable[[], None]) -> Iterator[None]:
    """Replace cuDNN's `set_flags` with one that keeps the legacy flag and the operators in step.

    `repair` runs when the call is refused: export has by then changed other backends.
    """
    module: Any = torch.backends.cudnn.m  # type: ignore[attr-defined]
    original = module.set_flags

    def set_flags(*args: Any, **kwargs: Any) -> Any:
        if reason := cudnn_conflict(state.read().layers):
            repair()
            raise LegacyFlagError(reason)
        if len(args) <= _PRECISION_POSITION:
            kwargs.setdefault(torch_private.PRECISION_KEYWORD, None)
        previous = original(*args, **kwargs)
        state.align_cudnn()
        return previous

    module.set_flags = set_flags
    try:
        yield
    finally:
        module.set_flags = original
