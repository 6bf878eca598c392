"""The one Python owner of a block or slot."""

from collections import deque
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Lease:
    """Exports the bytes, so it lives until the last view of any framework has died.

    A finalizer on a tensor would not do: it fires while `.detach()` and `.numpy()` aliases live.
    """

    __slots__ = ("__array_interface__", "__weakref__", "_item", "_released")

    def __init__(self, address: int, nbytes: int, item: Any, released: deque[Any]) -> None:
        self._item = item
        self._released = released
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        # This may run inside the garbage collector, under any of our locks: only append.
        self._released.append(self._item)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A lease on pinned memory cannot be copied. Copy the array instead.")


class Part:
    """Some bytes of a block. Arrays over it count their views apart from their neighbours'."""

    __slots__ = ("__array_interface__", "base")

    def __init__(self, base: Bytes, offset: int, nbytes: int) -> None:
        self.base = base
        self.__array_interface__ = base[offset : offset + nbytes].__array_interface__


def address_of(buffer: NDArray[Any]) -> int:
    address: int = buffer.__array_interface__["data"][0]
    return address
