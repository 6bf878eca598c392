"""Room for the trainer's own copies of leaves, where asking the allocator for each is too slow."""

from collections.abc import Callable

import numpy as np

from pinlane.memory.lease import Bytes, address_of
from pinlane.system.sizes import ALIGNMENT_BYTES, KIB

_BLOCK_BYTES = 16 * KIB
_LEAVES_PER_BLOCK = 16
_MAX_BLOCK_BYTES = 256 * KIB
_FULL: tuple[Bytes, int, int] = np.empty(0, np.uint8), 0, 0


class Arena:
    """Bump allocator for small tensors. A block is freed when its last tensor dies."""

    def __init__(self, allocate: Callable[[int], Bytes]) -> None:
        self._allocate = allocate
        self._open = _FULL

    def reserve(self, nbytes: int) -> tuple[Bytes, int, int]:
        """A buffer, and the offset and address of `nbytes` in it."""
        size = ((nbytes or 1) + ALIGNMENT_BYTES - 1) & -ALIGNMENT_BYTES
        if size * _LEAVES_PER_BLOCK > _MAX_BLOCK_BYTES:
            buffer = self._allocate(size)
            return buffer, 0, address_of(buffer)
        # Take the block, so that no other thread cuts the same bytes.
        (buffer, offset, address), self._open = self._open, _FULL  # one step, for threads
        if offset + size > len(buffer):
            buffer = self._allocate(max(size * _LEAVES_PER_BLOCK, _BLOCK_BYTES))
            offset = 0
            address = address_of(buffer)
        self._open = buffer, offset + size, address + size
        return buffer, offset, address

    def clear(self) -> None:
        """Let go of the block that is being filled."""
        self._open = _FULL


def from_heap(nbytes: int) -> Bytes:
    """Ordinary memory, aligned as torch's is, since the rounding of some kernels depends on it."""
    buffer = np.empty(nbytes + ALIGNMENT_BYTES, np.uint8)
    offset = -address_of(buffer) % ALIGNMENT_BYTES
    return buffer[offset : offset + nbytes]
