"""In the trainer: what a worker's reply says, and copies out of its slot."""

import ctypes
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from numpy import ndarray
from torch import from_numpy

from pinlane.arrays import leaves, tensors
from pinlane.arrays.layout import Contents, Form, Member
from pinlane.loader.delivery.batch_format import PackedRegion
from pinlane.memory.lease import Bytes
from pinlane.system import forks
from pinlane.system.sizes import KIB
from pinlane.transport.slot import Grant

_TINY_BATCH_BYTES = 16 * KIB
_SMALL_LEAF_BYTES = 64 * KIB


class SlotRegion:
    """One region of a slot, ready to be viewed in batch after batch."""

    __slots__ = ("_members", "nbytes", "offset", "places", "plain")

    def __init__(self, packed: PackedRegion) -> None:
        self.offset, self.nbytes, self._members, self.places = packed
        (at, form), *others = self._members
        self.plain = None if at or others else tensors.as_numpy_arguments(form)

    def contents(self) -> Contents:
        """Its size and its arrays, in the form that `placing.place` takes."""
        return Contents(self.nbytes, [Member(at, Form(*form)) for at, form in self._members])

    def view(self, buffer: Bytes, offset: int, arrays: list[Any]) -> None:
        """Make its arrays over the bytes at `offset`, and `put` them in `arrays`."""
        if self.plain is None:
            self.put(leaves.views(buffer, offset, *self.contents()), arrays)
        else:
            shape, dtype, strides = self.plain
            arrays[self.places[0]] = from_numpy(ndarray(shape, dtype, buffer, offset, strides))

    def put(self, views: list[Any], arrays: list[Any]) -> None:
        """Store its arrays at their places in the list that fills the pickle's gaps."""
        for place, view in zip(self.places, views, strict=True):
            arrays[place] = view


class Layout:
    """The regions of a batch, split into those viewed in the slot and those copied out of it.

    A label that the user keeps must not hold an image's slot, and a tiny batch is not worth one.
    """

    def __init__(self, packed: list[PackedRegion]) -> None:
        self.regions = list(map(SlotRegion, packed))
        self.arrays = sum(len(region.places) for region in self.regions)
        self.nbytes = sum(region.nbytes for region in self.regions)
        by_size = sorted(self.regions, key=lambda region: region.nbytes)
        count = 0
        allowance = self.nbytes // 16
        for region in by_size:
            allowance -= region.nbytes
            # Copy out only regions that are much smaller than the largest.
            if allowance < 0 or region.nbytes > min(_SMALL_LEAF_BYTES, by_size[-1].nbytes // 4):
                break
            count += 1  # noqa: SIM113
        if self.nbytes <= _TINY_BATCH_BYTES:
            count = len(by_size)
        self.small = by_size[:count]
        self.large = by_size[count:]


@dataclass(slots=True)
class SlotBatch:
    """A batch that a worker has written to a slot. `Delivery.unpack` fills in the later fields."""

    grant: Grant | None
    """None once the slot has been lent, or the copy out of it has begun."""
    used: int
    body: bytes | tuple[int, int]
    layout: Layout
    pins_itself: bool
    arrays: list[Any] | None = None
    refused: bool = False
    """Whether some of it could not be pinned."""
    copying: Future[None] | None = None
    """The copy that is filling `arrays` in the background."""


def read_pickle(grant: Grant, offset: int, nbytes: int) -> bytes:
    """Return a batch's pickle that was too large for the reply, and so lies in its slot."""
    chunks = []
    while nbytes and (chunk := os.pread(grant.slot.descriptor, nbytes, offset)):
        chunks.append(chunk)
        offset += len(chunk)
        nbytes -= len(chunk)
    return b"".join(chunks)


def view_in_slot(regions: list[SlotRegion], buffer: Bytes, arrays: list[Any]) -> None:
    """`SlotRegion.view` of each region where it lies, without a call for the plain tensors."""
    for region in regions:
        if region.plain is None:
            region.view(buffer, region.offset, arrays)
        else:
            shape, dtype, strides = region.plain
            view = ndarray(shape, dtype, buffer, region.offset, strides)
            arrays[region.places[0]] = from_numpy(view)


def copy_out(grant: Grant, copies: list[tuple[int, SlotRegion]]) -> None:
    """Copy each region from the slot to the address that it is paired with."""
    base = grant.slot.address
    for address, region in copies:
        ctypes.memmove(address, base + region.offset, region.nbytes)


_not_forking = threading.Lock()
forks.register(
    before=_not_forking.acquire,
    after_in_parent=_not_forking.release,
    after_in_child=_not_forking.release,
)


def copy_out_on_thread(grant: Grant, copies: list[tuple[int, SlotRegion]], targets: object) -> None:
    """`copy_out` for another thread. It may outlast its iterator, so it keeps `targets` alive."""
    with _not_forking:
        copy_out(grant, copies)
