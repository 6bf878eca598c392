"""The items of one batch as bytes, field by field. The bytes are the same in every process.

A whole field is read in a few calls, since a Python call for each item would slow every stream.
"""

import contextlib
import dataclasses
import itertools
import marshal
import zlib
from array import array
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch

Column = tuple[str, Sequence[Any], bytes]
"""A field's name, its value in each item, and equally many bytes for each of those."""

_SCALARS = frozenset({int, float, str, bool, type(None)})
_MOST_PARTS = 32  # of a longer list of objects, only this many are read
_SMALL = 1024
_SAMPLED = 256  # of an array or a list that is not small, only this many numbers are read


def columns(values: Sequence[Any], name: str = "item", depth: int = 4) -> list[Column]:
    """Return the fields of these items. It never raises: the stream must not fail for it."""
    kind = type(values[0])
    if len(set(map(type, values))) == 1:
        try:
            if (data := _at_once(values, kind)) is not None:
                return [(name, values, data)]
            if depth and (parts := _parts(values, kind)) is not None:
                return [c for key, part in parts for c in columns(part, name + key, depth - 1)]
        except Exception:  # such as tensors of different shapes
            pass
    return [(name, values, array("q", [_checksum(value, depth) for value in values]).tobytes())]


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


def _parts(values: Sequence[Any], kind: type) -> list[tuple[str, Sequence[Any]]] | None:
    """Split containers of one type. None if they are leaves, or sequences of unequal lengths."""
    first = values[0]
    if issubclass(kind, list | tuple):
        if len(set(map(len, values))) > 1 or _is_plain_list(first):
            return None
        places = range(0, len(first), len(first) // _MOST_PARTS + 1)
        return [(f"[{place}]", [value[place] for value in values]) for place in places]
    if kind is dict and len(set(map(len, values))) == 1:
        with contextlib.suppress(KeyError):  # most often all have the same keys
            return [(_named("[{!r}]", key), list(map(itemgetter(key), values))) for key in first]
    if issubclass(kind, Mapping):
        label = "[{!r}]"
    elif hasattr(first, "__dict__") and (
        dataclasses.is_dataclass(kind) or kind.__repr__ is object.__repr__
    ):
        label = ".{}"
        values = list(map(vars, values))
    else:
        return None
    keys = dict.fromkeys(itertools.chain.from_iterable(values))
    return [(_named(label, key), [value.get(key) for value in values]) for key in keys]


def _named(label: str, key: Any) -> str:
    return label.format(key) if type(key) in _SCALARS else "[...]"


def _is_plain_list(value: Any) -> bool:
    """Whether it is a row of numbers or words, and not a record with a few fields."""
    longest = 4 if isinstance(value, list) else _MOST_PARTS
    return isinstance(value, list | tuple) and len(value) > longest and type(value[0]) in _SCALARS


def _checksum(value: Any, depth: int) -> int:
    """Return the checksum of one value, or 0 if it cannot be read."""
    try:
        if isinstance(value, bytes | bytearray):
            return zlib.crc32(value)
        if value is None or isinstance(value, int | float | str):
            return zlib.crc32(ascii(value).encode())
        if _is_plain_list(value):
            return zlib.crc32(marshal.dumps(list(value[:: _step(len(value))]), 2))
        if isinstance(value, torch.Tensor):
            value = _as_array(value) if value.is_cpu else None
        elif hasattr(value, "getpixel"):  # a Pillow image
            value = np.asarray(value.resize((16, 16), 0))
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            flat = value.ravel() if value.flags.c_contiguous else value.flat
            return zlib.crc32(flat[:: _step(value.size)].tobytes())
        parts = _parts([value], type(value)) if depth else None
        found = [column for key, part in parts or () for column in columns(part, key, depth - 1)]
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
