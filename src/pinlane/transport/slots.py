"""The parent's slots: free -> writing -> ready -> leased -> fenced -> free."""

import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks, Fence
from pinlane.memory import history, pools
from pinlane.memory.allocator import UNSAFE_THREAD_BYTES
from pinlane.memory.bounds import bounds
from pinlane.memory.budget import Holder, budget
from pinlane.memory.lease import Bytes, Lease
from pinlane.memory.quarantine import Quarantine, drain
from pinlane.memory.spans import AWAITING, LIVE, Span, one_block
from pinlane.system import forks
from pinlane.system.census import Census
from pinlane.system.mappings import PAGE_BYTES, Mapping, grow_file, shared_file
from pinlane.system.sizes import MIB, round_up

MAX_FENCED = 2  # a device fence waits for compute too: beyond this, wait instead of growing
MAX_REUSABLE_LEASES = 64  # a slot lent beyond this gives up its descriptor, and is never reused
IDLE_GRANTS = 256  # a free slot that was passed over this often goes back to the system
OVERSIZED_USES = 8  # as does one that was four times too large this often in a row

_ids = itertools.count()


class Slot:
    """One nameless shared file, and the parent's mapping of it."""

    def __init__(self) -> None:
        self.id = next(_ids)
        self.descriptor = shared_file()
        self.close = weakref.finalize(self, os.close, self.descriptor)
        """Closes the descriptor. No worker can be given the slot after that."""
        self.close.atexit = False
        self.mapping: Mapping | None = None
        self.address = self.nbytes = self.used = 0
        self.pinned = self.leased = False
        self.spoiled = False
        """Set when a worker has kept a view of it, so that it must be neither lent nor reused."""
        self.forks_when_lent = self.freed_at = self.oversized = 0


class Grant:
    """The right to a slot until it is lent. Dropping it frees the slot, so whoever holds one for a
    worker keeps it until that worker has replied or been reaped.
    """

    __slots__ = ("_returned", "slot")

    def __init__(self, slot: Slot, returned: deque[Slot]) -> None:
        self.slot = slot
        self._returned = returned

    def discard(self) -> None:
        """Never reuse the slot, because a worker may still write to it."""
        self.slot.spoiled = True

    def __del__(self) -> None:
        self._returned.append(self.slot)


_NOWHERE: deque[Slot] = deque(maxlen=0)


class SlotPool(Holder):
    """Needs no lock: a slot is in one deque at a time, and belongs to whoever pops it."""

    kind = "slots"

    def __init__(
        self,
        hooks: AcceleratorHooks | None,
        fenced: bool,
        record: Callable[[], Fence] | None = None,
    ) -> None:
        """`fenced` says whether a device may read a lent slot after its lease has died."""
        self.label = "DataLoader slots"
        self.account = pools.account()
        self.closed = False
        self.version = 0
        """Changes when a slot leaves `reusable`, so that workers can unmap it."""
        self.reusable: dict[int, Slot] = {}
        self.slots = Census[Slot]()
        self._hooks = hooks
        self._quarantine = Quarantine[Slot](fencing(hooks), record) if hooks and fenced else None
        self._own_stream = record is not None
        self._released: deque[Slot] = (
            deque() if self._quarantine is None else self._quarantine.released
        )
        self._returned: deque[Slot] = deque()
        self._free: deque[Slot] = deque()
        self._stale: deque[Mapping] = deque()  # still registered, and of no more use
        self._grants = 0
        # `collect` cannot fence for closed pools of this kind, and waiting for the device could
        # break another thread's graph capture, so it is put off until they have piled up.
        left = [pool for pool in _pools if pool.closed and pool._own_stream]
        if sum(pool.reserved_bytes for pool in left) >= UNSAFE_THREAD_BYTES:
            for pool in left:
                pool.reclaim()
        _pools.add(self)
        if self._quarantine is not None:
            _fenced_pools.add(self)

    def grant(self) -> Grant:
        """Never waits for the user to drop a batch."""
        quarantine = self._quarantine
        if quarantine and self._own_stream:
            self._recycle(quarantine.poll())
        self.collect()
        if (
            not self._free
            and quarantine
            and len(quarantine.waiting()) > MAX_FENCED
            and self._may_wait()
        ):
            self._recycle(quarantine.wait(everything=False))
        self._grants += 1
        try:
            slot = self._free.pop()
        except IndexError:
            slot = Slot()
            self.reusable[slot.id] = slot
            self.slots.add(slot)
        if not self._grants % IDLE_GRANTS:
            self._retire_free(older_than=self._grants - IDLE_GRANTS)
        return Grant(slot, self._returned)

    def map(self, slot: Slot, used: int) -> bool:
        """Make the first `used` bytes addressable. Returns whether the batch outgrew the slot."""
        slot.used = used
        if used <= slot.nbytes:
            slot.oversized = slot.oversized + 1 if slot.nbytes > 4 * used + MIB else 0
            return False
        spilled = slot.mapping is not None
        # A registered mapping is never resized, and a tensor never spans two: map all of it anew.
        nbytes = round_up(used + used // 8 if spilled else used, PAGE_BYTES)
        grow_file(slot.descriptor, nbytes)
        mapping = Mapping(nbytes, slot.descriptor)
        self._unpin(slot)
        slot.mapping, slot.address, slot.nbytes = mapping, mapping.address, nbytes
        return spilled

    def pin(self, slot: Slot) -> None:
        register = self._hooks.register  # type: ignore[union-attr]
        budget.pin(self, slot.nbytes, lambda: register(slot.address, slot.nbytes))
        slot.pinned = True
        bounds(self._hooks).add(slot.address, slot.nbytes)  # type: ignore[arg-type]
        if history.on:
            history.note("segment_alloc", self, slot.address, slot.nbytes)

    def lend(self, grant: Grant, busy: int) -> Bytes:
        """The slot's bytes, for the user. `busy` is how many slots the workers need."""
        slot, grant._returned = grant.slot, _NOWHERE
        slot.leased, slot.forks_when_lent = True, forks.children
        released = self._released
        if len(self.reusable) > busy + MAX_REUSABLE_LEASES:
            self.forget(slot)
            if not slot.pinned and self._quarantine is None:
                released = _NOWHERE  # it can simply die with its lease
        if history.on and slot.pinned:
            released = history.lend(self, slot.address, slot.used, released)
        return np.asarray(Lease(slot.address, slot.used, slot, released))

    def forget(self, slot: Slot) -> None:
        """Never give this slot to a worker again."""
        slot.close()
        self.reusable.pop(slot.id, None)
        self.version += 1

    def close(self) -> None:
        """Safe in a finalizer. The next ordinary call of pinlane unpins what is left."""
        self.closed = True
        for slot in list(self.reusable.values()):
            self.forget(slot)

    def requested_bytes(self) -> int:
        waiting = self._quarantine.waiting() if self._quarantine is not None else ()
        return sum(s.used for s in self.slots if s.pinned and s.leased and s not in waiting)

    def segments(self) -> list[list[Span]]:
        waiting = self._quarantine.waiting() if self._quarantine is not None else ()
        return [
            one_block(s.address, s.nbytes, s.used * s.leased, AWAITING if s in waiting else LIVE)
            for s in self.slots
            if s.pinned
        ] + [one_block(mapping.address, mapping.nbytes, 0) for mapping in self._stale.copy()]

    def collect(self) -> None:
        if self._quarantine is None:
            self._recycle(drain(self._released))
        elif self._quarantine and not self._own_stream:
            # "The current stream" means the one current in `next()`, so only `grant` records it.
            self._recycle(self._quarantine.poll())
        if self._returned:
            self._recycle(drain(self._returned))
        if self.closed:
            self._retire_free()
            if not self.slots:
                _fenced_pools.discard(self)
        if self._stale:
            self._unregister_stale()

    def reclaim(self) -> None:
        if self._quarantine:
            self._recycle(self._quarantine.wait())
        self.collect()
        self._retire_free()

    def _may_wait(self) -> bool:
        return self._own_stream or (self._hooks is not None and fencing(self._hooks).may_wait())

    def _recycle(self, slots: list[Slot]) -> None:
        for slot in slots:
            # A child forked meanwhile may have the batch too, and would see the next one in it.
            seen_by_child = slot.leased and slot.forks_when_lent != forks.children
            if history.on and slot.leased and slot.pinned:
                history.note("free_completed", self, slot.address, slot.used)
            slot.leased = False
            if (
                seen_by_child
                or slot.spoiled
                or slot.oversized >= OVERSIZED_USES
                or not slot.close.alive
            ):
                self._retire(slot)
            else:
                slot.freed_at = self._grants
                self._free.append(slot)

    def _retire_free(self, older_than: int | None = None) -> None:
        for slot in drain(self._free):
            if older_than is None or slot.freed_at < older_than:
                self._retire(slot)
            else:
                self._free.append(slot)

    def _retire(self, slot: Slot) -> None:
        self.forget(slot)
        self._unpin(slot)

    def _unpin(self, slot: Slot) -> None:
        if slot.pinned and slot.mapping is not None:
            slot.pinned = False
            self._stale.append(slot.mapping)
            self._unregister_stale()

    def _unregister_stale(self) -> None:
        if self._hooks is not None and not fencing(self._hooks).is_capturing():
            for mapping in drain(self._stale):
                self._hooks.unregister(mapping.address, mapping.nbytes)  # type: ignore[attr-defined]
                bounds(self._hooks).remove(mapping.address, mapping.nbytes)
                budget.unpinned(self, mapping.nbytes)
                if history.on:
                    history.note("segment_free", self, mapping.address, mapping.nbytes)


_pools = Census[SlotPool]()
_fenced_pools: set[SlotPool] = set()  # kept alive, since unmapping must wait for a fence too


def _tidy(wait: bool) -> None:
    """The budget knows only of the pools that have something pinned."""
    for pool in _pools:
        if not pool.reserved_bytes:
            pool.reclaim() if wait else pool.collect()


budget.keepers.append(_tidy)


@forks.in_child
def _abandon() -> None:
    for pool in _pools:
        pool.close()
        pool._free.clear()
    _pools.clear()
