"""A table of disjoint address ranges."""

import bisect
import threading


class Ranges:
    """Safe under threads. The lock is re-entrant, so a finalizer that asks cannot deadlock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._spans: list[tuple[int, int]] = []

    def add(self, address: int, nbytes: int) -> None:
        with self._lock:
            bisect.insort(self._spans, (address, nbytes))

    def remove(self, address: int, nbytes: int) -> None:
        with self._lock:
            at = bisect.bisect_left(self._spans, (address, nbytes))
            if self._spans[at : at + 1] != [(address, nbytes)]:
                raise ValueError(f"no range of {nbytes} bytes starts at {address:#x}")
            del self._spans[at]

    def discard(self, address: int, nbytes: int) -> None:
        """As `remove`, but the range need not be there."""
        if self.find(address) == (address, nbytes):
            self.remove(address, nbytes)

    def find(self, address: int, nbytes: int = 1) -> tuple[int, int] | None:
        """(start, size) of the last range that overlaps the given bytes."""
        with self._lock:
            at = bisect.bisect_left(self._spans, (address + nbytes,))
            span = self._spans[at - 1] if at else (0, 0)
        return span if address < span[0] + span[1] else None
