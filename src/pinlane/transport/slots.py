"""A loader's slots: free -> granted -> lent -> fenced -> free.

The free slots of pools that have no grant out are the process's cache: other loaders take from
it, and `_trim_cache` bounds it. So a loader that ends in a `break` needs no call to let go.

A slot changes lists in statements with no call between them, so Ctrl-C cannot lose it.
"""

import itertools
from functools import partial

from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.memory import pools
from pinlane.memory.budget import Account, budget
from pinlane.memory.lease import Bytes, Lease
from pinlane.memory.quarantine import Quarantine
from pinlane.memory.snapshots import history
from pinlane.system import forks
from pinlane.system.finalizers import Finalizer
from pinlane.system.locks import Guard
from pinlane.system.mappings import Mapping, grow_file
from pinlane.system.sizes import GIB
from pinlane.system.weak_set import ThreadSafeWeakSet
from pinlane.transport.pinned_slots import PinnedSlots, all_pinned
from pinlane.transport.slot import Grant, Slot, SlotFile, SlotState
from pinlane.transport.slot_size import SlotSize, is_oversized
from pinlane.transport.stream_fences import StreamFences

MAX_FENCED = 2  # with more slots behind fences, the device counts as behind
MAX_REUSABLE_LEASES = 64  # a slot lent beyond this gives up its descriptor, and is never reused
CACHE_SLOTS = 48  # what all idle loaders together may keep
CACHE_BYTES = GIB

_lock = Guard()  # covers the lists of all pools, and no wait or driver call
_clock = itertools.count(1)


class SlotPool:
    """One loader's slots. It grants them to workers, lends them to the user and reuses them."""

    def __init__(
        self,
        hooks: AcceleratorHooks | None,
        account: Account | None = None,
        *,
        pin: bool = False,
        fenced: bool = False,
        current_stream: bool = False,
    ) -> None:
        """`fenced` says whether a device may read a lent slot after its lease has died, and
        `current_stream` that it does so only on the stream that is current in `next()`.
        """
        self.version = 0
        """Changes when a slot leaves `reusable`, so that workers can unmap it."""
        self.reusable: dict[int, SlotFile] = {}
        """The slots that a worker may still be given, by id."""
        self.closed = False
        self.keeps_slots = False
        """Whether its free slots stay out of the cache, as persistent workers have them mapped."""
        self.pinned: PinnedSlots | None = None
        self._slots: dict[int, Slot] = {}
        self._free: list[Slot] = []
        self._returned: list[Slot] = []  # by grants, and by leases that need no fence
        self._size = SlotSize()
        self._batches = 0
        self._last_used = 0
        self._quarantine: Quarantine[Slot] | None = None
        self._streams: StreamFences | None = None
        if hooks is not None:
            self._fencing = fencing(hooks)
            self._fences_unpinned = hooks.reads_pageable_late
            if fenced:
                self._streams = StreamFences(self._fencing) if current_stream else None
                record = self._streams.record if self._streams else None
                self._quarantine = Quarantine(self._fencing, record)
            if pin:
                payer = account or pools.account()
                key = PinnedSlots, hooks
                self.pinned = payer.holder(key, lambda: PinnedSlots(hooks, payer, _lent))
        _pools.add(self)
        if self._quarantine is not None or self.pinned is not None:
            _pools_in_use.add(self)

    def closer(self) -> object:
        """An object whose death closes the pool. A later call of pinlane unpins what is left."""
        return Finalizer(setattr, self, "closed", True), Finalizer(self.reusable.clear)

    def grant(self) -> Grant:
        """A slot for a worker to fill. Never waits, neither for the user nor for the device."""
        if self._returned:
            self._recycle(self._returned)
        if self._streams and self._is_idle():  # an epoch may be beginning
            self._streams.end_epoch()
        if not self._free:
            self._add_slot()
        taken: list[Slot] = []
        grant: Grant = Grant()
        grant.__del__ = partial(self._returned.extend, taken)
        with _lock:
            while not self._free:  # another thread took it
                self._add_slot()
            slot = self._free[-1]
            taken += [slot]
            grant.slot = slot
            slot.state = SlotState.GRANTED
            slot.used = -1
            del self._free[-1]
        return grant

    def map(self, slot: Slot, used: int) -> bool:
        """Make the first `used` bytes addressable. Returns whether the batch outgrew the slot."""
        slot.used = used
        self._batches += 1
        if used != self._size.settled and self._size.observe(used):
            slots = list(self._slots.values())
            self._retire_all([s for s in slots if is_oversized(s.nbytes, self._size.nbytes)])
        if used <= slot.nbytes:
            return False
        # A registered mapping is never resized, and a tensor never spans two: map all of it anew.
        spilled = slot.mapping is not None
        nbytes = self._size.nbytes
        grow_file(slot.descriptor, nbytes)
        mapping = Mapping(nbytes, slot.descriptor)
        slot.registration = None
        slot.mapping = mapping
        slot.address = mapping.address
        slot.nbytes = nbytes
        return spilled

    def lend(self, grant: Grant, busy: int) -> Bytes:
        """The slot's bytes, for the user. `busy` is how many slots the workers need."""
        slot = grant.slot
        quarantine = self._quarantine
        released = self._returned
        pinned = slot.registration is not None
        if quarantine is not None and (pinned or self._fences_unpinned):
            released = quarantine.released
        taken: list[Slot] = []
        lease: Lease = Lease()
        lease.__del__ = partial(released.extend, taken)
        lease.keep = slot.mapping
        slot.stream = self._streams.latest if self._streams else None
        slot.forks_when_lent = forks.children
        slot.state = SlotState.LENT
        taken += [slot]
        del grant.__del__
        if len(self.reusable) > busy + MAX_REUSABLE_LEASES:
            self._forget(slot)
            if released is self._returned and not pinned:  # it can simply die with its lease
                del self._slots[slot.id], lease.__del__
        if history.on and pinned and self.pinned is not None:
            lease.watch = history.lend(self.pinned, slot.address, slot.used)
        return lease.export(slot.address, (slot.used,))

    def begin_step(self) -> bool:
        """In `next()`: fence dropped batches. Returns whether the device is behind."""
        if (quarantine := self._quarantine) is None:
            return False
        if self._streams is not None:
            self._streams.in_next(self._poll)
        elif quarantine.released or quarantine.fenced or quarantine.passed:
            quarantine.poll()
            self._recycle(quarantine.passed)
        groups = quarantine.fenced[: MAX_FENCED + 1]
        return bool(groups) and sum([len(group.items) for group in groups]) > MAX_FENCED

    def wait_for_slot(self) -> None:
        """Wait for the oldest fence, unless a slot is free."""
        if self._quarantine is not None and not (self._free or self._returned):
            self._quarantine.wait_for_oldest()
            self._recycle(self._quarantine.passed)

    def unregister_some(self) -> None:
        """In the middle of an epoch: keep unused registrations few, and seldom drain the device."""
        if self.pinned is not None:
            self.pinned.unregister_some(self._batches)

    def end_epoch(self, keep: bool) -> None:
        """Leave the free slots to the process's cache, or `keep` them."""
        self._last_used = next(_clock)
        self.keeps_slots = keep
        if self._streams:
            self._streams.end_epoch()
        self.collect()
        _trim_cache()
        if self.pinned is not None:
            self.pinned.unregister_all()

    def close(self) -> None:
        """Give back all that no batch uses. Lent slots follow in later calls of pinlane."""
        self.closed = True
        self.version += 1
        self.reusable.clear()
        self.reclaim()
        if self.pinned is not None:
            self.pinned.reclaim()

    def collect(self) -> None:
        """Take back what grants and leases have let go of. Never waits."""
        # Outside `next()`, the stream to fence could be capturing without our seeing it.
        if not self._streams or self._fencing.may_wait():
            self._poll()
        self._recycle(self._returned)
        if self.closed:
            self._retire_all(self._free)
            if not self._slots:
                _pools_in_use.discard(self)

    def reclaim(self) -> None:
        """Wait for fences, and retire all free slots."""
        if self._quarantine is not None:
            self._quarantine.wait_for_all()
            self._recycle(self._quarantine.passed)
        self.collect()
        self._retire_all(self._free)

    def _poll(self) -> None:
        """Fence the slots of dropped batches, and free those whose fences have passed."""
        if (quarantine := self._quarantine) is not None:
            if quarantine.released or quarantine.fenced:
                quarantine.poll()
            if quarantine.passed:
                self._recycle(quarantine.passed)

    def _add_slot(self) -> None:
        """Find a free slot: one whose fence has passed, one from the cache, or a new one."""
        self._last_used = next(_clock)
        for pool in _pools:
            if pool is self or pool.closed or pool._is_cache():
                pool.collect()
        with _lock:
            if self._free or self._take_from_cache():
                return
            _trim_cache(but=self)
            file = SlotFile()
            self.reusable[file.slot.id] = file
            self._slots[file.slot.id] = file.slot
            self._free += [file.slot]

    def _take_from_cache(self) -> bool:
        """Move a free slot here from an idle pool that pins in the same way, if there is one."""
        for pool in _pools:
            if pool.pinned is self.pinned and pool._free and pool._is_cache():
                slot = pool._free[-1]
                if file := pool.reusable.get(slot.id):
                    self.reusable[slot.id] = file
                    self._slots[slot.id] = slot
                    self._free += [slot]
                    del pool._free[-1], pool.reusable[slot.id], pool._slots[slot.id]
                    pool.version += 1
                    return True
        return False

    def _is_idle(self) -> bool:
        """Whether no worker has a slot of this pool to fill."""
        return SlotState.GRANTED not in [file.slot.state for file in list(self.reusable.values())]

    def _is_cache(self) -> bool:
        """Whether other pools may take its free slots."""
        if self._returned:
            self._recycle(self._returned)
        return bool(self.reusable) and not self.keeps_slots and self._is_idle()

    def _recycle(self, slots: list[Slot]) -> None:
        """Empty a list of slots that nothing uses any more."""
        with _lock:
            while slots:
                slot = slots[0]
                if slot.state is SlotState.LENT:
                    # A child forked meanwhile has the batch too, and would see the next one in it.
                    slot.retiring |= slot.forks_when_lent not in (None, forks.children)
                    if history.on and slot.registration is not None and self.pinned is not None:
                        history.note("free_completed", self.pinned, slot.address, slot.used)
                elif slot.used < 0 and self._streams:  # never filled, as after a `break`
                    self._streams.end_epoch()
                slot.state = SlotState.FREE
                slot.stream = None
                slot.used = 0
                if slot.retiring or slot.id not in self.reusable:
                    self._retire(slot)
                else:
                    self._free += [slot]
                del slots[0]

    def _retire_all(self, slots: list[Slot]) -> None:
        """Retire those of these slots that are free now, and the others after their use."""
        with _lock:
            for slot in slots:
                slot.retiring = True
            self._returned += self._free
            del self._free[:]
            self._recycle(self._returned)

    def _retire(self, slot: Slot) -> None:
        """Let go of a slot. Its registration becomes unused, and keeps the mapping till its end."""
        self._forget(slot)
        slot.registration = slot.mapping = None
        self._slots.pop(slot.id, None)

    def _forget(self, slot: Slot) -> None:
        """Close the slot's descriptor, so that no worker is given it again."""
        self.version += 1
        self.reusable.pop(slot.id, None)

    def _dropped(self) -> list[Slot]:
        """The slots whose leases or grants have died, and that are not free yet."""
        quarantine = self._quarantine
        return self._returned + (quarantine.waiting() + quarantine.passed if quarantine else [])


_pools = ThreadSafeWeakSet[SlotPool]()
_pools_in_use: set[SlotPool] = set()  # kept alive, since their slots must wait for fences


def before_fork() -> None:
    """Keep the slots of dropped batches reusable: the child unmaps them, and sees nothing."""
    for pool in _pools:
        pool.collect()
        for slot in pool._dropped():
            if slot.forks_when_lent == forks.children:
                slot.forks_when_lent = None
        if pool.pinned is not None and pool._is_idle():
            pool.pinned.unregister_if_idle()


def _lent() -> dict[Slot, bool]:
    """All lent slots, and for each whether its batch is alive."""
    lent: dict[Slot, bool] = {}
    for pool in _pools:
        dropped = set(pool._dropped())
        slots = list(pool._slots.values())
        lent |= {slot: slot not in dropped for slot in slots if slot.state is SlotState.LENT}
    return lent


def _trim_cache(but: SlotPool | None = None) -> None:
    """Bound what idle pools keep. Those that were used last keep theirs."""
    with _lock:
        slots_left = CACHE_SLOTS
        bytes_left = CACHE_BYTES
        idle = [pool for pool in _pools if pool is not but and pool._is_cache()]
        for pool in sorted(idle, key=lambda pool: -pool._last_used):
            excess = []
            for slot in [file.slot for file in list(pool.reusable.values())]:
                if slots_left and slot.nbytes <= bytes_left:
                    slots_left = slots_left - 1
                    bytes_left = bytes_left - slot.nbytes
                else:
                    excess.append(slot)
            pool._retire_all(excess)
            for slot in excess:  # those that are still lent need no descriptor either
                pool._forget(slot)


def _collect(reclaim: bool) -> None:
    """The budget's hook. With `reclaim`, it waits for fences and empties the cache."""
    if _lock.is_mine():
        return
    for pool in _pools:
        pool.reclaim() if reclaim else pool.collect()
    _trim_cache()
    busy = {pool.pinned for pool in _pools if not pool._is_idle()}
    for pinned in all_pinned:
        if pinned not in busy:
            pinned.unregister_if_idle()


budget.collect_hooks.append(_collect)


@forks.in_child
def _abandon() -> None:
    """Close and unmap all slots, but for the mappings of batches that are still alive."""
    global _lock
    _lock = Guard()
    for pool in _pools:
        pool.closed = True
        pool.reusable.clear()
        for slot in pool._slots.values():
            slot.mapping = None
        forks.kept_alive.append(pool._quarantine)
        pool._quarantine = pool.pinned = None
    for pinned in all_pinned:
        for allocation in pinned.allocations:
            allocation.mapping = None
    _pools.clear()
    all_pinned.clear()
