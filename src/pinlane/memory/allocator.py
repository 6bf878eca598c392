"""The caching allocator: heaps of segments above a vendor's raw allocator."""

import time

import numpy as np

from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import OutOfPinnedMemoryError, PinlaneError
from pinlane.memory import history
from pinlane.memory.bounds import bounds
from pinlane.memory.budget import Account, Holder, budget
from pinlane.memory.heap import Block, Heap, Segment
from pinlane.memory.lease import Bytes, Lease
from pinlane.memory.quarantine import Quarantine
from pinlane.memory.spans import AWAITING, FREE, LIVE, Span
from pinlane.system.locks import Guard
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
    """One accelerator's cache in one pool.

    `_lock` covers the heaps and no driver call. `_returning` is held while memory is on its way
    back, so that a thread at the limit waits for it instead of failing; no cache hit waits for it.
    """

    kind = "allocator"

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
        self._lock, self._returning = Guard(), Guard()
        self._small, self._large = Heap(), Heap()
        self._requested = self._peak_requested = 0
        self._next_sweep = time.monotonic() + IDLE_SECONDS

    def allocate(self, nbytes: int) -> Bytes:
        """Pinned bytes, which return to the cache once their last view has died."""
        if self._lock.is_mine():  # a `__del__` or signal handler has interrupted the heap's surgery
            spare = Allocator(self._hooks, self.label, self.account)
            spare.closed = True
            return spare.allocate(nbytes)
        nbytes, block = nbytes or 1, None
        if time.monotonic() > self._next_sweep:
            budget.collect()  # sweeps this cache, and those that nobody allocates from any more
        elif self._quarantine:
            block = self._collect_for(nbytes)
        block = block or self._take(nbytes) or self._miss(nbytes)
        released = self._quarantine.released
        if history.on:
            released = history.lend(self, block.address, nbytes, released)
        return np.asarray(Lease(block.address, nbytes, block, released))

    def requested_bytes(self) -> int:
        return self._requested - sum(block.requested for block in self._quarantine.waiting())

    def segments(self) -> list[list[Span]]:
        waiting = set(self._quarantine.waiting())

        def span(block: Block) -> Span:
            state = FREE if block.free else AWAITING if block in waiting else LIVE
            return Span(block.address, block.nbytes, 0 if block.free else block.requested, state)

        with self._lock:
            return [list(map(span, segment.blocks())) for segment in self._segments()]

    def collect(self) -> None:
        if self._lock.is_mine() or not self._returning.acquire(False):
            return
        try:
            if self._cached and not self.closed:
                self._give(self._quarantine.poll())
            elif self._fencing.may_wait():
                # No later miss will synchronise for these. Where nothing can, `free` waits.
                fenced = self._fencing.record is not None
                self._give(self._quarantine.poll() if fenced else self._quarantine.wait())
                self._free_idle()
            if time.monotonic() > self._next_sweep:
                self._sweep()
        finally:
            self._returning.release()

    def reclaim(self) -> None:
        if not (self._lock.is_mine() or self._fencing.is_capturing()):
            with self._returning.patiently():
                self._give(self._quarantine.wait())
                self._free_idle()
            self._peak_requested = self._requested

    def settle(self, hooks: AcceleratorHooks) -> None:
        if hooks is self._hooks and not self._lock.is_mine():
            with self._returning.patiently():
                self._give(self._quarantine.wait())

    def _collect_for(self, nbytes: int) -> Block | None:
        """`collect`, but a lone block of this very size, as a loop frees, is reused as it is."""
        if history.on or self.closed or not (self._cached and self._returning.acquire(False)):
            self.collect()
            return None
        try:
            blocks = self._quarantine.poll()
            if len(blocks) == 1 and blocks[0].requested == nbytes:
                blocks[0].segment.used = True
                return blocks[0]
            self._give(blocks)
            return None
        finally:
            self._returning.release()

    def _segments(self) -> list[Segment]:
        return [*self._small.segments.values(), *self._large.segments.values()]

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
        if history.on:
            for block in blocks:
                history.note("free_completed", self, block.address, block.requested)
        with self._lock:
            for block in blocks:
                self._requested -= block.requested
                self._heap(block.requested).give(block)

    def _miss(self, nbytes: int) -> Block:
        if self._backlogged(nbytes):
            with self._returning.patiently():
                while blocks := self._quarantine.wait(everything=False):
                    self._give(blocks)
                    if block := self._take(nbytes):
                        return block
        budget.collect()
        if block := self._take(nbytes):  # other holders may have let blocks go
            return block
        exact = round_up(nbytes, PAGE_BYTES)
        size = SMALL_SEGMENT_BYTES if nbytes <= SMALL_BYTES and self._cached else exact
        if self._fencing.may_wait():
            peak = max(self._peak_requested, self._requested + nbytes)
            self._free_idle(keep=int(peak * CACHE_FACTOR) + SMALL_SEGMENT_BYTES - size)
        try:
            return self._grow(nbytes, size)
        except OutOfPinnedMemoryError:
            pass
        return budget.last_try(self, exact, lambda: self._take(nbytes) or self._grow(nbytes, exact))

    def _backlogged(self, nbytes: int) -> bool:
        """Whether so much awaits the device that waiting is better than growing."""
        if not self._fencing.thread_may_wait():
            enough = UNSAFE_THREAD_BYTES
        else:
            enough = FENCED_BYTES if self._fencing.record else SMALL_SEGMENT_BYTES // 2
        return sum(block.nbytes for block in self._quarantine.waiting()) >= max(enough, 4 * nbytes)

    def _grow(self, nbytes: int, size: int) -> Block:
        address = budget.try_pin(self, size, lambda: self._raw_allocate(size))
        bounds(self._hooks).add(address, size)
        if history.on:
            history.note("segment_alloc", self, address, size)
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
                for segment in self._segments():
                    segment.used = False

    def _free_idle(self, keep: int = 0, *, only_unused: bool = False) -> None:
        if self.reserved_bytes <= keep:
            return
        with self._lock:
            idle = [
                (heap, segment) for heap in (self._large, self._small) for segment in heap.idle()
            ]
        if not idle:
            return
        with self._returning.patiently():
            for heap, segment in idle:  # one by one, so that a `free` that raises loses no others
                if self.reserved_bytes > keep and not (only_unused and segment.used):
                    self._free(heap, segment)

    def _free(self, heap: Heap, segment: Segment) -> None:
        with self._lock:
            if not segment.is_idle() or heap.segments.get(segment.address) is not segment:
                return  # another thread was faster
            heap.remove(segment)
        if history.on:
            history.note("segment_free", self, segment.address, segment.nbytes)
        bounds(self._hooks).remove(segment.address, segment.nbytes)
        self._raw.free(segment.address, segment.nbytes)
        budget.unpinned(self, segment.nbytes)
