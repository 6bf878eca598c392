"""A weak set that one thread can walk while another adds to it, which `WeakSet` forbids."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class ThreadSafeWeakSet(Generic[T]):
    """A weak set that is safe under threads, and runs no Python bytecode when a member dies."""

    def __init__(self) -> None:
        self._members: set[weakref.ref[T]] = set()
        self.count = self._members.__len__
        """The same as `len()`, without a Python call."""

    def add(self, member: T) -> None:
        self._members.add(weakref.ref(member, self._members.discard))

    def clear(self) -> None:
        self._members.clear()

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[T]:
        return (member for ref in self._members.copy() if (member := ref()) is not None)
