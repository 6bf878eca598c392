"""torch's default collation, stacking into memory of our choice."""

import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import has_torch_function_unary

from pinlane.arrays import tensors
from pinlane.memory.lease import Bytes
from pinlane.system import torch_private
from pinlane.system.sizes import KIB

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]

Sink = Callable[[tuple[int, ...], torch.dtype, int], tuple[Any, Bytes, int, int] | None]
"""Gives room for a contiguous leaf of this shape, dtype and size, if there is any.

It returns `leaf, buffer, offset, address`: what stands for the leaf in the batch, and where its
bytes go. No user code sees `leaf` before the batch is whole, so a worker need not make a tensor.
"""

LARGE_BYTES = 32 * KIB  # below this, copying a leaf again costs less than avoiding the copy
ARRAY_TYPES = frozenset({np.ndarray, np.memmap})

_torch_collate = torch_private.collate_module
_TORCH_MAP = {
    torch.Tensor: _torch_collate.collate_tensor_fn,
    np.ndarray: _torch_collate.collate_numpy_array_fn,
    (np.bool_, np.number, np.object_): _torch_collate.collate_numpy_scalar_fn,
    float: _torch_collate.collate_float_fn,
    int: _torch_collate.collate_int_fn,
    str: _torch_collate.collate_str_fn,
    bytes: _torch_collate.collate_str_fn,
}
_WIDE = 8  # keys
_NUMBERS = {int: ("q", torch.int64), float: ("d", torch.float64)}
_TYPE_DTYPE_GRAD = attrgetter("__class__", "dtype", "requires_grad")


class StackedRows(NamedTuple):
    """Samples that are rows of their batch already, so that stacking them needs no copy."""

    rows: list[Any]
    batch: torch.Tensor
    finish: Callable[[], None] | None = None
    """Call before the rows are read: it fills those that were left until then."""


class Collator:
    """Joins samples into a batch as `default_collate` does, but in memory of the caller's choice.

    It has short cuts for the commonest types. All else, and every error, is left to torch.
    """

    def __init__(
        self, allocate: Allocate | None, sink: Sink | None, in_worker: bool = False
    ) -> None:
        """Leaves go to the `sink` if there is one. Else large ones go to what `allocate` gives."""
        self.allocate = allocate
        self._sink = sink
        self.all_sunk = False
        """Whether every array of the last batch went to the sink."""
        self.stacked: dict[int, StackedRows] = {}
        """The leaves of the batch in hand that were filled row by row, by their first row's id."""
        self._in_worker = in_worker
        # torch's table, unless the user has changed it. In a worker it has a collator's entries,
        # and `import tensordict` adds some for its own classes, which no short cut takes.
        self._unchanged = _TORCH_MAP | {
            kind: function
            for kind, function in _torch_collate.default_collate_fn_map.items()
            if isinstance(getattr(function, "__self__", None), Collator)
            or getattr(kind, "__module__", "").startswith("tensordict.")
        }

    def serve_default_collate(self) -> None:
        """In a worker: run the user's own calls of `default_collate`, which would use /dev/shm."""
        _torch_collate.default_collate_fn_map.update(self._map())

    def is_usual(self) -> bool:
        """False once the user has changed torch's table, or under `torch.set_default_device`."""
        return (
            _torch_collate.default_collate_fn_map == self._unchanged
            and not has_torch_function_unary(0)
        )

    def fill_rows(self) -> None:
        """Complete the samples that are rows of their batch, so that they can be read."""
        for _, _, finish in self.stacked.values():
            if finish is not None:
                finish()

    def collate(self, samples: Any) -> Any:
        """Return the batch of these samples."""
        if self.stacked:
            self.fill_rows()
        self.all_sunk = self.is_usual()
        if self.all_sunk:
            return self._collate(samples)
        return _torch_collate.collate(samples, collate_fn_map=self._map())

    def fits(self, sample: Any) -> bool:
        """Whether torch would stack such samples into a plain, contiguous batch on the CPU."""
        if type(sample) in ARRAY_TYPES:
            return sample.dtype in tensors.TORCH_DTYPES and (
                self._in_worker or sample.flags.c_contiguous
            )
        return (
            tensors.is_dense(sample)
            and not sample.requires_grad
            and (self._in_worker or sample.is_contiguous())
        )

    @property
    def _ours(self) -> dict[Any, Any]:
        """Our entries for torch's table. Storing them would make a cycle that keeps memory."""
        return {torch.Tensor: self._stack_tensors, np.ndarray: self._stack_arrays}

    @property
    def _usual_map(self) -> dict[Any, Any]:
        return self._unchanged | self._ours

    def _map(self) -> dict[Any, Any]:
        """torch's table of functions, with ours wherever the user has put none of their own."""
        ours = self._ours
        return {
            kind: ours.get(kind, function)
            if function in (_TORCH_MAP.get(kind), self._unchanged.get(kind))
            else function
            for kind, function in _torch_collate.default_collate_fn_map.items()
        }

    def _collate(self, samples: Any) -> Any:
        first = samples[0]
        kind = type(first)
        if (sink := self._sink) is not None and not (self.stacked and id(first) in self.stacked):
            leaf = None
            if kind is torch.Tensor:
                leaf = self._sink_tensors(samples, sink)
            elif kind in ARRAY_TYPES:
                leaf = self._sink_arrays(samples, sink)
            elif kind is int or kind is float:
                leaf = _sink_numbers(samples, sink)
            if leaf is not None:
                return leaf
        if kind is str:
            return samples
        if kind is dict and len(first) > 1:
            columns = zip(*map(itemgetter(*first), samples), strict=True)
            if sink is not None and len(first) >= _WIDE:
                return dict(zip(first, self._collate_wide(list(columns), sink), strict=True))
            return dict(zip(first, map(self._collate, map(list, columns)), strict=True))
        if (kind is tuple or kind is list) and len(set(map(len, samples))) == 1:
            return list(map(self._collate, zip(*samples, strict=True)))
        self.all_sunk = False
        if kind is torch.Tensor:  # as torch's table would, without building it
            return self._stack_tensors(samples)
        if (kind is int or kind is float) and (
            leaf := _sink_numbers(samples, _new_tensor)
        ) is not None:
            return leaf  # `torch.tensor` takes several times as long
        return _torch_collate.collate(samples, collate_fn_map=self._usual_map)

    def _collate_wide(self, columns: list[tuple[Any, ...]], sink: Sink) -> list[Any]:
        """Small tensors of one shape and dtype are stacked in one call, whatever their key."""
        groups: dict[Any, list[int]] = {}
        for at, column in enumerate(columns):
            first = column[0]
            if (
                type(first) is torch.Tensor
                and first.layout is torch.strided
                and not first.is_nested
            ):
                groups.setdefault((first.shape, first.dtype), []).append(at)
        leaves: list[Any] = [None] * len(columns)
        for (shape, dtype), group in groups.items():
            shape = (len(columns[0]), *shape)
            nbytes = math.prod(shape) * dtype.itemsize
            if len(group) < 2 or not 0 < nbytes < LARGE_BYTES:
                continue
            try:
                whole = torch.stack(
                    list(itertools.chain.from_iterable([columns[at] for at in group]))
                )
            except (RuntimeError, TypeError):  # stacking key by key will say which
                continue
            # If the whole was not promoted, then neither would any key have been.
            if _is_plain(whole) and whole.dtype is dtype:
                for at, source in zip(
                    group, itertools.count(whole.data_ptr(), nbytes), strict=False
                ):
                    if room := sink(shape, dtype, nbytes):
                        leaves[at] = _fill(room, source, nbytes)
        return [
            self._collate(list(column)) if leaf is None else leaf
            for leaf, column in zip(leaves, columns, strict=True)
        ]

    def _sink_tensors(self, samples: Any, sink: Sink) -> Any:
        """Stack tensors in the sink. Returns None to leave them to torch."""
        first = samples[0]
        if first.layout is not torch.strided or first.is_nested:
            return None
        if (nbytes := first.nbytes * len(samples)) >= LARGE_BYTES:
            shape = (len(samples), *first.shape)
            dtype = first.dtype
            if not (
                self.fits(first) and all_alike(samples) and (room := sink(shape, dtype, nbytes))
            ):
                return None
            leaf, buffer, offset, _ = room
            torch.stack(samples, out=tensors.contiguous(buffer, offset, shape, dtype))
            return leaf
        batch = self._stack(samples)
        if (
            _is_plain(batch)
            and (nbytes := batch.nbytes)
            and (room := sink(batch.shape, batch.dtype, nbytes))
        ):
            return _fill(room, batch.data_ptr(), nbytes)
        self.all_sunk = False
        return batch.contiguous() if self._in_worker else batch

    def _stack(self, samples: Any) -> torch.Tensor:
        """Stack tensors that may differ in dtype.

        torch's workers cast them to the first one's dtype. So do ours, unless that would overflow
        an integer or torch would refuse. Then the batch is promoted, as it is without workers.
        """
        batch = torch.stack(samples)
        dtype = samples[0].dtype
        if batch.dtype is dtype or not (self._in_worker and torch.can_cast(batch.dtype, dtype)):
            return batch
        cast = batch.to(dtype)
        is_inexact = dtype.is_floating_point or dtype.is_complex
        return cast if is_inexact or torch.equal(cast.to(batch.dtype), batch) else batch

    def _sink_arrays(self, samples: Any, sink: Sink) -> Any:
        """Stack NumPy arrays in the sink. Returns None to leave them to torch."""
        first = samples[0]
        count = len(samples)
        if not (first.size and self._arrays_alike(samples)):
            return None
        dtype = first.dtype
        room = sink((count, *first.shape), tensors.TORCH_DTYPES[dtype], count * first.nbytes)
        if room is None:
            return None
        rows = (count * len(first), *first.shape[1:])
        leaf, buffer, offset, _ = room
        np.concatenate(samples, out=np.ndarray(rows, dtype, buffer, offset))
        return leaf

    def _arrays_alike(self, samples: Any) -> bool:
        first = samples[0]
        if not (first.ndim and self.fits(first) and ARRAY_TYPES.issuperset(map(type, samples))):
            return False
        dtype = first.dtype
        shape = first.shape
        return all([sample.dtype is dtype and sample.shape == shape for sample in samples])  # noqa: C419

    def _stack_tensors(self, samples: Any, collate_fn_map: Any = None) -> Any:
        if self.stacked and (batch := self._stacked(samples)) is not None:
            return batch
        first = samples[0]
        if first.is_nested or first.layout is not torch.strided:
            return _torch_collate.collate_tensor_fn(samples)  # raises, in torch's words
        if (
            self.allocate is not None
            and first.nbytes * len(samples) >= LARGE_BYTES
            and self.fits(first)
            and all_alike(samples)
        ):
            return torch.stack(
                samples, out=self.allocate((len(samples), *first.shape), first.dtype)
            )
        batch = self._stack(samples)
        return batch.contiguous() if self._in_worker else batch

    def _stack_arrays(self, samples: Any, collate_fn_map: Any = None) -> Any:
        if self.stacked and (batch := self._stacked(samples)) is not None:
            return batch
        first = samples[0]
        count = len(samples)
        if collate_fn_map != self._usual_map or not self._arrays_alike(samples) or _on_device():
            return _torch_collate.collate_numpy_array_fn(samples, collate_fn_map=collate_fn_map)
        allocate = self.allocate if first.nbytes * count >= LARGE_BYTES else None
        batch = (allocate or on_heap)((count, *first.shape), tensors.TORCH_DTYPES[first.dtype])
        np.concatenate(samples, out=batch.numpy().reshape(count * len(first), *first.shape[1:]))
        return batch

    def _stacked(self, samples: Sequence[Any]) -> torch.Tensor | None:
        """The batch that these samples are the rows of, if `rows.store` has made one."""
        rows, batch, _ = self.stacked.get(id(samples[0]), ((), None, None))
        if batch is None or len(rows) != len(samples) or not all(map(is_, rows, samples)):
            return None
        return batch if len(batch) == len(rows) else batch[: len(rows)]


def _sink_numbers(samples: Any, sink: Sink) -> Any:
    if len(set(map(type, samples))) != 1:
        return None
    code, dtype = _NUMBERS[type(samples[0])]
    try:
        data = struct.pack(f"{len(samples)}{code}", *samples)
    except struct.error:  # too large for 64 bits
        return None
    room = sink((len(samples),), dtype, len(data))
    return _fill(room, data, len(data)) if room else None


def _new_tensor(shape: tuple[int, ...], dtype: torch.dtype, nbytes: int) -> Any:
    """A sink that gives an ordinary tensor, for `_fill`."""
    tensor = torch.empty(shape[0], dtype=dtype)
    return (
        (tensor, None, 0, tensor.data_ptr())
        if tensor.is_cpu and type(tensor) is torch.Tensor
        else None
    )


def _fill(room: tuple[Any, Bytes, int, int], source: int | bytes, nbytes: int) -> Any:
    """Copy a leaf's bytes into the room that a sink gave, and return the leaf."""
    leaf, _, _, address = room
    ctypes.memmove(address, source, nbytes)
    return leaf


def _is_plain(batch: torch.Tensor) -> bool:
    return (
        type(batch) is torch.Tensor
        and batch.is_cpu
        and batch.is_contiguous()
        and not (batch.requires_grad or batch.is_quantized)
    )


def all_alike(samples: Sequence[Any]) -> bool:
    """Whether `out=` is safe: it would cast other dtypes silently, and refuses gradients."""
    try:
        return set(map(_TYPE_DTYPE_GRAD, samples)) == {(torch.Tensor, samples[0].dtype, False)}
    except AttributeError:
        return False


def on_heap(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised tensor in ordinary memory, whatever the default device."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def _on_device() -> bool:
    return has_torch_function_unary(0) and torch.get_default_device().type != "cpu"
