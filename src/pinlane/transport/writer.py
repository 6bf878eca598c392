"""The worker's side of a slot: bump allocation in a file that grows as needed."""

import os
import weakref
from collections.abc import Collection

import numpy as np

from pinlane.memory.lease import Bytes
from pinlane.system.mappings import PAGE_BYTES, Mapping, grow_file
from pinlane.system.sizes import KIB, round_up

ALIGNMENT_BYTES = 64


class SlotWriter:
    """What does not fit spills past the part that the parent has pinned, in the same file.

    So nothing is fetched or copied twice: the parent maps and pins the larger slot on receipt.
    """

    def __init__(self) -> None:
        self.used = 0
        self._mappings: dict[int, Mapping] = {}
        self._slot = self._descriptor = -1
        self._buffers: list[tuple[int, Bytes]] = []  # older ones have views from before a growth

    @property
    def is_open(self) -> bool:
        return self._descriptor >= 0

    def keep_only(self, slots: Collection[int]) -> None:
        self._mappings = {slot: m for slot, m in self._mappings.items() if slot in slots}

    def begin(self, slot: int, descriptor: int, nbytes: int) -> None:
        self._slot, self._descriptor, self.used = slot, descriptor, 0
        mapping = self._mappings.get(slot)
        if nbytes and (mapping is None or mapping.nbytes < nbytes):
            mapping = self._mappings[slot] = Mapping(nbytes, descriptor)
        if mapping is not None:
            self._buffers.append((mapping.address, np.asarray(mapping)))

    def reserve(self, nbytes: int) -> tuple[Bytes, int]:
        """The slot's bytes, and the offset of `nbytes` of them that nothing else uses."""
        offset = self.used
        end = offset + round_up(nbytes or 1, ALIGNMENT_BYTES)
        if not self._buffers or end > len(self._buffers[-1][1]):
            self._grow(end)
        self.used = end
        return self._buffers[-1][1], offset

    def address(self, offset: int) -> int:
        return self._buffers[-1][0] + offset

    def offset_of(self, address: int) -> int | None:
        for start, buffer in self._buffers:
            if start <= address < start + len(buffer):
                return address - start
        return None

    def append(self, data: bytes) -> int:
        """Store bytes that need no pinning after the arrays. Returns their offset."""
        rest, offset = memoryview(data), self.used
        while rest:
            written = os.pwrite(self._descriptor, rest, offset)
            rest, offset = rest[written:], offset + written
        return self.used

    def end(self) -> bool:
        """Returns whether something in the worker still has a view of the slot."""
        os.close(self._descriptor)
        self._descriptor = -1
        exports = [weakref.ref(buffer) for _, buffer in self._buffers]
        self._buffers = []
        return any(export() is not None for export in exports)

    def _grow(self, needed: int) -> None:
        needed = round_up(needed, PAGE_BYTES)
        size = max(needed, 2 * len(self._buffers[-1][1]) if self._buffers else 64 * KIB)
        grow_file(self._descriptor, size)
        # Room beyond what is needed stays a hole, and costs nothing.
        mapping = self._mappings[self._slot] = Mapping(size, self._descriptor, size == needed)
        self._buffers.append((mapping.address, np.asarray(mapping)))
