"""The caching allocator: heaps of segments above a vendor's raw allocator."""

import threading
import time

import numpy as np

from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import OutOfPinnedMemoryError, PinlaneError
from pinlane.memory.budget import Account, Holder, budget
from pinlane.memory.heap import Block, Heap, Segment
from pinlane.memory.lease import Bytes, Lease
from pinlane.memory.quarantine import Quarantine
from pinlane.system.mappings import PAGE_BYTES
from pinlane.system.sizes import GIB, KIB, MIB, round_up

ALIGNMENT_BYTES = 64
SMALL_BYTES = 256 * KIB  # smaller blocks have their own heap, or they would hold large segments
SMALL_SEGMENT_BYTES = MIB
CACHE_FACTOR = 1.2  # idle segments go back before the cache grows past this times the live peak
IDLE_SECONDS = 30.0
FENCED_BYTES = 256 * MIB  # this much behind fences, and a miss waits instead of growing
UNSAFE_THREAD_BYTES = GIB  # the same for a thread that could break a graph capture by waiting


class Allocator(Holder):
    """One accelerator's cache in one pool. The lock covers the heaps and no driver call."""

    def __init__(self, hooks: AcceleratorHooks, label: str, account: Account | None = None) -> None:
        self.label = label
        self.account = account
        self.closed = False
        """Set when its pool has died: from then on nothing is cached."""
        self._hooks = hooks
        self._raw = hooks.pinned_allocator()
        self._fencing = fencing(hooks)
        self._cached = self._fencing.can_synchronize()
        self._quarantine: Quarantine[Block] = Quarantine(self._fencing)
        self._lock = threading.Lock()
        self._small, self._large = Heap(), Heap()
        self._requested = self._peak_requested = 0
        self._next_sweep = time.monotonic() + IDLE_SECONDS

    def allocate(self, nbytes: int) -> Bytes:
        """Pinned bytes, which return to the cache once their last view has died."""
        nbytes = nbytes or 1
        if self._quarantine:
            self.collect()
        block = self._take(nbytes) or self._miss(nbytes)
        array = np.asarray(Lease(block.address, nbytes, block, self._quarantine.released))
        if time.monotonic() > self._next_sweep:
            self._sweep()
        return array

    def requested_bytes(self) -> int:
        return self._requested - sum(block.requested for block in self._quarantine.waiting())

    def collect(self) -> None:
        # Where nothing can wait for the device, the vendor's `free` does.
        self._give(self._quarantine.poll() if self._cached else self._quarantine.wait())
        if (self.closed or not self._cached) and self._fencing.may_wait():
            self._free_idle()

    def reclaim(self) -> None:
        if not self._fencing.is_capturing():
            self._give(self._quarantine.wait())
            self._free_idle()
            self._peak_requested = self._requested

    def _heap(self, nbytes: int) -> Heap:
        return self._small if nbytes <= SMALL_BYTES else self._large

    def _take(self, nbytes: int, fresh: tuple[int, int] | None = None) -> Block | None:
        heap = self._heap(nbytes)
        size = round_up(nbytes, ALIGNMENT_BYTES)
        with self._lock:
            if fresh is not None:
                segment = heap.add(*fresh)
                block = heap.take(size) if self._cached else heap.take_whole(segment)
            else:
                block = heap.take(size) if self._cached else None
            if block is not None:
                block.requested = nbytes
                self._requested += nbytes
                if self._requested > self._peak_requested:
                    self._peak_requested = self._requested
        return block

    def _give(self, blocks: list[Block]) -> None:
        with self._lock:
            for block in blocks:
                self._requested -= block.requested
                self._heap(block.requested).give(block)

    def _miss(self, nbytes: int) -> Block:
        if self._backlogged(nbytes):
            while self._quarantine and (blocks := self._quarantine.wait(everything=False)):
                self._give(blocks)
                if block := self._take(nbytes):
                    return block
        budget.collect()
        exact = round_up(nbytes, PAGE_BYTES)
        size = SMALL_SEGMENT_BYTES if nbytes <= SMALL_BYTES and self._cached else exact
        if self._fencing.may_wait():
            peak = max(self._peak_requested, self._requested + nbytes)
            self._free_idle(keep=int(peak * CACHE_FACTOR) + SMALL_SEGMENT_BYTES - size)
        try:
            return self._grow(nbytes, size)
        except OutOfPinnedMemoryError:
            pass
        budget.reclaim()
        return self._take(nbytes) or self._grow(nbytes, exact)

    def _backlogged(self, nbytes: int) -> bool:
        """Whether so much awaits the device that waiting is better than growing."""
        if not self._fencing.thread_may_wait():
            enough = UNSAFE_THREAD_BYTES
        else:
            enough = FENCED_BYTES if self._fencing.record else SMALL_SEGMENT_BYTES // 2
        return sum(block.nbytes for block in self._quarantine.waiting()) >= max(enough, 4 * nbytes)

    def _grow(self, nbytes: int, size: int) -> Block:
        address = budget.try_pin(self, size, lambda: self._raw_allocate(size))
        block = self._take(nbytes, fresh=(address, size))
        assert block is not None
        return block

    def _raw_allocate(self, size: int) -> int:
        address = self._raw.allocate(size)
        if not isinstance(address, int) or address <= 0:
            raise PinlaneError(
                f"allocate() of the {self._hooks.name} accelerator must return an address or "
                f"raise MemoryError; it returned {address!r}"
            )
        return address

    def _sweep(self) -> None:
        """Give back the segments that nobody has used since the last sweep."""
        self._next_sweep = time.monotonic() + IDLE_SECONDS
        if self._fencing.may_wait():
            self._free_idle(only_unused=True)
            with self._lock:
                for heap in (self._small, self._large):
                    for segment in heap.segments.values():
                        segment.used = False

    def _free_idle(self, keep: int = 0, *, only_unused: bool = False) -> None:
        excess = self.reserved_bytes - keep
        if excess <= 0:
            return
        doomed: list[Segment] = []
        with self._lock:
            for heap in (self._large, self._small):
                for segment in heap.idle():
                    if excess > 0 and not (only_unused and segment.used):
                        heap.remove(segment)
                        doomed.append(segment)
                        excess -= segment.nbytes
        for segment in doomed:
            self._raw.free(segment.address, segment.nbytes)
            budget.unpinned(self, segment.nbytes)
