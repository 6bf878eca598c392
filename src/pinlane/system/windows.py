"""Locking memory on Windows, through kernel32."""

import ctypes
import threading
from ctypes import byref, c_size_t, c_void_p
from functools import cache
from typing import Any

from pinlane.errors import OutOfPinnedMemoryError
from pinlane.system import limits
from pinlane.system.sizes import MIB, format_size

_THIS_PROCESS = c_void_p(-1)
_WORKING_SET_QUOTA = 1453
_NO_MEMORY = (8, 1450, _WORKING_SET_QUOTA, 1455)  # also: no memory, resources or page file

_growing = threading.RLock()
_ctypes: Any = ctypes  # only Windows has the names that we use


def lock(address: int, nbytes: int) -> None:
    """Lock pages in RAM. They must fit the minimum working set, which is raised when needed."""
    pages = c_void_p(address), c_size_t(nbytes)
    with _growing:
        code = _call("VirtualLock", *pages)
        if code == _WORKING_SET_QUOTA:
            code = _grow_working_set(nbytes + MIB) or _call("VirtualLock", *pages)
    if code in _NO_MEMORY:
        raise OutOfPinnedMemoryError(
            f"The system refused to lock {format_size(nbytes)} (Windows error {code}). Keep less "
            f"pinned, or {limits.how_to_lock_more()}."
        )
    if code:
        raise OSError(f"VirtualLock of {format_size(nbytes)} failed with Windows error {code}")


def unlock(address: int, nbytes: int) -> None:
    _call("VirtualUnlock", c_void_p(address), c_size_t(nbytes))


def _grow_working_set(nbytes: int) -> int:
    least = c_size_t()
    most = c_size_t()
    return _call("GetProcessWorkingSetSize", _THIS_PROCESS, byref(least), byref(most)) or _call(
        "SetProcessWorkingSetSize",
        _THIS_PROCESS,
        c_size_t(least.value + nbytes),
        c_size_t(most.value + nbytes),
    )


def _call(function: str, *arguments: object) -> int:
    """Call kernel32, and return its error code or 0."""
    return 0 if getattr(_kernel32(), function)(*arguments) else int(_ctypes.get_last_error())


@cache
def _kernel32() -> Any:
    return _ctypes.WinDLL("kernel32", use_last_error=True)
