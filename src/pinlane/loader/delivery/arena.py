"""Room for the trainer's own copies of leaves, where asking the allocator for each is too slow."""

from collections.abc import Callable

import numpy as np

from pinlane.arrays.layout import ALIGNMENT_BYTES
from pinlane.memory.lease import Bytes, address_of
from pinlane.system.sizes import KIB

_BLOCK_BYTES = 16 * KIB
_LEAVES_PER_BLOCK = 16
_MAX_BLOCK_BYTES = 256 * KIB


class Arena:
    """Bump allocator for small tensors. A block is freed when its last tensor dies."""

    def __init__(self, allocate: Callable[[int], Bytes]) -> None:
        self._allocate = allocate
        self._open: tuple[Bytes, int, int] | None = None

    def reserve(self, nbytes: int) -> tuple[Bytes, int, int]:
        """A buffer, and the offset and address of `nbytes` in it."""
        size = -(-(nbytes or 1) // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        room, self._open = self._open, None  # taken, so that no other thread cuts the same bytes
        if room is None or room[1] + size > len(room[0]):
            block = max(size * _LEAVES_PER_BLOCK, _BLOCK_BYTES)
            buffer = self._allocate(block if block <= _MAX_BLOCK_BYTES else size)
            if block > _MAX_BLOCK_BYTES:
                self._open = room
                return buffer, 0, address_of(buffer)
            room = buffer, 0, address_of(buffer)
        self._open = room[0], room[1] + size, room[2] + size
        return room

    def clear(self) -> None:
        """Let go of the block that is being filled."""
        self._open = None


def from_heap(nbytes: int) -> Bytes:
    """Aligned as torch aligns, since the rounding of some kernels depends on it."""
    buffer = np.empty(nbytes + ALIGNMENT_BYTES, np.uint8)
    offset = -address_of(buffer) % ALIGNMENT_BYTES
    return buffer[offset : offset + nbytes]
