"""A table from keys to bytes that many processes share. Entries are added, and never changed.

It is two nameless files. The data file holds the entries one after another. The index holds a
few counters, and for each hash bucket the position of its newest entry, which points to the one
before it. A writer writes a whole entry and only then stores its position in the bucket, in one
aligned word. So readers need no lock, and a writer that is killed leaves only unused space.
Writers exclude each other with record locks, which the system releases when a process dies.

LMDB would need named files, which outlive a killed job, and cannot be used across a fork.
"""

import contextlib
import mmap
import os
import struct
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinlane.system import forks, installed
from pinlane.system.finalizers import Finalizer
from pinlane.system.mappings import Mapping, byte_interface, libc
from pinlane.system.sizes import ALIGNMENT_BYTES, KIB, MIB, round_up

if installed.POSIX:
    import fcntl

_HEADER = struct.Struct("16sQQ32x")  # the key, the bucket's previous entry, the value's size
_END, _ERRNO, _FIRST_BUCKET = range(3)  # words of the index
_HUGE_PAGE = 2 * MIB
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_MAP_FROM_BYTES = 128 * KIB  # a smaller value is quicker to copy than to map
_MOST_MAPPINGS = 8192  # Linux allows a process 65,530, and each view takes up to three

Bytes = NDArray[np.uint8]


class Entry(NamedTuple):
    """Where a value lies in the data file."""

    offset: int
    nbytes: int


def index_bytes(limit: int) -> int:
    """The size of the index of a store that may take `limit` bytes in all."""
    return round_up(min(limit // 256, 128 * MIB), mmap.PAGESIZE)


class Store:
    """One process's access to the two files. It owns their descriptors. Safe on any thread."""

    def __init__(self, index: int, data: int, limit: int, in_memory: bool) -> None:
        self.descriptors = (index, data)
        self.limit = limit
        self.in_memory = in_memory
        self._closers = [Finalizer(os.close, descriptor) for descriptor in self.descriptors]
        self._index = index
        self._data = data
        self._capacity = (limit - index_bytes(limit)) // mmap.PAGESIZE * mmap.PAGESIZE
        self._words = np.asarray(Mapping(index_bytes(limit), index, populate=False)).data.cast("Q")
        self._huge_page_tries = 16 if in_memory and sys.platform == "linux" else 0

    @property
    def used_bytes(self) -> int:
        """The space that entries take."""
        return self._words[_END]

    @property
    def write_error(self) -> int:
        """The errno of a failed write, in any process, after which nothing is admitted; or 0."""
        return self._words[_ERRNO]

    def has_room(self, nbytes: int) -> bool:
        """Whether a value of this size would be admitted now."""
        return not self.write_error and self.used_bytes + _HEADER.size + nbytes <= self._capacity

    def find(self, key: bytes) -> Entry | None:
        """Return the entry for a key of 16 bytes, or None."""
        offset = self._words[self._bucket(key)]
        while offset:
            header = os.pread(self._data, _HEADER.size, offset - _HEADER.size)
            found, previous, nbytes = _HEADER.unpack(header)
            if found == key:
                return Entry(offset, nbytes)
            offset = previous
        return None

    def read(self, entry: Entry) -> Bytes:
        """Return the value in memory that is the caller's own: an edit does not reach the entry."""
        if entry.nbytes >= _MAP_FROM_BYTES and len(_mapped) < _MOST_MAPPINGS:
            with contextlib.suppress(OSError):  # out of address space, so copy instead
                return np.asarray(_View(self._data, *entry, mmap.MAP_PRIVATE))
        value = np.empty(entry.nbytes, np.uint8)
        done = 0
        while done < entry.nbytes:
            count = os.preadv(self._data, [value.data[done:]], entry.offset + done)
            if not count:
                raise OSError("The file of pinlane's cache has been cut short.")
            done += count
        return value

    def add(self, key: bytes, parts: Sequence[bytes | Bytes]) -> Entry | None:
        """Store the parts as one value. Returns None if there is no room or the key is busy."""
        nbytes = sum(map(len, parts))
        if not self.has_room(nbytes):
            return None
        bucket = self._bucket(key)
        with _writing:
            try:
                if not self._try_lock(bucket):  # most likely, another is adding this very value
                    return None
                return self.find(key) or self._append(bucket, key, parts, nbytes)
            except OSError as error:
                self._words[_ERRNO] = error.errno or 1
                return None
            finally:
                fcntl.lockf(self._index, fcntl.LOCK_UN)

    def _bucket(self, key: bytes) -> int:
        return _FIRST_BUCKET + int.from_bytes(key[:8]) % (len(self._words) - _FIRST_BUCKET)

    def _try_lock(self, word: int) -> bool:
        try:
            fcntl.lockf(self._index, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, word)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _append(
        self, bucket: int, key: bytes, parts: Sequence[bytes | Bytes], nbytes: int
    ) -> Entry | None:
        fcntl.lockf(self._index, fcntl.LOCK_EX, 1, _END)
        if not self.has_room(nbytes):
            return None
        start = self.used_bytes
        end = self._words[_END] = round_up(start + _HEADER.size + nbytes, ALIGNMENT_BYTES)
        fcntl.lockf(self._index, fcntl.LOCK_UN, 1, _END)
        self._make_huge_pages(start, end)
        position = start
        for part in (_HEADER.pack(key, self._words[bucket], nbytes), *parts):
            rest = memoryview(part)  # type: ignore[arg-type]
            while rest:
                count = os.pwrite(self._data, rest, position)
                position += count
                rest = rest[count:]
        self._words[bucket] = start + _HEADER.size
        return Entry(start + _HEADER.size, nbytes)

    def _make_huge_pages(self, start: int, end: int) -> None:
        """Ask for a huge page wherever one would begin in this range, which is ours to write.

        Writing and mapping a photograph then take a quarter of the time that its hundreds of
        small pages would. Linux before 6.1 refuses, and so may one whose memory is fragmented.
        """
        last = min(end, self._capacity - _HUGE_PAGE + 1)
        for offset in range(round_up(start, _HUGE_PAGE), last, _HUGE_PAGE):
            if self._huge_page_tries and self.limit >= 16 * _HUGE_PAGE:
                os.pwrite(self._data, b"\0", offset)  # an empty range is refused
                with contextlib.suppress(OSError):
                    view = _View(self._data, offset, _HUGE_PAGE, mmap.MAP_SHARED)
                    failed = libc.madvise(view.address, _HUGE_PAGE, _MADV_COLLAPSE)
                    self._huge_page_tries = self._huge_page_tries - 1 if failed else 16


_mapped: set[int] = set()
"""The addresses of the live views."""


class _View(Finalizer):
    """Part of a file, mapped so that the file's huge pages stay huge. NumPy reads it as bytes."""

    def __init__(self, descriptor: int, offset: int, nbytes: int, flags: int) -> None:
        inset = offset % _HUGE_PAGE
        length = round_up(inset + nbytes, _HUGE_PAGE)
        # The address must be aligned too, so take more addresses than are needed.
        area = libc.mmap(None, length + _HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
        if area == -1:
            raise OSError
        super().__init__(libc.munmap, area, length + _HUGE_PAGE)
        start = round_up(area, _HUGE_PAGE)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if libc.mmap(start, length, access, flags | _MAP_FIXED, descriptor, offset - inset) == -1:
            raise OSError
        self.address = start + inset
        self.__array_interface__: Any = byte_interface(self.address, nbytes)
        self._counted = Finalizer(_mapped.discard, area)
        _mapped.add(area)


# Record locks belong to a process, so they do not keep its own threads apart.
_writing = threading.Lock()


@forks.in_child
def _renew_lock() -> None:
    global _writing
    _writing = threading.Lock()
