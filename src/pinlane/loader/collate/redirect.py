"""In a worker: let `torch.cat`, `torch.stack` and `pad_sequence` write straight into the slot.

This replaces CPU kernels, which lie below everything that watches or rewrites operations:
autograd, autocast, tracing, compilers, and function and dispatch modes. All of those see the
ordinary call, and the result is an ordinary new tensor. Only its storage cannot be resized.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import has_torch_function_unary

from pinlane.arrays import tensors
from pinlane.loader.collate.default import LARGE_BYTES, all_alike
from pinlane.system import torch_private

AllocateJoin = Callable[[tuple[int, ...], torch.dtype], torch.Tensor | None]


class JoinRedirect:
    """The replacement kernels. Anything unusual in a call, errors included, goes to torch's own."""

    def __init__(self, allocator: Callable[[], AllocateJoin | None]) -> None:
        """`allocator` is asked at each call, and gives None when nothing is to be redirected."""
        self._allocator = allocator
        self._library = torch.library.Library("aten", "IMPL")
        self._replace("cat", "CPU", _cat)  # `stack` calls it too
        # This one is made of other operations, and is taken apart at the level of autograd.
        self._replace("pad_sequence", "AutogradCPU", _pad)

    def _replace(self, name: str, key: str, join: Callable[..., torch.Tensor | None]) -> None:
        original = torch.library.get_kernel(f"aten::{name}", key)
        allocator = self._allocator

        def kernel(keys: Any, parts: list[torch.Tensor], *rest: Any) -> Any:
            if (allocate := allocator()) is not None and _is_ordinary(parts):
                result = join(allocate, parts, *rest)
                if result is not None:
                    return result
            return original.call_boxed(keys, parts, *rest)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(name, kernel, key, with_keyset=True, allow_override=True)


def _is_ordinary(parts: list[torch.Tensor]) -> bool:
    """Whether these are large, plain tensors of one kind, and nothing would see our own calls."""
    return (
        not (has_torch_function_unary(0) or torch_private.dispatch_depth())
        and not torch_private.functorch_is_active()
        and all_alike(parts)
        and all(map(tensors.is_dense, parts))
        and sum(part.nbytes for part in parts) >= 8 * LARGE_BYTES
        and len({part.ndim for part in parts}) == 1
        and parts[0].ndim > 0
    )


def _cat(allocate: AllocateJoin, parts: list[torch.Tensor], dim: int = 0) -> torch.Tensor | None:
    shape = list(parts[0].shape)
    if not -len(shape) <= dim < len(shape):
        return None
    # From four dimensions on, the inputs' strides may choose a channels-last result.
    if len(shape) > 3 and not all(
        part.is_contiguous() and part.stride(1) == math.prod(part.shape[2:]) for part in parts
    ):
        return None
    shape[dim] = sum(part.shape[dim] for part in parts)
    out = allocate(tuple(shape), parts[0].dtype)
    return None if out is None else torch.cat(parts, dim, out=out)


def _pad(
    allocate: AllocateJoin,
    parts: list[torch.Tensor],
    batch_first: bool = False,
    value: float = 0.0,
    side: str = "right",
) -> torch.Tensor | None:
    """Pad as `pad_sequence` does, but write the padding value only where it remains."""
    first = parts[0]
    longest = max(map(len, parts))
    if not batch_first or side not in ("left", "right"):
        return None
    if any(part.shape[1:] != first.shape[1:] for part in parts):
        return None
    if sum(part.nbytes for part in parts) < LARGE_BYTES * len(parts):
        return None  # torch's loop over short rows beats ours
    batch = allocate((len(parts), longest, *first.shape[1:]), first.dtype)
    if batch is not None:
        for at, part in enumerate(parts):
            row = batch[at]
            length = len(part)
            data, gap = (0, length) if side == "right" else (longest - length, 0)
            row.narrow(0, data, length).copy_(part)
            row.narrow(0, gap, longest - length).fill_(value)
    return batch
