"""A list that workers read without copying it."""

import array
import operator
import os
import pickle
import weakref
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing import context, reduction
from typing import Any, TypeVar, overload

import numpy as np

from pinlane.system import installed
from pinlane.system.mappings import Mapping, shared_file

T = TypeVar("T")


class SharedList(Sequence[T]):
    """A read-only sequence of picklable items, stored once for all workers.

    Reading a Python list writes to its items' reference counts, so each forked worker slowly
    copies all of it. Here the items are pickles in shared memory, and each read makes a new object.

    Args:
        items: Any iterable. It is read once.

    Raises:
        TypeError: An item cannot be pickled.

    Example:
        >>> records = SharedList({"path": f"{n}.jpg"} for n in range(1000))
        >>> records[7]
        {'path': '7.jpg'}
    """

    def __init__(self, items: Iterable[T]) -> None:
        descriptor = shared_file()
        weakref.finalize(self, os.close, descriptor)
        ends = array.array("q", [0])
        with open(descriptor, "wb", closefd=False) as file:
            for position, item in enumerate(items):
                try:
                    data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
                except Exception as error:
                    raise TypeError(
                        f"Item {position} of a SharedList cannot be pickled ({error}). "
                        "Store what it is made from, such as a path."
                    ) from error
                ends.append(ends[-1] + file.write(data))
            file.write(bytes(-ends[-1] % ends.itemsize))
            file.write(ends)
        self._map(descriptor, len(ends) - 1)

    def _map(self, descriptor: int, length: int) -> None:
        self._descriptor = descriptor
        self._length = length
        nbytes = os.fstat(descriptor).st_size
        self._data = np.asarray(Mapping(nbytes, descriptor, populate=False)).data.toreadonly()
        self._ends = self._data[nbytes - 8 * (length + 1) :].cast("q")

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[at] for at in range(self._length)[index]]
        at = operator.index(index)
        if not -self._length <= at < self._length:
            raise IndexError(f"Index {at} is out of range for a SharedList of {self._length} items")
        at %= self._length
        item: T = pickle.loads(self._data[self._ends[at] : self._ends[at + 1]])
        return item

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        return f"<SharedList of {self._length} items>"

    def __deepcopy__(self, memo: object) -> "SharedList[T]":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # By value to a file or another machine, and on Windows, which cannot pass a descriptor.
        if context.get_spawning_popen() is None or not installed.POSIX:
            return type(self), (list(self),)
        return _attach, (type(self), reduction.DupFd(self._descriptor), self._length)


def _attach(kind: type[SharedList[T]], handle: Any, length: int) -> SharedList[T]:
    shared = kind.__new__(kind)
    descriptor = handle.detach()
    weakref.finalize(shared, os.close, descriptor)
    shared._map(descriptor, length)
    return shared
