"""The one Python owner of a block or slot."""

from typing import Any, NoReturn

import numpy as np
from numpy import asarray
from numpy.typing import NDArray

from pinlane.system.finalizers import Finalizer

Bytes = NDArray[np.uint8]


class Lease(Finalizer):
    """The owner of a block or slot, whose death releases it.

    It exports the bytes, so it lives until the last view of any framework has died. A finalizer on
    a tensor would not do: that fires while `.detach()` and `.numpy()` aliases live.
    """

    __slots__ = ("__array_interface__", "__weakref__", "keep", "watch")
    keep: object
    """An object, such as a mapping, that must stay alive while the bytes are in use."""
    watch: object
    """A finalizer that adds this lease's release to the recorded history."""

    __init__ = object.__init__  # the maker sets `__del__` itself, which is faster

    def export(self, address: int, shape: tuple[int, ...], typestr: str = "|u1") -> NDArray[Any]:
        """Return an array over the bytes. It and all its views keep this lease alive."""
        self.__array_interface__ = {
            "data": (address, False),
            "shape": shape,
            "typestr": typestr,
            "version": 3,
        }
        return asarray(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A lease on pinned memory cannot be copied. Copy the array instead.")


class SubBlock:
    """A part of a block with its own reference count, so that its views can be counted alone."""

    __slots__ = ("__array_interface__", "base")

    def __init__(self, base: Bytes, offset: int, nbytes: int) -> None:
        self.base = base
        self.__array_interface__ = base[offset : offset + nbytes].__array_interface__


def address_of(buffer: NDArray[Any]) -> int:
    address: int = buffer.__array_interface__["data"][0]
    return address
