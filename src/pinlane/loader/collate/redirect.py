"""Inside a custom `collate_fn`, let torch's large joins write straight into the slot."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pinlane.arrays import tensors
from pinlane.loader.collate.default import LARGE_BYTES, Allocate, all_alike
from pinlane.system import torch_private


class Joins(TorchFunctionMode):
    """Anything unusual in a call, errors included, is left to torch's own function."""

    def __init__(self, allocate: Allocate) -> None:
        super().__init__()
        self.calls = 0
        self._allocate = allocate
        self._joins: dict[Any, Callable[..., torch.Tensor | None]] = {
            torch.stack: self._stack,
            torch.cat: self._cat,
            torch.concat: self._cat,
            torch_private.pad_sequence: self._pad,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        kwargs = kwargs or {}
        join = self._joins.get(func)
        if join is not None and args and kwargs.keys() <= {"dim"} and _plain(args[0]):
            try:
                result = join(*args, **kwargs)
            except (TypeError, IndexError, RuntimeError):
                result = None
            if result is not None:
                return result
        return func(*args, **kwargs)

    def _stack(self, parts: Any, dim: int = 0) -> torch.Tensor | None:
        shape = list(parts[0].shape)
        if not all(part.is_contiguous() for part in parts):
            return None
        shape.insert(range(len(shape) + 1)[dim], len(parts))
        return torch.stack(parts, dim, out=self._allocate(tuple(shape), parts[0].dtype))

    def _cat(self, parts: Any, dim: int = 0) -> torch.Tensor | None:
        shape = list(parts[0].shape)
        # From four dimensions on, the inputs' strides may choose a channels-last result.
        if len(shape) > 3 and not all(part.is_contiguous() for part in parts):
            return None
        if any(part.ndim != len(shape) for part in parts):
            return None
        shape[dim] = sum(part.shape[dim] for part in parts)
        return torch.cat(parts, dim, out=self._allocate(tuple(shape), parts[0].dtype))

    def _pad(
        self, parts: Any, batch_first: bool = False, value: float = 0.0, side: str = "right"
    ) -> torch.Tensor | None:
        first, longest = parts[0], max(part.shape[0] for part in parts)
        if not batch_first or side not in ("left", "right"):
            return None
        if any(part.shape[1:] != first.shape[1:] for part in parts):
            return None
        if sum(part.nbytes for part in parts) < LARGE_BYTES * len(parts):
            return None  # torch's loop over short rows beats ours
        batch = self._allocate((len(parts), longest, *first.shape[1:]), first.dtype)
        for row, part in zip(batch.unbind(), parts, strict=True):
            gap = longest - len(part)
            if side == "right":
                data, padding = row.split_with_sizes((len(part), gap))
            else:
                padding, data = row.split_with_sizes((gap, len(part)))
            data.copy_(part)
            padding.fill_(float(value))
        return batch


def _plain(parts: Any) -> bool:
    return (
        type(parts) in (list, tuple)
        and len(parts) > 0
        and type(parts[0]) is torch.Tensor
        and all_alike(parts)
        and all(map(tensors.is_dense, parts))
        and sum(part.nbytes for part in parts) >= 8 * LARGE_BYTES
        and not torch.is_autocast_enabled("cpu")
    )
