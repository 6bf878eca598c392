"""The items of one batch as bytes, field by field. The bytes are the same in every process.

A whole field is read in a few calls, since a Python call for each item would slow every stream.
"""

import datetime
import decimal
import enum
import marshal
import types
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from pinlane.loader.contents.walk import attributes

Column = tuple[str, Sequence[Any], bytes]
"""A field's name, its value in each item, and equally many bytes for each of those."""

_SCALARS = frozenset({int, float, str, bool, type(None)})
_TEXTS = (int, float, str, datetime.date, datetime.time, decimal.Decimal, enum.Enum, PurePath)
_LEAVES = (*_TEXTS, torch.Tensor, np.ndarray, np.generic, type, types.ModuleType)
_MOST_FIELDS = 128  # an item may refer to a whole vocabulary, or to its dataset
_MOST_PARTS = 32  # of a longer list of objects, only this many are read
_SMALL = 1024
_SAMPLED = 256  # of an array or a list that is not small, only this many numbers are read


def columns(values: Sequence[Any]) -> list[Column]:
    """Return the fields of these items. It never raises: the stream must not fail for it."""
    found: list[Column] = []
    _add(found, values, "item", 4, _MOST_FIELDS)
    return found


def _add(found: list[Column], values: Sequence[Any], name: str, depth: int, most: int) -> None:
    """Add these values' fields to `found`, until that has `most` of them."""
    kind = type(values[0])
    if len(set(map(type, values))) == 1:
        try:
            if (data := _at_once(values, kind)) is not None:
                found.append((name, values, data))
                return
            if depth and _add_parts(found, values, name, depth, most):
                return
        except Exception:  # such as tensors of different shapes
            pass
    found.append((name, values, array("q", map(_checksum, values, repeat(depth))).tobytes()))


def _add_parts(
    found: list[Column], values: Sequence[Any], name: str, depth: int, most: int
) -> bool:
    """Add the fields of containers of one type. Returns whether they had any."""
    before = len(found)
    for key, part in _parts(values):
        _add(found, part, name + key, depth - 1, most)
        if len(found) >= most:
            break
    return len(found) > before


def _at_once(values: Sequence[Any], kind: type) -> bytes | None:
    """Return the bytes of numbers, texts or small arrays. None for all else."""
    if kind is int or kind is bool:
        return array("q", values).tobytes()
    if kind is float:
        return array("d", values).tobytes()
    if kind is str:
        return array("q", map(zlib.crc32, map(str.encode, values))).tobytes()
    first = values[0]
    if kind is torch.Tensor and first.is_cpu and first.numel() <= _SMALL:
        return _as_array(torch.stack(list(values))).tobytes()
    if issubclass(kind, np.number) or (kind is np.ndarray and first.size <= _SMALL):
        stacked = np.array(values)
        return None if stacked.dtype.hasobject else stacked.tobytes()
    return None


def _parts(values: Sequence[Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    """Split containers of one type. Leaves, and sequences of unequal lengths, have no parts."""
    first = values[0]
    label = "[{!r}]"
    if isinstance(first, list | tuple):
        if len(set(map(len, values))) == 1 and not _is_plain_list(first):
            for place in range(0, len(first), len(first) // _MOST_PARTS + 1):
                yield f"[{place}]", [value[place] for value in values]
        return
    if type(first) is not dict and not isinstance(first, Mapping):
        if isinstance(first, _LEAVES) or hasattr(first, "getpixel"):
            return
        label = ".{}"
        values = list(map(attributes, values))
    keys = (
        values[0] if len(values[0]) > _MOST_FIELDS else dict.fromkeys(chain.from_iterable(values))
    )
    for key in islice(keys, _MOST_FIELDS):
        name = label.format(key) if type(key) in _SCALARS else "[...]"
        yield name, [value.get(key) for value in values]


def _is_plain_list(value: Any) -> bool:
    """Whether it is a row of numbers or words, and not a record with a few fields."""
    longest = 4 if isinstance(value, list) else _MOST_PARTS
    return isinstance(value, list | tuple) and len(value) > longest and type(value[0]) in _SCALARS


def _checksum(value: Any, depth: int) -> int:
    """Return the checksum of one value, or 0 if it cannot be read."""
    try:
        if isinstance(value, bytes | bytearray):
            return zlib.crc32(value)
        if value is None or isinstance(value, _TEXTS):
            return zlib.crc32(str(value).encode("utf-8", "surrogatepass"))
        if _is_plain_list(value):
            return zlib.crc32(marshal.dumps(list(value[:: _step(len(value))]), 2))
        if isinstance(value, torch.Tensor):
            value = _as_array(value) if value.is_cpu else None
        elif hasattr(value, "getpixel"):  # a Pillow image
            value = np.asarray(value.resize((16, 16), 0))
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            flat = value.ravel() if value.flags.c_contiguous else value.flat
            return zlib.crc32(flat[:: _step(value.size)].tobytes())
        found: list[Column] = []
        if depth:
            _add_parts(found, [value], "", depth, _MOST_PARTS)
        return zlib.crc32(b"".join([data for _, _, data in found]))
    except Exception:  # such as a sparse tensor
        return 0


def _step(size: int) -> int:
    """Return an odd step, so that an image is not read along one of its edges."""
    return 1 if size <= _SMALL else size // _SAMPLED | 1


def _as_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.detach().view(torch.int16)
    return tensor.numpy(force=True)
