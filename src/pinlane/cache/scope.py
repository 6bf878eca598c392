"""Turning the cache on for the length of a fetch.

Pillow's and OpenCV's decoders are replaced only while some fetch runs. Even then the
replacements pass every call on unchanged, unless it comes from that fetch.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from pinlane.cache import opencv, pillow
from pinlane.cache.access import CacheAccess, in_this_context, in_this_process
from pinlane.system import forks

_NO_CACHE = contextlib.nullcontext()
_lock = threading.RLock()
_placed: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the original and its replacement


def serving(access: CacheAccess | None) -> contextlib.AbstractContextManager[None]:
    """Inside this block, decoded images and `cached` results go through the cache, if any."""
    return _NO_CACHE if access is None else _serving(access)


@contextlib.contextmanager
def _serving(access: CacheAccess) -> Iterator[None]:
    before = in_this_context.get()
    try:
        with _lock:
            in_this_process.append(access)
            _place(pillow.hooks(access))
            if "cv2" in sys.modules:
                _place(opencv.hooks(sys.modules["cv2"]))
        in_this_context.set(access)
        yield
    finally:
        in_this_context.set(before)
        with _lock:
            if access in in_this_process:  # not so in a child that the dataset has forked
                in_this_process.remove(access)
            if not in_this_process:
                _remove_all()


def _place(hooks: list[tuple[Any, str, Callable[[Any], Any]]]) -> None:
    for owner, name, wrap in hooks:
        if (owner, name) not in _placed:
            original = getattr(owner, name)
            replacement = wrap(original)
            _placed[owner, name] = (original, replacement)
            setattr(owner, name, replacement)


def _remove_all() -> None:
    for (owner, name), (original, replacement) in list(_placed.items()):
        if getattr(owner, name) is replacement:  # or another library has wrapped it since
            setattr(owner, name, original)
        del _placed[owner, name]


@forks.in_child
def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _remove_all()
