"""A slot, the right to write to one, and the registrations of all loaders' slots."""

import itertools
import os
from collections.abc import Callable
from enum import Enum, auto

from pinlane.accelerator.fences import Recordable, fencing
from pinlane.accelerator.hooks import AcceleratorHooks, SupportsRegister
from pinlane.memory.block_info import AWAITING, LIVE, BlockInfo, one_block
from pinlane.memory.budget import Account
from pinlane.memory.regions import Handle, Region, RegionHolder
from pinlane.system.finalizers import Finalizer
from pinlane.system.mappings import Mapping, shared_file
from pinlane.system.weak_set import ThreadSafeWeakSet

_ids = itertools.count()


class State(Enum):
    """What a slot is being used for. `LENT` lasts until the slot's fence has passed."""

    FREE = auto()
    GRANTED = auto()
    LENT = auto()


class Slot:
    """One nameless shared file that holds a batch, and the trainer's mapping of it."""

    def __init__(self) -> None:
        self.id = next(_ids)
        self.descriptor = shared_file()
        self.state = State.FREE
        self.mapping: Mapping | None = None
        self.address = self.nbytes = self.used = 0
        self.registration: Handle | None = None
        """Set while the mapping is pinned."""
        self.discarded = False
        """Whether a worker may still write to it, so that it must not even be lent."""
        self.retiring = False
        """Whether its present use is its last."""
        self.forks_when_lent: int | None = None
        """`forks.children` when it was lent; None once no child can have seen the batch."""
        self.stream: Recordable | None = None
        """With `fence="current_stream"`, the stream of the `next()` that lent it."""


class SlotFile(Finalizer):
    """Keeps a slot's descriptor open, and so the slot reusable, for as long as it lives."""

    __slots__ = ("slot",)

    def __init__(self) -> None:
        self.slot = Slot()
        super().__init__(os.close, self.slot.descriptor)


class Grant(Finalizer):
    """The right to a slot until it is lent. Dropping it frees the slot, so whoever holds one for a
    worker keeps it until that worker has replied or been reaped.
    """

    __slots__ = ("slot",)
    slot: Slot

    def discard(self) -> None:
        """Never lend or reuse the slot, because a worker may still write to it."""
        self.slot.discarded = True


class PinnedSlots(RegionHolder):
    """The registered slots of all loaders that share an accelerator and a `MemPool`.

    A slot that is retired or has grown leaves an unused registration. Unregistering drains a
    GPU, so that stays on the books until `SlotPool` finds a good moment.
    """

    kind = "slots"
    hooks: AcceleratorHooks

    def __init__(
        self, hooks: AcceleratorHooks, account: Account, lent: Callable[[], dict[Slot, bool]]
    ) -> None:
        """`lent` lists all lent slots, and tells for each whether its lease is alive."""
        super().__init__("DataLoader slots", account, hooks)
        self.fencing = fencing(hooks)
        self._lent = lent
        all_pinned.add(self)

    @property
    def _driver(self) -> SupportsRegister:
        return self.hooks  # type: ignore[return-value]

    def register(self, slot: Slot) -> None:
        """Pin a slot's mapping."""

        def pin() -> int:
            self._driver.register(slot.address, slot.nbytes)
            return slot.address

        slot.registration = self.pin(slot.nbytes, pin, slot.address, slot.mapping)

    def unused_bytes(self) -> int:
        return sum([region.nbytes for region in self.unused])

    def requested_bytes(self) -> int:
        return sum([b.requested for blocks in self.segments() for b in blocks if b.state == LIVE])

    def segments(self) -> list[list[BlockInfo]]:
        lent = {
            slot.address: one_block(
                slot.address, slot.nbytes, slot.used, LIVE if is_alive else AWAITING
            )
            for slot, is_alive in self._lent().items()
        }
        regions = [region for region in list(self.regions) if region.pinned]
        return [lent.get(r.address) or one_block(r.address, r.nbytes, 0) for r in regions]

    def collect(self) -> None:
        """Nothing: the slot pools have a hook in the budget, since not all of them pin."""

    def reclaim(self) -> None:
        if self.unused and self.fencing.prepare_to_free():
            self.release_unused(wait=True)

    def _unpin(self, region: Region) -> None:
        self._driver.unregister(region.address, region.nbytes)


all_pinned = ThreadSafeWeakSet[PinnedSlots]()
