"""Fetched samples on their way from one worker to the one that collates them."""

import io
import operator
import pickle
import weakref
from collections.abc import Sequence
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


def dump(piece: Piece) -> list[Any]:
    """A pickle of the piece, and then its large arrays. It takes the samples out of `piece`.

    Samples are left out if a copy would not do for `collate_fn`: when they cannot be pickled, or
    when they hold an object that compares by identity and that something else keeps alive.
    """
    file, arrays = io.BytesIO(), list[Any]()
    try:
        watched = _Pickler(file, arrays).dump_watching(piece)
        piece.fetched = None
        if all(reference() is None for reference in watched):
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

    def __init__(self, file: io.BytesIO, arrays: list[Any]) -> None:
        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _OUT_OF_BAND_BYTES:
                arrays.append(raw)
            return raw.nbytes < _OUT_OF_BAND_BYTES

        super().__init__(file, 5, buffer_callback=is_in_band)
        self._watched: list[weakref.ref[Any]] = []

    def dump_watching(self, piece: Piece) -> list[weakref.ref[Any]]:
        self.dump((piece.fetched and _fields_of(piece.fetched), piece.failure))
        return self._watched

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if isinstance(obj, torch.Tensor):
            if tensors.is_dense(obj) and not (obj.requires_grad or vars(obj)):
                return _reduce_dense(obj)
            if kind is not torch.Tensor and obj.is_cpu and not pickles_itself(kind):
                return tensor_parts.parts(obj)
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


def _reduce_dense(tensor: torch.Tensor) -> Any:
    """Keeps the order of the strides, as of an image whose channels are last in memory."""
    if not tensor.is_contiguous():
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        back = [order.index(axis) for axis in range(tensor.ndim)]
        return torch.permute, (tensor.permute(order).contiguous(), back)
    try:
        return torch.from_numpy, (tensor.numpy(),)
    except (TypeError, RuntimeError):  # NumPy has no such dtype, or the sign is lazy
        data = tensor.resolve_conj().resolve_neg().flatten().view(torch.uint8).numpy()
        return _from_bytes, (data, tensor.dtype, tuple(tensor.shape))


def _from_bytes(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)
