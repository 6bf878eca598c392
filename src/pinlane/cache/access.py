"""One fetcher's use of the cache: which one is current, and how it has done."""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from pinlane.cache import values
from pinlane.cache.settings import CacheSettings
from pinlane.cache.store import Entry
from pinlane.system import forks
from pinlane.system.sizes import format_size

CacheReport = tuple[int, int, int, tuple[str, ...]]
"""The hits and misses since the last report, the bytes in use, and warnings for the user."""

MISSING: Any = object()


class CacheAccess:
    """Looks entries up and counts the outcomes. Safe on any thread."""

    def __init__(self, settings: CacheSettings, concurrent: bool = False) -> None:
        self.store = settings.open()
        self.concurrent = concurrent
        """Whether several samples are fetched at once in this process."""
        self._folder = settings.folder
        self._lock = threading.Lock()
        self._hits = 0
        self._misses = 0
        self._warnings: dict[str, None] = {}

    def find(self, key: bytes) -> Entry | None:
        """Look a key up, and count a hit or a miss."""
        entry = self.store.find(key)
        self.count(hit=entry is not None)
        return entry

    def count(self, hit: bool) -> None:
        with self._lock:
            self._hits += hit
            self._misses += not hit

    def get(self, key: bytes) -> Any:
        """Return a new copy of the object that was put under this key, or MISSING."""
        entry = self.find(key)
        return MISSING if entry is None else values.unpack(self.store.read(entry))

    def get_or_make(self, key: bytes, make: Callable[[], Any]) -> Any:
        """Return the object under this key. On a miss, make it, and keep it unless it is None."""
        if (value := self.get(key)) is MISSING and (value := make()) is not None:
            self.store.add(key, values.pack(value))
        return value

    def warn(self, message: str) -> None:
        """Have the training process warn of this, once."""
        with self._lock:
            self._warnings[message] = None

    def report(self) -> CacheReport:
        """Return the counts since the last call."""
        if code := self.store.write_error:
            self.warn(
                f"The cache takes no more entries, because writing to {self._folder or 'memory'} "
                f"failed ({os.strerror(code)}). What it holds is still used. Make room for "
                f"{format_size(self.store.limit)} there, or ask for a smaller cache."
            )
        with self._lock:
            report = (self._hits, self._misses, self.store.used_bytes, tuple(self._warnings))
            self._hits = self._misses = 0
        return report


in_this_context = ContextVar[CacheAccess | None]("pinlane_cache", default=None)
in_this_process: list[CacheAccess] = []
"""An item for each fetch that is running."""


def current() -> CacheAccess | None:
    """The cache of the fetch that the caller is part of, or None."""
    access = in_this_context.get()
    if access is None and forks.is_worker:
        # Every thread of a worker is the dataset's, such as those of a pool in `__getitems__`.
        return next(iter(in_this_process[-1:]), None)
    return access


@forks.in_child
def _leave_fetches_to_the_parent() -> None:
    in_this_context.set(None)
    in_this_process.clear()
