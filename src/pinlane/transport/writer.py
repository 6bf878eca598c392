"""The worker's side of a slot: bump allocation in a file that grows as needed."""

import mmap
import os
import weakref
from collections.abc import Collection

import numpy as np

from pinlane.memory.lease import Bytes
from pinlane.system.mappings import PAGE_BYTES, Mapping, grow_file, libc
from pinlane.system.sizes import ALIGNMENT_BYTES, KIB, round_up

_MAP_FIXED = 0x10
_NO_BYTES: Bytes = np.empty(0, np.uint8)


class SlotWriter:
    """A worker's bump allocator in the slot of its current batch, between `begin` and `end`.

    What does not fit makes the file longer, so nothing is fetched or copied twice: the trainer maps
    and pins the larger slot when it arrives.
    """

    def __init__(self) -> None:
        self.used = 0
        self.is_open = False
        self._descriptors: dict[int, int] = {}
        self._mappings: dict[int, Mapping] = {}
        self._slot = self._address = 0
        self._buffer = _NO_BYTES
        self._exports: list[tuple[Mapping, weakref.ref[Bytes]]] = []  # more after a growth

    def learn(self, slot: int, descriptor: int) -> None:
        """Take over the descriptor of a slot that is new to this worker."""
        self._descriptors[slot] = descriptor

    def keep_only(self, slots: Collection[int]) -> None:
        """Close and unmap all other slots."""
        for slot in [slot for slot in self._descriptors if slot not in slots]:
            os.close(self._descriptors.pop(slot))
            self._mappings.pop(slot, None)

    def begin(self, slot: int, nbytes: int) -> None:
        """Open a slot for a batch. `nbytes` is how much of it the trainer has mapped."""
        self._slot = slot
        self.used = 0
        self.is_open = True
        mapping = self._mappings.get(slot)
        if nbytes and (mapping is None or mapping.nbytes < nbytes):
            mapping = Mapping(nbytes, self._descriptors[slot])
        if mapping is not None:
            self._use(mapping)

    def reserve(self, nbytes: int) -> tuple[Bytes, int, int]:
        """The slot's bytes, and the offset and address of `nbytes` that nothing else uses."""
        offset = self.used
        end = offset + round_up(nbytes or 1, ALIGNMENT_BYTES)
        if end > len(self._buffer):
            self._grow(end)
        self.used = end
        return self._buffer, offset, self._address + offset

    def offset_of(self, address: int) -> int | None:
        """Where an address lies in the open slot; None if it lies outside."""
        for mapping, _ in self._exports:
            if 0 <= address - mapping.address < mapping.nbytes:
                return address - mapping.address
        return None

    def append(self, data: bytes) -> int:
        """Store bytes that need no pinning after the arrays. Returns their offset."""
        rest = memoryview(data)
        offset = self.used
        while rest:
            written = os.pwrite(self._descriptors[self._slot], rest, offset)
            rest = rest[written:]
            offset = offset + written
        return self.used

    def end(self) -> bool:
        """Close the slot. Returns whether something in the worker kept a view of it.

        Such a view gets pages of its own, so that later writes to it cannot change the batch.
        """
        exports = self._exports
        self._exports = []
        self._buffer = _NO_BYTES
        self.is_open = False
        kept = False
        for mapping, export in exports:
            if export() is not None:
                kept = True
                _make_private(mapping, self._descriptors[self._slot], self.used)
                self._mappings.pop(self._slot, None)
        return kept

    def _use(self, mapping: Mapping) -> None:
        self._mappings[self._slot] = mapping
        self._buffer = np.asarray(mapping)
        self._address = mapping.address
        self._exports.append((mapping, weakref.ref(self._buffer)))

    def _grow(self, needed: int) -> None:
        needed = round_up(needed, PAGE_BYTES)
        descriptor = self._descriptors[self._slot]
        size = max(needed, 2 * len(self._buffer), 64 * KIB)
        grow_file(descriptor, size)
        # Room beyond what is needed stays a hole, and costs nothing.
        self._use(Mapping(size, descriptor, populate=size == needed))


def _make_private(mapping: Mapping, descriptor: int, nbytes: int) -> None:
    """Turn a mapping of a shared file into a private copy of its first `nbytes`, where it lies."""
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | _MAP_FIXED
    if libc.mmap(mapping.address, mapping.nbytes, access, flags, descriptor, 0) == -1:
        raise MemoryError("The worker has no memory for a copy of what its collate_fn kept.")
    np.asarray(mapping)[:nbytes:PAGE_BYTES] |= 0  # a page is copied when it is first written
