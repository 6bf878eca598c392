"""Facts about objects that can hold no attributes of ours, such as a vendor's device arrays."""

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Notes(Generic[T]):
    """A table by identity whose entries end with their objects, without running Python code."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[T, weakref.ref[Any]]] = {}

    def add(self, obj: object, note: T) -> None:
        # The callback is given the dead reference, which serves as the default of `pop`.
        self._entries[id(obj)] = note, weakref.ref(obj, partial(self._entries.pop, id(obj)))

    def get(self, obj: object) -> T | None:
        note, _ = self._entries.get(id(obj), (None, None))
        return note
