"""A table of facts about objects that cannot hold attributes of ours."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class WeakIdentityMap(Generic[T]):
    """Maps objects to values by identity, and drops each entry when its object dies.

    Unlike in `WeakKeyDictionary`, a key may be unhashable or define its own equality, and its death
    runs no Python bytecode, so it cannot swallow a Ctrl-C. A value must not refer to its key.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[T, weakref.ref[Any]]] = {}

    def add(self, obj: object, value: T) -> None:
        """Set the value for `obj`, replacing any earlier one."""
        self._entries[id(obj)] = value, self._watch(obj)

    def get(self, obj: object) -> T | None:
        """Return the value for `obj`, or None."""
        entry = self._entries.get(id(obj))
        return None if entry is None else entry[0]

    def get_or_add(self, obj: object, make: Callable[[], T]) -> T:
        """Return the value for `obj`, made on first use. Threads that race get the same one."""
        if (entry := self._entries.get(id(obj))) is None:
            entry = self._entries.setdefault(id(obj), (make(), self._watch(obj)))
        return entry[0]

    def values(self) -> list[T]:
        """Return the values of the objects that are still alive."""
        return [value for value, _ in self._entries.copy().values()]

    def _watch(self, obj: object) -> weakref.ref[Any]:
        # The callback is given the dead reference, which serves as the default of `pop`.
        return weakref.ref(obj, partial(self._entries.pop, id(obj)))
