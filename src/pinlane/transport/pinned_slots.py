"""The registrations of slots, and when those that are no longer used may end."""

from collections.abc import Callable

from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks, SupportsRegister
from pinlane.memory.allocations import Allocation, AllocationHolder
from pinlane.memory.allocator import UNSAFE_THREAD_BYTES
from pinlane.memory.budget import Account
from pinlane.memory.snapshots.block_info import AWAITING, LIVE, BlockInfo, one_block
from pinlane.system.weak_set import ThreadSafeWeakSet
from pinlane.transport.slot import Slot

WARM_UP_BATCHES = 32  # during these, unused registrations end at once
BATCHES_PER_UNREGISTER = 256  # afterwards one ends this often, and the rest with the epoch
UNUSED_FACTOR = 4  # unless they have grown to this many times the slots in use


class PinnedSlots(AllocationHolder):
    """The registered slots of all loaders that share an accelerator and a `MemPool`.

    A slot that is retired or has grown leaves an unused registration. Unregistering drains a
    GPU, so that stays on the books until a good moment.
    """

    kind = "slots"
    hooks: AcceleratorHooks

    def __init__(
        self, hooks: AcceleratorHooks, account: Account, lent: Callable[[], dict[Slot, bool]]
    ) -> None:
        """`lent` lists all lent slots, and tells for each whether its lease is alive."""
        super().__init__("DataLoader slots", account, hooks)
        self._fencing = fencing(hooks)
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

    def unregister_some(self, batches: int) -> None:
        """Keep unused registrations few, while a loader that has made `batches` is running."""
        unused = self._unused_bytes()
        fencing = self._fencing
        if unused > UNUSED_FACTOR * (self.reserved_bytes - unused):
            self.unregister_all()
        elif batches <= WARM_UP_BATCHES:
            self.unregister_if_idle()
        elif (
            batches % BATCHES_PER_UNREGISTER == 0
            and fencing.thread_may_wait()
            and fencing.prepare_to_free()
        ):
            self.release_unused(1)

    def unregister_all(self) -> None:
        """End unused registrations. Where that could break a capture, only once they are many."""
        if self._fencing.thread_may_wait() or self._unused_bytes() >= UNSAFE_THREAD_BYTES:
            self.reclaim()

    def unregister_if_idle(self) -> None:
        """End unused registrations, unless the device is known to be busy."""
        fencing = self._fencing
        if self.unused and fencing.may_free() and (fencing.record is None or fencing.is_idle()):
            self.release_unused()

    def _unused_bytes(self) -> int:
        return sum([allocation.nbytes for allocation in self.unused])

    def segments(self) -> list[list[BlockInfo]]:
        lent = {
            slot.address: one_block(
                slot.address, slot.nbytes, slot.used, LIVE if is_alive else AWAITING
            )
            for slot, is_alive in self._lent().items()
        }
        pinned = self.pinned_allocations()
        return [lent.get(a.address) or one_block(a.address, a.nbytes, 0) for a in pinned]

    def collect(self) -> None:
        """Nothing: the slot pools have a hook in the budget, since not all of them pin."""

    def reclaim(self) -> None:
        if self.unused and self._fencing.prepare_to_free():
            self.release_unused(wait=True)

    def _unpin(self, allocation: Allocation) -> None:
        self._driver.unregister(allocation.address, allocation.nbytes)


all_pinned = ThreadSafeWeakSet[PinnedSlots]()
