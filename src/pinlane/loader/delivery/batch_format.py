"""What a worker tells the trainer about a batch that it has written into a slot.

The arrays lie in the slot, in regions. All else is a small pickle with a gap for each array.
"""

from typing import Any, NamedTuple

PackedRegion = tuple[int, int, list[tuple[int, Any]], list[int]]
"""The arguments of `unpacking.SlotRegion`, which names them: offset, nbytes, members and places.

They travel as plain tuples because a batch may have hundreds, and pickle runs Python code for each
named tuple in both processes.
"""


class PackedBatch(NamedTuple):
    """A batch in its slot, as the worker describes it."""

    used: int
    """How many bytes of the slot its arrays take."""
    body: bytes | tuple[int, int]
    """Its pickle, or the offset and size of a large one in the slot's file."""
    layout: list[PackedRegion] | None
    """Its regions, or None if they are those of this worker's last batch."""
    pins_itself: bool
    """Whether it holds an object with a `pin_memory` method."""
