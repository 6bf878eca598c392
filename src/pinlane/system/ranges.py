"""A table of disjoint address ranges."""

import bisect
import threading


class Ranges:
    """A thread-safe set of disjoint address ranges. A finalizer may use it without deadlock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._sorted: list[tuple[int, int]] = []

    def add(self, address: int, nbytes: int) -> None:
        with self._lock:
            bisect.insort(self._sorted, (address, nbytes))

    def remove(self, address: int, nbytes: int) -> None:
        with self._lock:
            at = bisect.bisect_left(self._sorted, (address, nbytes))
            if self._sorted[at : at + 1] != [(address, nbytes)]:
                raise ValueError(f"no range of {nbytes} bytes starts at {address:#x}")
            del self._sorted[at]

    def discard(self, address: int, nbytes: int) -> None:
        """As `remove`, but the range need not be there."""
        if self.find(address) == (address, nbytes):
            self.remove(address, nbytes)

    def find(self, address: int, nbytes: int = 1) -> tuple[int, int] | None:
        """Return the start and size of the last range that overlaps the given bytes, or None."""
        with self._lock:
            at = bisect.bisect_left(self._sorted, (address + nbytes,))
            start, size = self._sorted[at - 1] if at else (0, 0)
        return (start, size) if address < start + size else None
