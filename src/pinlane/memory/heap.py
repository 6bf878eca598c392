"""Segments split into blocks: best fit, with free neighbours merged. No driver and no lock.

Each change first works out all that it needs, and is then made by statements that call nothing.
Python handles signals only at calls and loops, so Ctrl-C cannot leave a heap half changed.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Segment:
    """One allocation from the driver."""

    address: int
    nbytes: int
    first: "Block" = field(init=False, repr=False)
    handle: object = None
    """Keeps the memory pinned while the segment is in a heap."""
    heap: "Heap" = field(init=False, repr=False)
    used: bool = True
    """Whether any of its blocks was allocated or freed since the last sweep for idle segments."""

    def is_idle(self) -> bool:
        return self.first.free and self.first.after is None

    def blocks(self) -> Iterator["Block"]:
        block: Block | None = self.first
        while block is not None:
            yield block
            block = block.after


@dataclass(eq=False, slots=True, repr=False)
class Block:
    """A part of a segment, linked to its neighbours."""

    segment: Segment
    address: int
    nbytes: int
    before: "Block | None" = None
    after: "Block | None" = None
    free: bool = True
    requested: int = 0


class Heap:
    """Segments, and a sorted list of their free blocks."""

    def __init__(self) -> None:
        self.segments: dict[int, Segment] = {}
        self._free: list[tuple[int, int, Block]] = []  # by size, then address

    def add(self, address: int, nbytes: int, handle: object = None) -> Segment:
        """Add a segment that is all free."""
        segment = Segment(address, nbytes, handle)
        segment.first = Block(segment, address, nbytes)
        segment.heap = self
        at = self._position(nbytes, address)
        self._free[at:at] = [(nbytes, address, segment.first)]
        self.segments[address] = segment
        return segment

    def take_whole(self, idle: Segment) -> Block:
        """Allocate the whole of an idle segment as one block."""
        del self._free[self._position(idle.nbytes, idle.address)]
        idle.first.free = False
        return idle.first

    def take(self, nbytes: int) -> Block | None:
        """Cut exactly `nbytes` from the smallest free block that has room, or return None."""
        at = bisect.bisect_left(self._free, (nbytes,))
        if at == len(self._free):
            return None
        size, address, block = self._free[at]
        if size > nbytes:
            rest = Block(block.segment, address + nbytes, size - nbytes, block, block.after)
            rest_at = bisect.bisect_left(self._free, (rest.nbytes, rest.address))
            del self._free[at]
            self._free[rest_at:rest_at] = [(rest.nbytes, rest.address, rest)]
            if rest.after is not None:
                rest.after.before = rest
            block.after = rest
            block.nbytes = nbytes
        else:
            del self._free[at]
        block.free = False
        block.segment.used = True
        return block

    def give(self, block: Block) -> None:
        """Make a block free, and merge it with its free neighbours."""
        free = self._free
        before = block.before
        after = block.after
        first = before if before is not None and before.free else block
        last = after if after is not None and after.free else block
        nbytes = last.address + last.nbytes - first.address
        at = bisect.bisect_left(free, (nbytes, first.address))
        one = -1 if first is block else bisect.bisect_left(free, (first.nbytes, first.address))
        other = -1 if last is block else bisect.bisect_left(free, (last.nbytes, last.address))
        if one < other:
            one, other = other, one
        free[at:at] = [(nbytes, first.address, first)]  # behind both, since it is larger
        if one >= 0:
            del free[one]
        if other >= 0:
            del free[other]
        first.nbytes = nbytes
        first.after = last.after
        if last.after is not None:
            last.after.before = first
        block.free = block.segment.used = True

    def free_bytes(self) -> int:
        return sum([size for size, _, _ in self._free])

    def idle(self) -> list[Segment]:
        """Return the segments that have no block in use, smallest first."""
        return [block.segment for size, _, block in self._free if size == block.segment.nbytes]

    def remove(self, idle: Segment) -> None:
        """Take an idle segment out, and drop its handle."""
        del self._free[self._position(idle.nbytes, idle.address)]
        del self.segments[idle.address]
        idle.handle = None

    def _position(self, nbytes: int, address: int) -> int:
        return bisect.bisect_left(self._free, (nbytes, address))
