"""An object as bytes: a pickle, with the memory of its arrays and tensors laid out after it.

Arrays come back as views of those bytes, with the strides that they had. Two that overlapped,
such as `tokens[:-1]` and `tokens[1:]`, overlap again. Plain pickle would lose both.
"""

import io
import pickle
import struct
import sys
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pinlane.cache.store import Bytes
from pinlane.system.mappings import bytes_at
from pinlane.system.sizes import ALIGNMENT_BYTES, round_up

_LENGTH = struct.Struct("Q")
_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def pack(value: Any) -> list[bytes | Bytes]:
    """Return the parts of the value's bytes. They are valid only while `value` is unchanged."""
    body = io.BytesIO()
    pickler = _ValuePickler(body)
    pickler.dump(value)
    parts: list[bytes | Bytes] = []
    layouts: list[Any] = [None] * len(pickler.arrays)
    position = 0
    for group in _overlapping(pickler.arrays):
        low, high = _bounds(group)
        if len(group) == 1 and high - low > group[0][1].nbytes:  # such as a crop of a volume
            group = [(group[0][0], group[0][1].copy(order="K"))]
            low, high = _bounds(group)
        for number, array in group:
            offset = position + array.ctypes.data - low
            layouts[number] = (array.shape, array.dtype, offset, array.strides)
        padding = -(high - low) % ALIGNMENT_BYTES
        parts += [np.asarray(_Span(group, low, high)), bytes(padding)]
        position += high - low + padding
    head = pickle.dumps((layouts, body.getvalue()), 5)
    head = _LENGTH.pack(len(head)) + head
    return [head + bytes(-len(head) % ALIGNMENT_BYTES), *parts]


def unpack(data: Bytes) -> Any:
    """Return the value. Its arrays are views of `data`."""
    end = _LENGTH.size + _LENGTH.unpack_from(data.data)[0]
    layouts, body = pickle.loads(data.data[_LENGTH.size : end])
    start = round_up(end, ALIGNMENT_BYTES)
    arrays = [
        np.ndarray(shape, dtype, data, start + offset, strides)
        for shape, dtype, offset, strides in layouts
    ]
    return _ValueUnpickler(io.BytesIO(body), arrays).load()


_Group = list[tuple[int, Any]]  # arrays, each with its number


def _overlapping(arrays: list[Any]) -> list[_Group]:
    groups: list[_Group] = []
    end = 0
    for number, array in sorted(enumerate(arrays), key=lambda item: byte_bounds(item[1])):
        low, high = byte_bounds(array)
        if low >= end:
            groups.append([])
        groups[-1].append((number, array))
        end = max(end, high)
    return groups


def _bounds(group: _Group) -> tuple[int, int]:
    lows, highs = zip(*(byte_bounds(array) for _, array in group), strict=True)
    return min(lows), max(highs)


class _Span:
    """The bytes between two addresses, with the arrays that keep them alive."""

    def __init__(self, group: _Group, low: int, high: int) -> None:
        self._group = group
        self.__array_interface__ = bytes_at(low, high - low).__array_interface__


def _array(number: int) -> Any:
    """Marks an array's place in the pickle. `_ValueUnpickler` calls its own list instead."""
    raise pickle.UnpicklingError("Only unpack() can read this pickle.")


def _tensor(array: Any, dtype: str) -> Any:
    import torch

    return torch.from_numpy(array).view(getattr(torch, dtype))


def as_array(tensor: Any) -> Any:
    """An ordinary CPU tensor's memory as an array of integers. None for any other object."""
    torch = sys.modules.get("torch")
    if torch is None or type(tensor) is not torch.Tensor or vars(tensor):
        return None
    if tensor.requires_grad or tensor.is_quantized or tensor.element_size() not in _INTEGERS:
        return None
    try:
        return tensor.view(getattr(torch, _INTEGERS[tensor.element_size()])).numpy()
    except (RuntimeError, TypeError):  # sparse, nested, conjugated, or on a device
        return None


class _ValuePickler(pickle.Pickler):
    """Leaves plain arrays out, and lists them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.arrays: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and obj.nbytes and not obj.dtype.hasobject:
            self.arrays.append(obj)
            return _array, (len(self.arrays) - 1,)
        if (array := as_array(obj)) is not None and array.size:
            return _tensor, (array, str(obj.dtype).removeprefix("torch."))
        return NotImplemented


class _ValueUnpickler(pickle.Unpickler):
    """Puts the arrays back."""

    def __init__(self, file: io.BytesIO, arrays: list[Any]) -> None:
        super().__init__(file)
        self._arrays = arrays

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _array.__name__):
            return self._arrays.__getitem__
        return super().find_class(module, name)
