"""Fetched samples on their way from one worker to the one that collates them."""

import io
import itertools
import operator
import pickle
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from types import FunctionType
from typing import Any

import numpy as np
import torch

from pinlane.arrays import tensor_parts, tensors
from pinlane.loader.delivery.packing import pickles_itself
from pinlane.loader.fetch.samples import Fetched
from pinlane.processes.exceptions import Failure
from pinlane.system.sizes import KIB

_OUT_OF_BAND_BYTES = 16 * KIB  # a smaller array is cheaper to copy than to write by itself
_fields_of = operator.attrgetter(*(field.name for field in fields(Fetched)))  # pickle faster


@dataclass(slots=True)
class Piece:
    """The outcome of one ticket. With neither samples nor a failure, it must be fetched again."""

    fetched: Fetched | None = None
    failure: Failure | None = None


def dump(piece: Piece, may_be_changed: bool) -> list[Any]:
    """A pickle of the piece, and then its large arrays. It takes the samples out of `piece`.

    Samples are left out if a copy would not do for `collate_fn`: when they cannot be pickled, or
    when they hold an object that compares by identity and that something else keeps alive.
    If `collate_fn` may change them, arrays that share memory are such a case too, and the other
    arrays will own their memory, so that they can be resized.
    """
    file, arrays = io.BytesIO(), list[Any]()
    try:
        watched, overlap = _Pickler(file, arrays, may_be_changed).dump_watching(piece)
        piece.fetched = None
        if not overlap and all(reference() is None for reference in watched):
            return [file.getvalue(), *arrays]
    except Exception:  # the collating worker fetches them itself, so nothing is lost
        piece.fetched = None
    return [pickle.dumps((None, piece.failure))]


def load(parts: Sequence[Any]) -> Piece:
    """The piece that `dump` took apart. Its large arrays are views of `parts`."""
    try:
        fetched, failure = pickle.loads(parts[0], buffers=parts[1:])
    except Exception:  # as above
        return Piece()
    return Piece(fetched and Fetched(*fetched), failure)


class _Pickler(pickle.Pickler):
    """Pickles only a tensor's own items, and notes the objects whose identity may matter."""

    def __init__(self, file: io.BytesIO, arrays: list[Any], may_be_changed: bool) -> None:
        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _OUT_OF_BAND_BYTES:
                arrays.append(raw)
            return raw.nbytes < _OUT_OF_BAND_BYTES

        super().__init__(file, 5, buffer_callback=is_in_band)
        self._watched: list[weakref.ref[Any]] = []
        self._may_be_changed = may_be_changed
        self._ranges: list[tuple[int, int]] = []

    def dump_watching(self, piece: Piece) -> tuple[list[weakref.ref[Any]], bool]:
        """Returns those objects, and whether arrays that may be changed share memory."""
        self.dump((piece.fetched and _fields_of(piece.fetched), piece.failure))
        neighbours = itertools.pairwise(sorted(self._ranges))
        return self._watched, any(first[1] > second[0] for first, second in neighbours)

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if isinstance(obj, torch.Tensor):
            if tensors.is_dense(obj) and not (obj.requires_grad or vars(obj)):
                if self._may_be_changed and obj.numel():
                    strides = [stride * obj.itemsize for stride in obj.stride()]
                    self._ranges.append(
                        _byte_range(obj.data_ptr(), obj.shape, strides, obj.itemsize)
                    )
                return _reduce_dense(obj, self._may_be_changed)
            if kind is not torch.Tensor and obj.is_cpu and not pickles_itself(kind):
                return tensor_parts.parts(obj)
        elif kind is np.ndarray:
            if self._may_be_changed and obj.size:
                self._ranges.append(
                    _byte_range(obj.ctypes.data, obj.shape, obj.strides, obj.itemsize)
                )
                if (
                    obj.flags.owndata
                    and obj.flags.writeable
                    and len(parts := obj.__reduce_ex__(5)) == 2
                ):
                    return _owned_array, parts
        elif kind is np.memmap:  # its own pickle would not be out of band
            return np.ndarray.view, (obj.view(np.ndarray), np.memmap)
        elif (
            kind.__eq__ is object.__eq__
            and kind.__reduce__ is object.__reduce__
            and kind.__reduce_ex__ is object.__reduce_ex__
            and not isinstance(obj, type | FunctionType)
        ):
            self._watched.append(weakref.ref(obj))  # raises for a bare `object()`
        return NotImplemented


def _reduce_dense(tensor: torch.Tensor, owned: bool) -> Any:
    """Keeps the order of the strides, as of an image whose channels are last in memory."""
    back = None
    if not tensor.is_contiguous():
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        back = [order.index(axis) for axis in range(tensor.ndim)]
        tensor = tensor.permute(order).contiguous()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
    return _tensor, (pickle.PickleBuffer(data), tensor.dtype, tuple(tensor.shape), back, owned)


def _tensor(
    data: Any, dtype: torch.dtype, shape: tuple[int, ...], order: list[int] | None, owned: bool
) -> torch.Tensor:
    flat = torch.frombuffer(data, dtype=dtype) if len(data) else torch.empty(0, dtype=dtype)
    tensor = flat.view(shape) if order is None else flat.view(shape).permute(order)
    return tensor.clone() if owned else tensor


def _owned_array(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return rebuild(*arguments).copy(order="K")


def _byte_range(address: int, shape: Any, strides: Any, itemsize: int) -> tuple[int, int]:
    """Where the items of an array that is not empty begin and end. Strides are in bytes."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return address + below, address + above + itemsize
