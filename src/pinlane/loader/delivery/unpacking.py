"""In the trainer: what a worker's reply says, and copies out of its slot."""

import ctypes
import os
import threading
from dataclasses import dataclass
from typing import Any

from numpy import ndarray
from torch import from_numpy

from pinlane.arrays import leaves, tensors
from pinlane.arrays.layout import Contents, Form, Member
from pinlane.loader.delivery.batch_format import PackedRegion
from pinlane.memory.lease import Bytes
from pinlane.system.sizes import KIB
from pinlane.transport.slot import Grant

_TINY_BATCH_BYTES = 16 * KIB
_SMALL_LEAF_BYTES = 64 * KIB


class SlotRegion:
    """One region of a slot, ready to be viewed in batch after batch."""

    __slots__ = ("_members", "_plain", "nbytes", "offset", "places")

    def __init__(self, piece: PackedRegion) -> None:
        self.offset, self.nbytes, self._members, self.places = piece
        (at, form), *others = self._members
        self._plain = None if at or others else tensors.as_numpy_arguments(form)

    def contents(self) -> Contents:
        return Contents(self.nbytes, [Member(at, Form(*form)) for at, form in self._members])

    def view(self, buffer: Bytes, offset: int, arrays: list[Any]) -> None:
        if self._plain is None:
            self.put(leaves.views(buffer, offset, *self.contents()), arrays)
        else:
            shape, dtype, strides = self._plain
            arrays[self.places[0]] = from_numpy(ndarray(shape, dtype, buffer, offset, strides))

    def put(self, views: list[Any], arrays: list[Any]) -> None:
        for place, view in zip(self.places, views, strict=True):
            arrays[place] = view


class Layout:
    """The parts of a batch, split into those viewed in the slot and those copied out of it.

    A label that the user keeps must not hold an image's slot, and a tiny batch is not worth one.
    """

    def __init__(self, pieces: list[PackedRegion]) -> None:
        self.parts = list(map(SlotRegion, pieces))
        self.arrays = sum(len(part.places) for part in self.parts)
        self.nbytes = sum(part.nbytes for part in self.parts)
        by_size = sorted(self.parts, key=lambda part: part.nbytes)
        count, allowance = 0, self.nbytes // 16
        for part in by_size:
            allowance -= part.nbytes
            # Among many leaves of one size, none is a label.
            if allowance < 0 or part.nbytes > min(_SMALL_LEAF_BYTES, by_size[-1].nbytes // 4):
                break
            count += 1  # noqa: SIM113
        if self.nbytes <= _TINY_BATCH_BYTES:
            count = len(by_size)
        self.small, self.large = by_size[:count], by_size[count:]


@dataclass(slots=True)
class SlotBatch:
    """A batch that is still in its slot."""

    grant: Grant
    used: int
    body: bytes | tuple[int, int]
    layout: Layout
    pins_itself: bool

    def payload(self) -> bytes:
        if isinstance(self.body, bytes):
            return self.body
        (offset, nbytes), chunks = self.body, []
        while nbytes and (chunk := os.pread(self.grant.slot.descriptor, nbytes, offset)):
            chunks.append(chunk)
            offset, nbytes = offset + len(chunk), nbytes - len(chunk)
        return b"".join(chunks)


def copy_out(grant: Grant, copies: list[tuple[int, SlotRegion]]) -> None:
    base = grant.slot.address
    for address, part in copies:
        ctypes.memmove(address, base + part.offset, part.nbytes)


_not_forking = threading.Lock()
os.register_at_fork(
    before=_not_forking.acquire,
    after_in_parent=_not_forking.release,
    after_in_child=_not_forking.release,
)


def copy_out_on_thread(grant: Grant, copies: list[tuple[int, SlotRegion]], targets: object) -> None:
    """Its arguments keep both sides alive, so it may outlast the iterator that began it."""
    with _not_forking:
        copy_out(grant, copies)
