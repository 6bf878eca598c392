"""Which arrays share bytes. Nothing is read, so the addresses may be a device's."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from pinlane.arrays import ndarrays
from pinlane.arrays.layout import Extent, Form, extent_at

# Interleaved arrays, such as the pages of one cache, all span each other. Comparing every two of
# them would cost more than copying them.
_MOST_NEIGHBOURS = 8
_MOST_WORK = 10_000
_ORIGIN = 1 << 46  # any address with room on both sides


def neighbours(extents: Sequence[Extent]) -> Iterator[tuple[int, int]]:
    """The indices of each two arrays that begin near each other and span common addresses."""
    reaching: list[int] = []
    for index in sorted(range(len(extents)), key=lambda index: extents[index].start):
        if (extent := extents[index]).nbytes:
            reaching = [i for i in reaching if extents[i].range.overlaps(extent.range)]
            yield from ((earlier, index) for earlier in reaching)
            if len(reaching) == _MOST_NEIGHBOURS:
                del reaching[1]  # not the first, which may be the whole that the others lie in
            reaching.append(index)


def share_bytes(first: Extent, second: Extent) -> bool:
    """Whether an item of one lies on an item of the other. Two columns of a matrix do not."""
    if not first.range.overlaps(second.range):
        return False
    if first.is_gapless and second.is_gapless:
        return True
    return _items_meet(first.form, second.form, second.origin - first.origin)


@lru_cache(256)  # the pages of a cache lie at the same few distances from each other
def _items_meet(first: Form, second: Form, distance: int) -> bool:
    arrays = [
        ndarrays.items(extent_at(origin, form, None))
        for origin, form in ((_ORIGIN, first), (_ORIGIN + distance, second))
    ]
    try:
        return np.shares_memory(arrays[0], arrays[1], _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
