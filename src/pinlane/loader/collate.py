"""torch's default collation, stacking into memory of our choice."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter, is_, itemgetter
from typing import Any

import numpy as np
import torch

from pinlane.arrays import tensors
from pinlane.system import torch_private
from pinlane.system.sizes import KIB

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]

LARGE_BYTES = 32 * KIB  # below this, copying a leaf again costs less than avoiding the copy

_stock = torch_private.collate_module
_STOCK_MAP = {
    torch.Tensor: _stock.collate_tensor_fn,
    np.ndarray: _stock.collate_numpy_array_fn,
    (np.bool_, np.number, np.object_): _stock.collate_numpy_scalar_fn,
    float: _stock.collate_float_fn,
    int: _stock.collate_int_fn,
    str: _stock.collate_str_fn,
    bytes: _stock.collate_str_fn,
}
_TYPE_AND_DTYPE = attrgetter("__class__", "dtype")
_DTYPE_AND_SHAPE = attrgetter("dtype", "shape")
ARRAY_TYPES = frozenset({np.ndarray, np.memmap})


class Collator:
    """Gives what `default_collate` gives with no workers, where it promotes mixed dtypes."""

    def __init__(self, allocate: Allocate, in_worker: bool) -> None:
        self.allocate: Allocate | None = allocate
        self.stacked: dict[int, tuple[list[Any], torch.Tensor]] = {}
        """Rows that lie in their batch already, and that batch, by the id of the first row."""
        self._in_worker = in_worker
        self._ours = {torch.Tensor: self.stack_tensors, np.ndarray: self.stack_arrays}
        self._usual_map = _STOCK_MAP | self._ours
        self._unchanged = self._usual_map if in_worker else _STOCK_MAP

    def take_over(self) -> None:
        """In a worker, serve a `default_collate` that the user calls: it would use /dev/shm."""
        _stock.default_collate_fn_map.update(self._map())

    def is_usual(self) -> bool:
        """Whether the user has left torch's table of collate functions alone."""
        return bool(_stock.default_collate_fn_map == self._unchanged)

    def collate(self, samples: Any) -> Any:
        if self.is_usual():
            return self._collate(samples)
        return _stock.collate(samples, collate_fn_map=self._map())

    def _map(self) -> dict[Any, Any]:
        return {
            kind: self._ours.get(kind, function) if function is _STOCK_MAP.get(kind) else function
            for kind, function in _stock.default_collate_fn_map.items()
        }

    def _collate(self, samples: Any) -> Any:
        """Short cuts for the commonest types. All else, and every error, is left to torch."""
        first = samples[0]
        kind = type(first)
        if kind is torch.Tensor:
            return self.stack_tensors(samples)
        if kind is np.ndarray:
            return self.stack_arrays(samples)
        if kind is dict and len(first) > 1:
            columns = zip(*map(itemgetter(*first), samples), strict=True)
            return dict(zip(first, map(self._collate, map(list, columns)), strict=True))
        if (kind is tuple or kind is list) and len(set(map(len, samples))) == 1:
            return list(map(self._collate, zip(*samples, strict=True)))
        if (kind is int or kind is float) and len(set(map(type, samples))) == 1 and _on_cpu():
            try:
                return torch.from_numpy(np.array(samples, np.int64 if kind is int else np.float64))
            except OverflowError:
                pass
        return _stock.collate(samples, collate_fn_map=self._usual_map)

    def stack_tensors(self, samples: Any, collate_fn_map: Any = None) -> Any:
        if self.stacked and (batch := self._stacked(samples)) is not None:
            return batch
        first = samples[0]
        if first.is_nested or first.layout is not torch.strided:
            return _stock.collate_tensor_fn(samples)  # raises, in torch's words
        if (
            self.allocate is not None
            and first.nbytes * len(samples) >= LARGE_BYTES
            and self.fits(first)
            and all_alike(samples, first)
        ):
            return torch.stack(
                samples, out=self.allocate((len(samples), *first.shape), first.dtype)
            )
        batch = torch.stack(samples)
        return batch.contiguous() if self._in_worker else batch

    def stack_arrays(self, samples: Sequence[Any], collate_fn_map: Any = None) -> Any:
        if self.stacked and (batch := self._stacked(samples)) is not None:
            return batch
        first = samples[0]
        if not (
            self.fits(first)
            and first.ndim
            and ARRAY_TYPES.issuperset(map(type, samples))
            and len(set(map(_DTYPE_AND_SHAPE, samples))) == 1
        ):
            return _stock.collate_numpy_array_fn(
                samples, collate_fn_map=collate_fn_map or self._usual_map
            )
        if collate_fn_map and collate_fn_map.get(torch.Tensor) != self.stack_tensors:
            return _stock.collate_numpy_array_fn(samples, collate_fn_map=collate_fn_map)
        shape, dtype = (len(samples), *first.shape), tensors.TORCH_DTYPES[first.dtype]
        large = first.nbytes * len(samples) >= LARGE_BYTES
        batch = (self.allocate if large and self.allocate else on_heap)(shape, dtype)
        rows = (math.prod(shape[:2]), *shape[2:])
        np.concatenate(samples, out=batch.numpy().reshape(rows))
        return batch

    def fits(self, sample: Any) -> bool:
        """Whether stock would stack such samples into a plain, contiguous batch on the CPU."""
        if type(sample) in ARRAY_TYPES:
            return (
                sample.dtype in tensors.TORCH_DTYPES
                and (self._in_worker or sample.flags.c_contiguous)
                and _on_cpu()
            )
        return (
            tensors.is_dense(sample)
            and not sample.requires_grad
            and (self._in_worker or sample.is_contiguous())
        )

    def _stacked(self, samples: Sequence[Any]) -> torch.Tensor | None:
        rows, batch = self.stacked.get(id(samples[0]), ((), None))
        if batch is None or len(rows) != len(samples) or not all(map(is_, rows, samples)):
            return None
        return batch if len(batch) == len(rows) else batch[: len(rows)]


def all_alike(samples: Sequence[Any], first: torch.Tensor) -> bool:
    """Whether `out=` is safe: it would cast other dtypes silently, and refuses gradients."""
    try:
        kinds = set(map(_TYPE_AND_DTYPE, samples))
    except AttributeError:
        return False
    return kinds == {(torch.Tensor, first.dtype)} and not any(s.requires_grad for s in samples)


def on_heap(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _on_cpu() -> bool:
    """False under `torch.set_default_device`, which redirects what stock makes of numbers."""
    return not torch.overrides.has_torch_function_unary(0)
