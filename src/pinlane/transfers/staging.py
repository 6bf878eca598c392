"""Sends bundles to a device. Those that are not pinned go through a few reused pinned blocks."""

import ctypes
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import leaves
from pinlane.arrays.layout import AddressRange
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.memory import pools
from pinlane.memory.budget import budget
from pinlane.memory.lease import address_of
from pinlane.pinning import placing
from pinlane.system.sizes import KIB, MIB
from pinlane.transfers import in_flight
from pinlane.transfers.coalesce import Bundle
from pinlane.transfers.in_flight import CopiedRange, Copy, Transfer
from pinlane.transfers.interface import DeviceLink

BLOCKS = 4
BLOCK_BYTES = 16 * MIB
SMALLEST_BLOCK_BYTES = 64 * KIB


class StagingBlock(NamedTuple):
    """Host bytes that a copy goes through."""

    address: int
    nbytes: int
    owner: Any
    """The object that keeps the bytes alive."""


def pinned_block(hooks: AcceleratorHooks, nbytes: int) -> StagingBlock:
    """Allocate a pinned staging block."""
    if placing.uses_torch_pool(hooks):
        storage = leaves.adapter().from_torch_pool(hooks, nbytes)
        return StagingBlock(storage.data_ptr(), nbytes, storage)
    buffer = pools.allocator_for(hooks).allocate(nbytes)
    return StagingBlock(address_of(buffer), nbytes, buffer)


class Sender:
    """Sends one call's uploads on one stream, filling a block while the device reads the last.

    With `allocate`, or on a stream that cannot write into existing memory, each bundle is staged
    whole instead, and nothing waits for the device.
    """

    def __init__(
        self, link: DeviceLink, stream: Any, allocate: Callable[[int], StagingBlock] | None = None
    ) -> None:
        self.link = link
        self.stream = stream
        self.last: Transfer | None = None
        self._allocate = allocate or (lambda nbytes: pinned_block(link.hooks, nbytes))
        self._splits = allocate is None and hasattr(stream, "upload_into")
        # All blocks together take at most half of a limit.
        limits = [n // (2 * BLOCKS) for n in (budget.limit, pools.account().limit) if n is not None]
        self._block_bytes = max(min([BLOCK_BYTES, *limits]), SMALLEST_BLOCK_BYTES)
        self._room = BLOCKS * self._block_bytes
        self._busy: deque[tuple[StagingBlock, Transfer]] = deque()

    def send(
        self,
        bundle: Bundle,
        ranges: Sequence[CopiedRange],
        sources: Any,
        memory: Any = None,
        offset: int = 0,
    ) -> Any:
        """Begin to copy a bundle to `offset` in `memory`, or into new memory, and return that.

        `ranges` are the user's bytes that count as in use, and `sources` keeps them alive.
        """
        link = self.link
        stream = self.stream
        done = 0
        if bundle.address is None:
            in_flight.before_reading([AddressRange(r.start, r.nbytes) for r in bundle.regions])
        while done < bundle.nbytes:
            if bundle.address is None:
                block = self._take(bundle.nbytes - done)
                nbytes = min(block.nbytes, bundle.nbytes - done)
                _pack(bundle, done, done + nbytes, block.address)
            else:
                block = StagingBlock(bundle.address, bundle.nbytes, None)
                nbytes = bundle.nbytes
            if memory is None and nbytes == bundle.nbytes:
                memory = stream.upload(block.address, nbytes)
            else:
                memory = stream.allocate(bundle.nbytes) if memory is None else memory
                stream.upload_into(memory, offset + done, block.address, nbytes)
            done += nbytes
            listed = ranges if done == bundle.nbytes else ()
            keep = block.owner, sources, link.keep(memory)
            copy = Copy(link.hooks, stream, False, listed, memory, link.key(memory), nbytes, keep)
            self.last = in_flight.add(copy)
            if self._splits and block.owner is not None:
                self._busy.append((block, self.last))
                self._room -= block.nbytes
        return memory

    def _take(self, nbytes: int) -> StagingBlock:
        """Return a block for up to `nbytes`: a new one while there is room, or else the oldest."""
        if not self._splits:
            return self._allocate(nbytes)
        self.last = None  # it would keep a block from being freed
        while True:
            nbytes = min(nbytes, self._block_bytes)
            if self._busy and nbytes > self._room:
                if block := self._reuse_oldest(nbytes):
                    return block
                continue
            try:
                return self._allocate(nbytes)
            except OutOfPinnedMemoryError:
                if self._busy:
                    self._room = 0
                elif nbytes > SMALLEST_BLOCK_BYTES:  # other memory has taken most of the limit
                    self._block_bytes = nbytes // 2
                else:
                    raise

    def _reuse_oldest(self, nbytes: int) -> StagingBlock | None:
        """Wait for the oldest block. One that is too small is dropped."""
        block, transfer = self._busy.popleft()
        self._room += block.nbytes
        in_flight.wait([transfer])
        return block if block.nbytes >= nbytes else None


def _pack(bundle: Bundle, start: int, end: int, address: int) -> None:
    """Copy the bundle's bytes from `start` to `end` to `address`."""
    for region, offset in zip(bundle.regions, bundle.offsets, strict=True):
        first = max(offset, start)
        last = min(offset + region.nbytes, end)
        if first < last:
            ctypes.memmove(address + first - start, region.start + first - offset, last - first)
