"""The checksum of a state, which stays the same from process to process."""

import array
import contextlib
import json
import zlib
from typing import Any

import numpy as np
import torch

_SCALARS = frozenset({int, float, bool, str, type(None)})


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
