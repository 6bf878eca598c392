"""Which bytes a set of arrays needs, and how to view them again somewhere else."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pinlane.system.sizes import ALIGNMENT_BYTES, round_up

WIDEST_ITEM_BYTES = 16
_GAP_BYTES = 4096  # views of one storage that lie this close keep sharing a storage


class AddressRange(NamedTuple):
    """A contiguous range of addresses."""

    start: int
    nbytes: int

    def overlaps(self, other: "AddressRange") -> bool:
        end = min(self.start + self.nbytes, other.start + other.nbytes)
        return max(self.start, other.start) < end


class Form(NamedTuple):
    """The type and layout of a dense array, without its address."""

    is_tensor: bool
    dtype: Any
    """A `torch.dtype` or `np.dtype`."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In the framework's unit: items for a tensor, bytes for an array."""
    flags: int = 0
    """A tensor's lazy signs and `requires_grad`, as the bits named in tensors.py."""

    @property
    def byte_strides(self) -> tuple[int, ...]:
        unit = self.dtype.itemsize if self.is_tensor else 1
        return tuple([stride * unit for stride in self.strides])

    @property
    def nbytes(self) -> int:
        """The size of all its items, without any gaps between them."""
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def has_strides(self, byte_strides: tuple[int, ...]) -> bool:
        """Whether its items lie as they would with these strides."""
        axes = zip(self.shape, self.byte_strides, byte_strides, strict=True)
        return all(size == 1 or mine == theirs for size, mine, theirs in axes)


class Extent(NamedTuple):
    """The addresses that a dense array spans, with its form and the array itself."""

    start: int
    """Its lowest address."""
    nbytes: int
    origin: int
    """The address of its first item, which negative strides put above `start`."""
    alignment: int
    """Its offset in a storage must be a multiple of this."""
    form: Form
    array: Any

    @property
    def range(self) -> AddressRange:
        return AddressRange(self.start, self.nbytes)

    @property
    def is_gapless(self) -> bool:
        return self.nbytes == self.form.nbytes


class Region(NamedTuple):
    """Bytes that become one storage: an array's own, or those of views that overlap."""

    start: int
    nbytes: int
    lead: int
    """Unused bytes to leave in front, so that every array in it is aligned."""
    indices: list[int]
    """The positions of its arrays in the list of extents."""
    misaligned: bool = False
    """Whether its arrays become aligned only by a copy, as those of a memory-mapped file may."""


class Member(NamedTuple):
    """An array in the storage that a region becomes."""

    offset: int
    """The offset of its first item in that storage, in bytes."""
    form: Form


class Contents(NamedTuple):
    """The size of the storage that a region becomes, and the arrays in it."""

    nbytes: int
    members: Sequence[Member]


StorageOf = Callable[[Any], object]


def extent_at(origin: int, form: Form, array: Any) -> Extent:
    """The extent of an array whose first item is at `origin`."""
    width = form.dtype.itemsize
    alignment = width if form.is_tensor else 1
    if 0 in form.shape:
        return Extent(origin, 0, origin, alignment, form, array)
    reaches = [(size - 1) * step for size, step in zip(form.shape, form.byte_strides, strict=True)]
    start = origin + sum([reach for reach in reaches if reach < 0])
    return Extent(start, sum(map(abs, reaches)) + width, origin, alignment, form, array)


def offsets(sizes: Iterable[int]) -> list[int]:
    """Return the aligned offset of each size, and then the total. A size of 0 gets room too."""
    return [0, *itertools.accumulate([round_up(size or 1, ALIGNMENT_BYTES) for size in sizes])]


def batches(sizes: Sequence[int], most_bytes: int) -> Iterator[range]:
    """Split the indices of `sizes` into runs of at most `most_bytes`, or of one larger size."""
    first = total = 0
    for index, size in enumerate(sizes):
        if index > first and total + size > most_bytes:
            yield range(first, index)
            first = index
            total = 0
        total += size
    if sizes:
        yield range(first, len(sizes))


def regions(
    extents: Sequence[Extent], storage_of: StorageOf | None = None, most_bytes: float = math.inf
) -> list[Region]:
    """Group arrays so that aliasing survives a copy, and no more is copied than they span.

    With `storage_of`, neighbours in one storage are grouped too, up to `most_bytes`.
    """
    order: list[int] = []
    apart: list[Region] = []
    misaligned = set()
    for index in sorted(range(len(extents)), key=lambda index: extents[index].start):
        extent = extents[index]
        if not extent.nbytes:
            apart.append(Region(extent.start, 0, 0, [index]))
            continue
        order.append(index)
        if extent.origin % extent.alignment:
            misaligned.add(index)
    if misaligned:
        clusters = _merge(extents, order)
        order = []
        for cluster in clusters:
            if misaligned.isdisjoint(cluster.indices):
                order += cluster.indices
            else:
                apart += _realigned(extents, cluster.indices)
    return _merge(extents, order, storage_of, most_bytes) + apart


def contents(region: Region, extents: Sequence[Extent]) -> Contents:
    """Return the size of a copy of the region, and where each array lies in it."""
    base = region.start - region.lead
    members = [Member(extents[i].origin - base, extents[i].form) for i in region.indices]
    return Contents(region.lead + region.nbytes, members)


def _merge(
    extents: Sequence[Extent],
    order: list[int],
    storage_of: StorageOf | None = None,
    most_bytes: float = math.inf,
) -> list[Region]:
    """The regions of these extents, which `order` lists by address."""
    found: list[Region] = []
    indices: list[int] = []
    first = end = 0
    for index in order:
        start, nbytes, _, _, _, array = extents[index]
        if indices and (
            start < end
            or (
                start <= end + _GAP_BYTES
                and start + nbytes - first <= most_bytes
                and storage_of is not None
                and storage_of(array) is storage_of(extents[indices[-1]].array)
            )
        ):
            end = max(end, start + nbytes)
            indices.append(index)
            found[-1] = Region(first, end - first, first % WIDEST_ITEM_BYTES, indices)
        else:
            first = start
            end = start + nbytes
            indices = [index]
            found.append(Region(start, nbytes, 0, indices))
    return found


def _realigned(extents: Sequence[Extent], indices: list[int]) -> list[Region]:
    """Split overlapping arrays into groups, each of which one shift brings into alignment."""
    by_shift: dict[int, list[int]] = {}
    for index in sorted(indices, key=lambda index: -extents[index].alignment):
        origin = extents[index].origin
        alignment = extents[index].alignment
        fitting = [shift for shift in by_shift if (origin - shift) % alignment == 0]
        by_shift.setdefault(fitting[0] if fitting else origin % alignment, []).append(index)
    return [
        region._replace(
            lead=(region.start - shift) % WIDEST_ITEM_BYTES if len(region.indices) > 1 else 0,
            misaligned=True,
        )
        for shift, group in by_shift.items()
        for region in _merge(extents, sorted(group, key=lambda index: extents[index].start))
    ]
