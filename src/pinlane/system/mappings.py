"""Memory mappings and page locks, through libc.

Python's `mmap` object keeps a duplicate of its descriptor, so a thousand kept batches would cost
a thousand descriptors. These mappings keep none, except on Windows, which has no such libc.
"""

import atexit
import contextlib
import ctypes
import errno
import mmap
import os
import tempfile
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinlane.errors import OutOfPinnedMemoryError
from pinlane.system import descriptors, installed, limits, windows
from pinlane.system.finalizers import Finalizer
from pinlane.system.ranges import Ranges
from pinlane.system.sizes import MIB, format_size
from pinlane.system.weak_set import ThreadSafeWeakSet

PAGE_BYTES = mmap.PAGESIZE
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def _load_libc() -> Any:
    """The C library, with the functions that we call declared. None on Windows."""
    try:
        libc = ctypes.CDLL(None, use_errno=True)
    except (TypeError, OSError):
        return None
    pages = (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = (*pages, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.munmap.argtypes = libc.mlock.argtypes = libc.munlock.argtypes = pages
    libc.madvise.argtypes = (*pages, ctypes.c_int)
    return libc


libc = _load_libc()
# From libc, since builds of Python for old systems, conda's among them, lack `os.memfd_create`.
_memfd_create = getattr(libc, "memfd_create", None)
_MFD_CLOEXEC = 1


class Mapping(Finalizer):
    """Mapped bytes, unmapped when this object dies. NumPy reads it as an array of uint8."""

    def __init__(self, nbytes: int, descriptor: int | None = None, populate: bool = True) -> None:
        try:
            if installed.POSIX:
                address = _map(nbytes, descriptor, populate)
                super().__init__(libc.munmap, address, nbytes)
            else:
                self._memory = mmap.mmap(-1 if descriptor is None else descriptor, nbytes)
                address = np.frombuffer(self._memory, np.uint8).ctypes.data
                super().__init__(self._memory.close)
        except OSError as error:
            raise OutOfPinnedMemoryError(
                f"The system refused to map {format_size(nbytes)} ({error.strerror}). Keep fewer "
                f"batches{', or raise `ulimit -v` or vm.max_map_count' if installed.POSIX else ''}."
            ) from None
        self.address: int = address
        self.nbytes = nbytes
        self.__array_interface__ = byte_interface(address, nbytes)
        live.add(self)
        if descriptor is None and hasattr(mmap, "MADV_HUGEPAGE"):
            libc.madvise(address, nbytes, mmap.MADV_HUGEPAGE)  # locks up to ten times faster


def _map(nbytes: int, descriptor: int | None, populate: bool) -> int:
    if descriptor is None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        descriptor = -1
    else:
        flags = mmap.MAP_SHARED | (getattr(mmap, "MAP_POPULATE", 0) if populate else 0)
    address: int = libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if address == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return address


live = ThreadSafeWeakSet[Mapping]()
"""All mappings of this process."""


@atexit.register
def _stay_mapped() -> None:
    """Keep all mappings at exit: a device may still be reading, and the system frees them."""
    for mapping in live:
        del mapping.__del__


def byte_interface(address: int, nbytes: int) -> dict[str, object]:
    """The `__array_interface__` of writable bytes at an address."""
    return {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}


def bytes_at(address: int, nbytes: int) -> NDArray[np.uint8]:
    """Return a uint8 array over an address range. The caller must keep that memory alive."""
    return np.asarray(types.SimpleNamespace(__array_interface__=byte_interface(address, nbytes)))


def shared_file() -> int:
    """Open a nameless file in memory. It needs no /dev/shm, and goes with its last user."""
    descriptors.reserve_standard()
    if _memfd_create is not None:
        if (descriptor := _memfd_create(b"pinlane", _MFD_CLOEXEC)) >= 0:
            return int(descriptor)
        if (code := ctypes.get_errno()) not in (errno.EPERM, errno.ENOSYS):  # as sandboxes refuse
            raise OSError(code, f"Cannot make shared memory: {os.strerror(code)}")
    with tempfile.TemporaryFile(prefix="pinlane-") as file:
        return os.dup(file.fileno())


def shared_ranges() -> Ranges:
    """The addresses that a forked child shares with this process. Only Linux tells them."""
    return _ranges(lambda permissions, is_file: permissions.endswith(b"s"))


def private_file_ranges() -> Ranges:
    """The addresses at which a write copies a page of a file. Only Linux tells them."""
    return _ranges(lambda permissions, is_file: is_file and permissions[1::2] == b"wp")


def _ranges(is_wanted: Callable[[bytes, bool], bool]) -> Ranges:
    found = Ranges()
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for addresses, permissions, _, _, inode, *_ in map(bytes.split, maps):
            if is_wanted(permissions, inode != b"0"):
                start, end = (int(part, 16) for part in addresses.split(b"-"))
                found.add(start, end - start)
    return found


def grow_file(descriptor: int, nbytes: int) -> None:
    """Make the file at least this long."""
    if os.fstat(descriptor).st_size < nbytes:
        os.ftruncate(descriptor, nbytes)


def lock(address: int, nbytes: int) -> None:
    """Lock pages in RAM, or raise an error that names the limit."""
    if libc is None:
        return windows.lock(address, nbytes)
    if libc.mlock(address, nbytes) == 0:
        return
    code = ctypes.get_errno()
    if code not in (errno.ENOMEM, errno.EAGAIN, errno.EPERM):
        raise OSError(code, f"mlock of {format_size(nbytes)} failed: {os.strerror(code)}")
    limit = limits.memlock_limit()
    allowed = "" if limit is None else f"; this process may lock {format_size(limit)} in all"
    raise OutOfPinnedMemoryError(
        f"The system refused to lock {format_size(nbytes)} ({os.strerror(code)}){allowed}. "
        f"Keep less pinned, or {limits.how_to_lock_more()}."
    )


def unlock(address: int, nbytes: int) -> None:
    (windows.unlock if libc is None else libc.munlock)(address, nbytes)


def keep_freed_memory() -> None:
    """Stop glibc from unmapping each batch's samples only to fault them in again for the next."""
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if hasattr(libc, "gnu_get_libc_version") and not tuned:
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)  # the most it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * MIB)
