"""The options `cache=` and `cache_dir=`, and opening the store that they describe."""

import os
import tempfile
import threading
import uuid
import weakref
from dataclasses import dataclass, field
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any

import psutil

from pinlane.cache import ranks
from pinlane.cache.store import Store, index_bytes
from pinlane.system import forks, installed, limits
from pinlane.system.mappings import shared_file
from pinlane.system.sizes import KIB, format_size, parse_limit

_PROGRAM = uuid.uuid4().hex
_SMALLEST = 64 * KIB
_SHARE_OF_FREE_MEMORY = 0.9  # the program itself has yet to grow


@dataclass(frozen=True)
class CacheSettings:
    """Names a cache. All loaders of a job on one host that have equal settings share one.

    Sent to a worker process, it brings the store along. Unpickled anywhere else, such as on
    another host, it opens a store there, which its other copies on that host share.
    """

    limit: int
    folder: str | None = None
    job: str | None = field(default=None, compare=False, repr=False)
    """Set by pickling, so that a program's remote workers on one host find each other."""

    @classmethod
    def parse(cls, cache: Any, cache_dir: Any) -> "CacheSettings | None":
        """Check a loader's two options. Returns None if it has no cache."""
        if cache is None:
            if cache_dir is not None:
                raise ValueError("cache_dir needs a size too, such as cache='100GiB'.")
            return None
        try:
            limit = parse_limit(cache, "cache")
        except (TypeError, ValueError):
            limit = None
        if limit is None or not _SMALLEST <= limit < 2**62:
            raise ValueError(
                f"cache must be a size such as '8GiB', or a number of bytes, from 64 KiB up; "
                f"got {cache!r}"
            )
        if not installed.POSIX:
            raise ValueError("cache= does not work on Windows. Leave it out, or use WSL.")
        if cache_dir is None:
            return cls(limit)
        if not isinstance(cache_dir, str | os.PathLike) or not os.fspath(cache_dir):
            raise ValueError(f"cache_dir must be the path of a folder; got {cache_dir!r}")
        return cls(limit, os.path.realpath(os.fsdecode(cache_dir)))

    def open(self) -> Store:
        """Return this process's store, which is made or joined on first use.

        Call it before starting workers, and keep the result for as long as the entries matter.

        Raises:
            ValueError: If the size does not fit in memory, or the folder cannot be written.
        """
        global _latest
        with _lock:
            if (store := _stores.get(self)) is None:
                _latest = None  # free its memory first, unless a loader still uses it
                store = self._adopt(
                    ranks.share(self.job or ranks.job_name(), repr(self), self._create)
                )
            _latest = store
            return store

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:
            return CacheSettings, (
                self.limit,
                self.folder,
                self.job or ranks.job_name() or _PROGRAM,
            )
        handles = [reduction.DupFd(descriptor) for descriptor in self.open().descriptors]
        return _attach, (self.limit, self.folder, handles)

    def _adopt(self, descriptors: list[int]) -> Store:
        index, data = descriptors
        store = _stores[self] = Store(index, data, self.limit, self._is_in_memory())
        return store

    def _create(self) -> list[int]:
        self.check_memory()
        data = shared_file() if self.folder is None else self._file_in_folder()
        index = shared_file()
        for descriptor in (index, data):
            os.fchmod(descriptor, 0o600)
        os.ftruncate(index, index_bytes(self.limit))
        if self.folder is None:
            os.ftruncate(data, self.limit)  # takes no memory; huge pages must lie inside the file
        return [index, data]

    def _file_in_folder(self) -> int:
        try:
            with tempfile.TemporaryFile(dir=self.folder, prefix="pinlane-") as file:
                return os.dup(file.fileno())
        except OSError as error:
            raise ValueError(
                f"Cannot make a file in cache_dir={self.folder!r} ({error.strerror}). "
                "Name a folder that exists and that you may write to, on a local disk."
            ) from None

    def _is_in_memory(self) -> bool:
        """A folder such as /dev/shm is memory too."""
        if self.folder is None:
            return True
        kinds = {part.mountpoint: part.fstype for part in psutil.disk_partitions(all=True)}
        above = map(str, (self.folder, *Path(self.folder).parents))
        return next((kinds[path] for path in above if path in kinds), "") in ("tmpfs", "ramfs")

    def check_memory(self) -> None:
        """Raise ValueError if a new store of this size would not fit in memory."""
        if not self._is_in_memory():
            return
        free, total = limits.host_memory()
        promised = sum(s.limit - s.used_bytes for s in _stores.values() if s.in_memory)
        room = max(int(free * _SHARE_OF_FREE_MEMORY) - promised, 0)
        if self.limit > room:
            others = f", and other loaders' caches may take {format_size(promised)} more"
            raise ValueError(
                f"A cache of {format_size(self.limit)} does not fit in memory: this machine or "
                f"container has {format_size(free)} free of {format_size(total)}"
                f"{others if promised else ''}. Ask for at most {format_size(room)}, or put the "
                "cache on a local disk with cache_dir."
            )


_stores = weakref.WeakValueDictionary[CacheSettings, Store]()
_latest: Store | None = None
"""Kept without a loader, for programs that make a new loader for each epoch."""
_lock = threading.RLock()


def _attach(limit: int, folder: str | None, handles: list[Any]) -> CacheSettings:
    global _latest
    settings = CacheSettings(limit, folder)
    _latest = settings._adopt([handle.detach() for handle in handles])
    return settings


@forks.in_child
def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()
