"""The checksum of a sampler's keys, which stays the same from process to process."""

import array
import dataclasses
import re
import zlib
from collections.abc import Mapping, Set
from typing import Any

_SCALARS = frozenset({int, float, bool, str, type(None)})
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def checksum_of(indices: Any, previous: int, as_version_1: bool = False) -> int:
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
