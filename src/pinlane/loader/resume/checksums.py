"""Checksums that stay the same from process to process: of a sampler's keys, and of a state."""

import array
import contextlib
import dataclasses
import json
import re
import zlib
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch

_SCALARS = frozenset({int, float, bool, str, type(None)})
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def of_keys(indices: Any, previous: int, as_version_1: bool = False) -> int:
    """The checksum of an order, with one more batch. Version 1 saw only integers and strings."""
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    keys = indices if type(indices) in (list, tuple, range) else (indices,)
    try:
        return zlib.crc32(array.array("q", keys), previous)
    except (TypeError, OverflowError):
        parts = [part for key in keys for part in (key if type(key) is tuple else (key,))]
    if as_version_1:
        parts = [part for part in parts if type(part) in (int, str)]
    return zlib.crc32(ascii([_plain_key(part, depth=6) for part in parts]).encode(), previous)


def _plain_key(key: Any, depth: int) -> Any:
    """The key as data whose `repr` has no address, and no order that depends on hashing."""
    if type(key) in _SCALARS or type(key) is bytes:
        return key
    if not depth or isinstance(key, type):
        return getattr(key, "__name__", type(key).__name__)
    if hasattr(key, "tolist"):
        return _plain_key(key.tolist(), depth - 1)
    if isinstance(key, Mapping | Set):
        items = key.items() if isinstance(key, Mapping) else key
        return sorted(ascii(_plain_key(item, depth - 1)) for item in items)
    if isinstance(key, list | tuple):
        return [_plain_key(item, depth - 1) for item in key]
    key_type: Any = type(key)
    if dataclasses.is_dataclass(key) or key_type.__repr__ is object.__repr__:
        return _plain_key(object.__getstate__(key), depth - 1)  # its attributes and slots
    return _ADDRESS.sub("", repr(key))


def of_data(value: Any) -> int:
    """The checksum of plain data and arrays. A trip through JSON does not change it."""
    if isinstance(value, str):
        return zlib.crc32(str.encode(value, errors="surrogatepass"), 1)
    if isinstance(value, dict):  # a sum, because JSON's writers may sort the keys
        items = (zlib.crc32(_json_key(key), of_data(item)) for key, item in value.items())
        return zlib.crc32(b"%d" % sum(items), 2)
    if isinstance(value, list | tuple):
        if _SCALARS.issuperset(map(type, value)) or all(map(_is_scalar, value)):
            return zlib.crc32(json.dumps(value).encode(), 3)
        return zlib.crc32(array.array("q", map(of_data, value)), 4)
    if type(value) in _SCALARS:
        return zlib.crc32(repr(value).encode(), 5)
    if _is_scalar(value):  # of a subclass, such as an enum
        return of_data(json.loads(json.dumps(value)))
    return zlib.crc32(_bytes_of(value), 6)


def _bytes_of(value: Any) -> bytes:
    """The content of an array. Other objects have none that is sure to survive pickling."""
    if type(value) is torch.Tensor:
        with contextlib.suppress(RuntimeError, TypeError):  # a layout or dtype that NumPy lacks
            value = value.numpy(force=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return value.tobytes()
    return value if isinstance(value, bytes) else b""


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def _json_key(key: Any) -> bytes:
    if not isinstance(key, str):
        key = json.dumps(key) if _is_scalar(key) else ""
    return str.encode(key, errors="surrogatepass")
