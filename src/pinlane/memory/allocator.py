"""The caching allocator: heaps of segments above a vendor's raw allocator."""

import time
from functools import partial
from typing import Any

from numpy.typing import NDArray

from pinlane.accelerator.fences import PASSED, bounded_waits, fencing
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import AcceleratorUnavailableError, OutOfPinnedMemoryError, PinlaneError
from pinlane.memory.allocations import Allocation, AllocationHolder, Handle
from pinlane.memory.budget import Account, budget
from pinlane.memory.heap import Block, Heap, Segment
from pinlane.memory.lease import Lease
from pinlane.memory.quarantine import Quarantine
from pinlane.memory.snapshots import history
from pinlane.memory.snapshots.block_info import AWAITING, FREE, LIVE, BlockInfo
from pinlane.system.locks import Guard
from pinlane.system.mappings import PAGE_BYTES
from pinlane.system.sizes import ALIGNMENT_BYTES, GIB, KIB, MIB, round_up

SMALL_BYTES = 256 * KIB  # smaller blocks have their own heap, or they would hold large segments
SMALL_SEGMENT_BYTES = MIB
CACHE_FACTOR = 1.2  # idle segments go back before the cache grows past this times the live peak
LOADER_CACHE_FACTOR = 4.0  # the same in a loader, where each free would drain the device
IDLE_SECONDS = 30.0
FENCED_BYTES = 256 * MIB  # this much behind fences, and a miss waits instead of growing
UNSAFE_THREAD_BYTES = GIB  # the same for a thread that could break a graph capture by waiting
# With more than both of these waiting for the device, a loader prefers torch's pool.
BEHIND_FENCES = 3
BEHIND_BYTES = 8 * MIB


class _BlockQuarantine(Quarantine[Block]):
    """A quarantine with a short cut for a loop that frees a block and asks for the same size."""

    def take_lone(self, nbytes: int, taken: list[Block]) -> bool:
        """Move the only released block to `taken`, if it has that size and the device is idle."""
        fencing = self._fencing
        released = self.released
        if self._lock.is_mine() or not fencing.has_device_fence:
            return False
        if fencing.has_capture and not fencing.may_wait():
            return False
        with self._lock:
            items = released[:]
            if len(items) != 1 or items[0].requested != nbytes or not (record := fencing.record):
                return False
            if (fence := record()) is not PASSED:
                self._add(fence, items)
                return False
            items[0].segment.used = True
            taken += items
            del released[0]
        return True


class Allocator(AllocationHolder):
    """One accelerator's cache in one pool.

    `_lock` covers the heaps and no driver call. A block that leaves a heap goes straight into the
    list `taken`, which its lease hands to the quarantine when it dies, so Ctrl-C cannot lose it.
    """

    kind = "allocator"
    hooks: AcceleratorHooks

    def __init__(self, hooks: AcceleratorHooks, label: str, account: Account) -> None:
        super().__init__(label, account, hooks)
        self._is_spare = False
        self._raw = hooks.pinned_allocator()
        self._fencing = fencing(hooks)
        self._cached = self._fencing.can_synchronize()
        self._quarantine = _BlockQuarantine(self._fencing)
        self._release_blocks = self._quarantine.released.extend
        self._lock = Guard()
        self._small = Heap()
        self._large = Heap()
        self.reserve_heap = Heap()
        """The segments of `MemPool.reserve`. They serve any size, and stay until the pool dies."""
        self._requested = self._peak_requested = 0
        self._next_sweep = time.monotonic() + IDLE_SECONDS

    def allocate(
        self, nbytes: int, shape: tuple[int, ...] | None = None, typestr: str = "|u1"
    ) -> NDArray[Any]:
        """Return pinned bytes, which go back to the cache once their last view has died.

        With a `shape` and NumPy's `typestr` of its items, they come as such an array.
        """
        if self._lock.is_mine():  # a `__del__` or signal handler has interrupted a heap's change
            spare = Allocator(self.hooks, self.label, self.account)
            spare._is_spare = True
            return spare.allocate(nbytes, shape, typestr)
        nbytes = nbytes or 1
        quarantine = self._quarantine
        taken: list[Block] = []
        lease: Lease = Lease()
        lease.__del__ = partial(self._release_blocks, taken)
        if time.monotonic() > self._next_sweep:
            budget.collect()  # sweeps this cache, and those that nobody allocates from any more
        elif quarantine.released or quarantine.fenced:
            if not self._cached:
                self.collect()
            elif history.on or quarantine.fenced or not quarantine.take_lone(nbytes, taken):
                quarantine.poll()
        if not (taken or self._take(nbytes, taken)):
            self._miss(nbytes, taken)
        if history.on:
            lease.watch = history.lend(self, taken[0].address, nbytes)
        return lease.export(taken[0].address, (nbytes,) if shape is None else shape, typestr)

    def reserve(self, nbytes: int) -> None:
        """Pin one more segment for `reserve_heap`."""
        if not self._cached:
            raise AcceleratorUnavailableError(
                f"The {self.hooks.name} accelerator has no way to wait for its copies, so its "
                "blocks are never reused and nothing can be reserved. Keep the arrays instead."
            )
        size = round_up(nbytes, PAGE_BYTES)
        handle = self.pin(size, lambda: self._raw_allocate(size))
        with self._lock:
            self.reserve_heap.add(handle.allocation.address, size, handle)

    def idle_bytes(self) -> int:
        return sum([heap.free_bytes() for heap in (self._small, self._large, self.reserve_heap)])

    def is_behind(self) -> bool:
        """Whether blocks are piling up behind fences that the device has not reached."""
        if len(self._quarantine.fenced) <= BEHIND_FENCES:
            return False
        self._quarantine.poll()
        return len(self._quarantine.fenced) > BEHIND_FENCES and self._awaiting() >= BEHIND_BYTES

    def requested_bytes(self) -> int:
        return self._requested - sum([block.requested for block in self._dropped()])

    def segments(self) -> list[list[BlockInfo]]:
        dropped = set(self._dropped())

        def info(block: Block) -> BlockInfo:
            state = FREE if block.free else AWAITING if block in dropped else LIVE
            requested = 0 if block.free else block.requested
            return BlockInfo(block.address, block.nbytes, requested, state)

        with self._lock:
            found = [list(map(info, segment.blocks())) for segment in self._segments()]
        return found + [[BlockInfo(r.address, r.nbytes)] for r in self.unused[:] if r.pinned]

    def collect(self) -> None:
        if self._lock.is_mine():
            return
        fencing = self._fencing
        if self._cached and not (self._is_spare or self.account.closed):
            self._quarantine.poll()
            self._give_passed()
        elif fencing.may_wait():
            # No later miss will synchronise for these. Where nothing can, `free` waits.
            if fencing.record is None:
                self._quarantine.wait_for_all()
            self._quarantine.poll()
            self._trim()
        if time.monotonic() > self._next_sweep:
            self._sweep()
        if self.unused and fencing.may_free():  # left by an interrupt
            self.release_unused()

    def reclaim(self) -> None:
        if not (self._lock.is_mine() or self._fencing.is_capturing()):
            self._quarantine.wait_for_all()
            self._give_passed()
            if self._fencing.prepare_to_free():
                self._remove_idle()
                self.release_unused(wait=True)
            self._peak_requested = self._requested

    def settle(self, hooks: AcceleratorHooks) -> None:
        if hooks is self.hooks and not self._lock.is_mine():
            self._quarantine.wait_for_all()
            self._give_passed()

    def _dropped(self) -> list[Block]:
        return self._quarantine.waiting() + self._quarantine.passed

    def _awaiting(self) -> int:
        return sum([block.nbytes for block in self._quarantine.waiting()])

    def _segments(self) -> list[Segment]:
        heaps = self._small, self._large, self.reserve_heap
        return [segment for heap in heaps for segment in heap.segments.values()]

    def _trimmable(self) -> list[Heap]:
        """Return the heaps whose idle segments may go back to the driver."""
        return [self._large, self._small] + [self.reserve_heap] * self.account.closed

    def _take(self, nbytes: int, taken: list[Block], fresh: Handle | None = None) -> bool:
        """Put a block in `taken`, from the cache or from a `fresh` segment, if there is one."""
        passed = self._quarantine.passed
        with self._lock:
            # A lone block of this very size is reused without merging it first.
            lone = len(passed) == 1 and passed[0].requested == nbytes
            if lone and self._cached and not (history.on or fresh):
                passed[0].segment.used = True
                taken += passed
                del passed[0]
                return True
            if passed:
                self._give_passed()
            heap = self._small if nbytes <= SMALL_BYTES else self._large
            block = None
            if fresh is not None:
                segment = heap.add(fresh.allocation.address, fresh.allocation.nbytes, fresh)
                if not self._cached:
                    block = heap.take_whole(segment)
            if self._cached:
                size = round_up(nbytes, ALIGNMENT_BYTES)
                block = self.reserve_heap.take(size) or heap.take(size)
            if block is None:
                return False
            taken += [block]
            block.requested = nbytes
            self._requested += nbytes
            if self._requested > self._peak_requested:
                self._peak_requested = self._requested
        return True

    def _give_passed(self) -> None:
        """Return to their heaps the blocks that the device has finished with."""
        passed = self._quarantine.passed
        with self._lock:
            while passed:
                block = passed[0]
                if history.on:
                    history.note("free_completed", self, block.address, block.requested)
                block.segment.heap.give(block)
                self._requested -= block.requested
                del passed[0]

    def _miss(self, nbytes: int, taken: list[Block]) -> None:
        """Serve a request that the cache could not: wait for a block, or pin a new segment."""
        if self._backlogged(nbytes):
            while self._quarantine.wait_for_oldest():
                if self._take(nbytes, taken):
                    return
        budget.collect()
        if self._take(nbytes, taken):  # other holders may have let blocks go
            return
        exact = size = round_up(nbytes, PAGE_BYTES)
        in_loader = bounded_waits.get() is not None
        if self._cached and nbytes <= SMALL_BYTES:
            size = SMALL_SEGMENT_BYTES
        elif self._cached and in_loader and self._large.idle():  # sizes vary, so leave headroom
            size = round_up(nbytes + nbytes // 4, PAGE_BYTES)
        peak = max(self._peak_requested, self._requested + nbytes)
        factor = LOADER_CACHE_FACTOR if in_loader else CACHE_FACTOR
        spare = SMALL_SEGMENT_BYTES + self.reserve_heap.free_bytes()
        self._trim(keep=int(peak * factor) + spare - size)
        try:
            self._grow(nbytes, taken, size)
            return
        except OutOfPinnedMemoryError:
            pass
        budget.last_try(
            self, exact, lambda: self._take(nbytes, taken) or self._grow(nbytes, taken, exact)
        )

    def _backlogged(self, nbytes: int) -> bool:
        """Whether so much awaits the device that waiting is better than growing."""
        if not self._fencing.thread_may_wait():
            enough = UNSAFE_THREAD_BYTES
        elif self.reserve_heap.segments:  # it was reserved to spare the driver's calls
            return True
        else:
            enough = FENCED_BYTES if self._fencing.record else SMALL_SEGMENT_BYTES // 2
        return self._awaiting() >= max(enough, 4 * nbytes)

    def _grow(self, nbytes: int, taken: list[Block], size: int) -> bool:
        return self._take(nbytes, taken, self.try_pin(size, lambda: self._raw_allocate(size)))

    def _raw_allocate(self, size: int) -> int:
        address = self._raw.allocate(size)
        # Not `isinstance`: Ctrl-C can arrive after any call, and would lose the address.
        if int not in address.__class__.__mro__ or address <= 0:
            raise PinlaneError(
                f"allocate() of the {self.hooks.name} accelerator must return an address or "
                f"raise MemoryError; it returned {address!r}"
            )
        return address

    def _unpin(self, allocation: Allocation) -> None:
        self._raw.free(allocation.address, allocation.nbytes)

    def _sweep(self) -> None:
        """Give back the segments that nobody has used since the last sweep."""
        self._next_sweep = time.monotonic() + IDLE_SECONDS
        self._trim(only_unused=True)
        with self._lock:
            for segment in self._segments():
                segment.used = False

    def _trim(self, keep: int = 0, *, only_unused: bool = False) -> None:
        """Free idle segments down to `keep` bytes, unless freeing is unsafe at this moment."""
        self._give_passed()
        any_idle = self.reserved_bytes > keep and any(map(Heap.idle, self._trimmable()))
        if any_idle and self._fencing.may_free():
            self._remove_idle(keep, only_unused=only_unused)
            self.release_unused(wait=True)

    def _remove_idle(self, keep: int = 0, *, only_unused: bool = False) -> None:
        with self._lock:
            excess = self.reserved_bytes - keep
            for heap in self._trimmable():
                for segment in heap.idle():
                    if excess > 0 and not (only_unused and segment.used):
                        heap.remove(segment)
                        excess -= segment.nbytes
