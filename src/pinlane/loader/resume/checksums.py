"""The checksum of a state, which stays the same from process to process."""

import array
import contextlib
import functools
import json
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_NUMBERS = frozenset({int, float, bool, type(None)})
_SCALARS = frozenset({int, float, bool, str, type(None)})
_PLAIN_IN_JSON = frozenset({int, str, type(None)})
_MOST_DEPTH = 100
_MOST_REPEATED = 1_000_000


def refuse_bombs(state: Mapping[str, Any]) -> None:
    """Raise ValueError if a state that is small in memory would be huge once written out.

    Pickle keeps a list that is in many places only once, and a tensor may repeat one value.
    """
    sizes: dict[int, int] = {}
    distinct = 0

    def size(value: Any, depth: int) -> int:
        nonlocal distinct
        if id(value) in sizes:
            return sizes[id(value)]
        if depth > _MOST_DEPTH:  # also where it holds itself
            raise RecursionError
        own = whole = 1
        if isinstance(value, str | bytes):
            own = whole = 1 + len(value) // 256
        elif isinstance(value, torch.Tensor) and value.layout is torch.strided:
            own = 1 + value.untyped_storage().nbytes() // 256
            whole = 1 + value.nbytes // 256
        elif isinstance(value, np.ndarray):
            whole = 1 + value.nbytes // 256
            own = 1 if 0 in value.strides else whole
        elif isinstance(value, dict | list | tuple | set | frozenset | deque):
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            own = 1 + len(parts)
            whole = own + sum(size(p, depth + 1) for p in parts if type(p) not in _NUMBERS)
        distinct += own
        sizes[id(value)] = whole
        return whole

    for name, value in state.items():
        try:
            is_bomb = size(value, 0) > 8 * distinct + _MOST_REPEATED
        except RecursionError:
            is_bomb = True
        if is_bomb:
            raise ValueError(
                f"This loader state is damaged or was edited, in {name!r}: it is nested more than "
                f"{_MOST_DEPTH} deep, or repeats more than {_MOST_REPEATED:,} shared items. Use "
                "another checkpoint, or start the epoch afresh without the state."
            )


def of_data(value: Any, version: int = 3) -> int:
    """The checksum of plain data and arrays. A trip through JSON does not change it."""
    if value is None or type(value) is int or type(value) is bool:
        return zlib.crc32(repr(value).encode(), 5)
    if isinstance(value, str):
        return zlib.crc32(str.encode(value, "utf-8", "surrogatepass"), 1)
    if isinstance(value, dict):  # a sum, because JSON's writers may sort the keys
        items = [zlib.crc32(_json_key(key), of_data(item, version)) for key, item in value.items()]
        if not value and version > 2:  # in version 2 it had the checksum of the text "3"
            return zlib.crc32(b"{}", 2)
        return zlib.crc32(b"%d" % sum(items), 2)
    if isinstance(value, list | tuple):
        if _PLAIN_IN_JSON.issuperset(map(type, value)):  # as `json.dumps` writes it, but sooner
            parts = [_plain_in_json(item) for item in value]
            return zlib.crc32(f"[{', '.join(parts)}]".encode(), 3)
        if all(map(_is_scalar, value)):
            return zlib.crc32(json.dumps(value).encode(), 3)
        return zlib.crc32(array.array("q", [of_data(item, version) for item in value]), 4)
    if type(value) in _SCALARS:
        return zlib.crc32(repr(value).encode(), 5)
    if _is_scalar(value):  # of a subclass, such as an enum
        return of_data(json.loads(json.dumps(value)), version)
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


def _plain_in_json(value: int | str | None) -> str:
    if not isinstance(value, str):
        return "null" if value is None else repr(value)
    return _quoted(value) if len(value) < 8192 else json.dumps(value)


@functools.lru_cache(16)  # a generator's state is in each state of an epoch
def _quoted(text: str) -> str:
    return json.dumps(text)


def _json_key(key: Any) -> bytes:
    if not isinstance(key, str):
        key = json.dumps(key) if _is_scalar(key) else ""
    return str.encode(key, "utf-8", "surrogatepass")
