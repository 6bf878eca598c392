"""Segments split into blocks: best fit, with free neighbours merged. No driver and no lock."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Segment:
    """One allocation from the driver."""

    address: int
    nbytes: int
    first: "Block" = field(init=False, repr=False)
    used: bool = True
    """Whether a block of it was taken or given since the last sweep for idle segments."""

    def is_idle(self) -> bool:
        return self.first.free and self.first.after is None

    def blocks(self) -> Iterator["Block"]:
        block: Block | None = self.first
        while block is not None:
            yield block
            block = block.after


@dataclass(eq=False, slots=True, repr=False)
class Block:
    segment: Segment
    address: int
    nbytes: int
    before: "Block | None" = None
    after: "Block | None" = None
    free: bool = True
    requested: int = 0


class Heap:
    def __init__(self) -> None:
        self.segments: dict[int, Segment] = {}
        self._free: list[tuple[int, int, Block]] = []  # by size, then address

    def add(self, address: int, nbytes: int) -> Segment:
        segment = self.segments[address] = Segment(address, nbytes)
        segment.first = Block(segment, address, nbytes)
        self._list(segment.first)
        return segment

    def take_whole(self, idle: Segment) -> Block:
        self._unlist(idle.first)
        idle.first.free = False
        return idle.first

    def take(self, nbytes: int) -> Block | None:
        """Exactly `nbytes`, cut from the smallest free block that has them."""
        at = bisect.bisect_left(self._free, (nbytes,))
        if at == len(self._free):
            return None
        size, address, block = self._free.pop(at)
        if size > nbytes:
            rest = Block(block.segment, address + nbytes, size - nbytes, block, block.after)
            if rest.after is not None:
                rest.after.before = rest
            block.after, block.nbytes = rest, nbytes
            self._list(rest)
        block.free = False
        block.segment.used = True
        return block

    def give(self, block: Block) -> None:
        block.free = block.segment.used = True
        if block.after is not None and block.after.free:
            self._unlist(block.after)
            _join(block, block.after)
        if (before := block.before) is not None and before.free:
            self._unlist(before)
            _join(before, block)
            block = before
        self._list(block)

    def idle(self) -> list[Segment]:
        """Segments with no block in use, smallest first."""
        return [block.segment for size, _, block in self._free if size == block.segment.nbytes]

    def remove(self, segment: Segment) -> None:
        self._unlist(segment.first)
        del self.segments[segment.address]

    def _list(self, block: Block) -> None:
        bisect.insort(self._free, (block.nbytes, block.address, block))

    def _unlist(self, block: Block) -> None:
        at = bisect.bisect_left(self._free, (block.nbytes, block.address))
        # Ctrl-C inside `take` or `give` can leave a free block unlisted.
        if at < len(self._free) and self._free[at][2] is block:
            del self._free[at]


def _join(left: Block, right: Block) -> None:
    left.nbytes += right.nbytes
    left.after = right.after
    if right.after is not None:
        right.after.before = left
