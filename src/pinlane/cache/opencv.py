"""Serving `cv2.imread` and `cv2.imdecode` from the cache, under a hash of the encoded bytes."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from pinlane.cache import values
from pinlane.cache.access import MISSING, current
from pinlane.cache.keys import digest, file_identity


def hooks(cv2: Any) -> list[tuple[Any, str, Callable[[Any], Any]]]:
    """What to replace during a fetch: an owner, a name, and what makes the replacement."""
    if not hasattr(cv2, "imdecode") or not hasattr(cv2, "imread"):  # it is still being imported
        return []
    return [(cv2, "imread", _wrap_imread), (cv2, "imdecode", _wrap_imdecode)]


def _flags(more: tuple[Any, ...], named: dict[str, Any]) -> bytes | None:
    """The arguments after the first as a key. None if there are others than `flags`."""
    given = [*more, *named.values()]
    if len(given) > 1 or named.keys() - {"flags"} or any(type(each) is not int for each in given):
        return None
    return repr(given).encode()


def _read(path: Any) -> bytes | None:
    """The bytes of an ordinary file, or None. Reading a pipe would take them from OpenCV."""
    try:
        if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
            return None
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return None


@functools.cache
def _wrap_imread(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def imread(*given: Any, **named: Any) -> Any:
        access = current()
        flags = _flags(given[1:], named)
        if access is None or not given or flags is None or (data := _read(given[0])) is None:
            return original(*given, **named)
        key = digest(b"cv2.imread", flags, data)
        if (image := access.get(key)) is MISSING:
            # `imdecode` treats damaged files otherwise, so OpenCV must read the file itself.
            # Its result is kept only if the file has stayed the same.
            before = file_identity(given[0])
            image = original(*given, **named)
            fits = image is not None and access.store.has_room(image.nbytes)
            if fits and _read(given[0]) == data and file_identity(given[0]) == before:
                access.store.add(key, values.pack(image))
        return image

    return imread


@functools.cache
def _wrap_imdecode(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def imdecode(*given: Any, **named: Any) -> Any:
        access = current()
        flags = _flags(given[1:], named)
        data = given[0] if given else None
        is_plain = isinstance(data, np.ndarray) and data.dtype == np.uint8
        if access is None or flags is None or not is_plain or not given[0].flags.c_contiguous:
            return original(*given, **named)
        key = digest(b"cv2.imdecode", flags, repr(given[0].shape).encode(), given[0].data)
        return access.get_or_make(key, lambda: original(*given, **named))

    return imdecode
