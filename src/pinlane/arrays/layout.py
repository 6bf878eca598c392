"""Which bytes a set of arrays needs, and how to view them again somewhere else."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pinlane.system.sizes import round_up

ALIGNMENT_BYTES = 64
_WIDEST_ITEM_BYTES = 16
_GAP_BYTES = 4096  # views of one storage that lie this close keep sharing a storage


class Form(NamedTuple):
    """All of a dense array but its bytes."""

    dtype: Any
    """A NumPy dtype, or the name of a torch dtype."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In the framework's unit: bytes for NumPy, items for torch."""
    flags: int


class Extent(NamedTuple):
    """Where a dense array lies."""

    start: int
    """Its lowest address."""
    nbytes: int
    origin: int
    """The address of its first item, which negative strides put above `start`."""
    itemsize: int
    form: Form
    array: Any


class Region(NamedTuple):
    """Bytes that become one storage: an array's own, or those of views that overlap."""

    start: int
    nbytes: int
    lead: int
    """Unused bytes to leave in front, so that every member stays aligned."""
    members: list[int]


def regions(extents: Sequence[Extent], storage_of: Any) -> list[Region]:
    """Group arrays so that aliasing survives a copy, and no more is copied than they span."""
    found: list[Region] = []
    apart: list[Region] = []
    end = 0
    for index in sorted(range(len(extents)), key=lambda i: extents[i][0]):
        start, nbytes, origin, itemsize, _, array = extents[index]
        if not nbytes or origin % itemsize:  # a misaligned tensor cannot share a storage
            apart.append(Region(start, nbytes, 0, [index]))
            continue
        if start < end or (
            start <= end + _GAP_BYTES
            and storage_of(array) is storage_of(extents[found[-1].members[-1]].array)
        ):
            first, _, _, members = found[-1]
            end = max(end, start + nbytes)
            members.append(index)
            found[-1] = Region(first, end - first, first % _WIDEST_ITEM_BYTES, members)
        else:
            end = start + nbytes
            found.append(Region(start, nbytes, 0, [index]))
    return found + apart


def footprint(region: Region) -> int:
    """The room to set aside for a region. An empty one gets some too, to have an address."""
    return round_up(region.lead + region.nbytes or 1, ALIGNMENT_BYTES)
