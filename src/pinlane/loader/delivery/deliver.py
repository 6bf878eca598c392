"""How a batch gets from its slot to the user: lent as it lies, or copied once."""

import functools
import pickle
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from pinlane.accelerator.fences import BoundedWaits, Recordable
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.loader.delivery import unpacking
from pinlane.loader.delivery.host_buffers import HostBuffers
from pinlane.loader.delivery.pacing import Pacer
from pinlane.loader.delivery.policy import LendingPolicy
from pinlane.loader.delivery.separating import map_like_torch, unchanged
from pinlane.loader.delivery.unpacking import SlotBatch, SlotRegion
from pinlane.loader.stats import Recorder
from pinlane.memory import in_place, pools
from pinlane.memory.budget import Account, budget
from pinlane.pinning import placing
from pinlane.system.sizes import format_size
from pinlane.system.warn import warn
from pinlane.transport import slots
from pinlane.transport.pinned_slots import PinnedSlots
from pinlane.transport.slot import Grant, Slot

_warned_of_fork = False


@dataclass(frozen=True)
class DeliveryOptions:
    """The options that decide how slots are used. Slots are kept while it stays the same."""

    hooks: AcceleratorHooks | None
    pin: bool
    uploads: bool
    current_stream: bool
    account: Account


class Delivery:
    """One loader's slots and buffers. None of its calls waits for the device without limit."""

    def __init__(self, options: DeliveryOptions, recorder: Recorder) -> None:
        hooks = options.hooks
        pin = options.pin
        self.options = options
        self._recorder = recorder
        self._policy = policy = LendingPolicy(hooks, pin, options.uploads, options.current_stream)
        self.copies = False
        """Whether the latest batch from a worker had to take the one-copy route."""
        self._waits = BoundedWaits(recorder, options.uploads or options.current_stream)
        self.host_buffers = HostBuffers(
            hooks if pin else None, recorder, self._waits, hooks if policy.fenced else None
        )
        self.pool = slots.SlotPool(
            hooks,
            options.account,
            pin=pin,
            fenced=policy.fenced,
            current_stream=policy.fences_one_stream,
        )
        self._closer = self.pool.closer()
        self._pacer = Pacer()
        self._warned_of_refusal = False

    @property
    def route(self) -> str:
        """A sentence that says whether batches are lent or copied, and why."""
        return self._policy.explain()

    def wait_for_device(self) -> None:
        """Called first in each `next()`. It loses nothing if Ctrl-C interrupts it.

        When the device is behind, batches go to torch's pool. Without one, it waits briefly.
        """
        pool = self.pool
        behind = pool.begin_step()
        if self._policy.has_torch_pool:
            self._policy.device_is_behind = behind
            allocator = pools.allocator_for(self.options.hooks)  # type: ignore[arg-type]
            self._waits.prefers_torch_pool = behind or allocator.is_behind()
        elif behind:
            self._waits.run(pool.wait_for_slot)
        if pool.pinned is not None and pool.pinned.unused:
            self._waits.run(pool.unregister_some)

    def keep_pace(self, stream: Recordable) -> None:
        """With `device=`: wait until the stream that uses the batches is only a few behind."""
        self._waits.run(self._pacer.step, stream)

    def granter(self) -> Callable[[], Grant]:
        """Return the function that gives a slot for a worker to fill. That never waits."""
        self._policy.has_workers = True
        grant = self.pool.grant
        return functools.partial(self._waits.run, grant) if self._waits.own_streams else grant

    def before_fork(self) -> None:
        """Called before workers are forked."""
        global _warned_of_fork
        self._waits.run(slots.before_fork)
        if not _warned_of_fork and (nbytes := in_place.private_bytes()):
            _warned_of_fork = True
            warn(
                f"DataLoader workers are being forked while {format_size(nbytes)} of private "
                "memory is pinned in place. Linux copies such pages for each worker; on kernels "
                "before 5.9, gVisor and WSL the device may instead read stale data after your next "
                "write. Pin after the workers have started (persistent_workers=True), call "
                "share_memory_() before pin_in_place(), or pass multiprocessing_context='spawn'.",
                RuntimeWarning,
            )

    def end_epoch(self, keep: bool = False) -> None:
        """Called when an epoch has run to its end. Without `keep`, its slots go to the cache."""
        self.host_buffers.release()
        self._waits.run(self.pool.end_epoch, keep)

    def close(self) -> None:
        """Give back all that no batch uses."""
        self.host_buffers.release()
        self._waits.run(self.pool.close)

    def unpack(self, batch: SlotBatch, busy: int, copier: Executor | None = None) -> None:
        """Make the batch's arrays. With a `copier`, they are filled in the background.

        `busy` is how many slots the workers need.
        """
        grant, batch.grant = batch.grant, None  # one step, for Ctrl-C
        assert grant is not None
        slot = grant.slot
        layout = batch.layout
        self._recorder.spills += self.pool.map(slot, batch.used)
        self._recorder.bytes += layout.nbytes
        self.host_buffers.next_batch()
        if type(batch.body) is tuple:
            batch.body = unpacking.read_pickle(grant, *batch.body)
        arrays: list[Any] = [None] * layout.arrays
        if self._policy.lends(layout.nbytes, bool(layout.large)) and (
            slot.registration is not None or self._pin(slot)
        ):
            lent = layout.regions if self.options.uploads else layout.large
            if layout.small and not self.options.uploads:
                unpacking.copy_out(grant, self._place(layout.small, arrays))
            unpacking.view_in_slot(lent, self.pool.lend(grant, busy), arrays)
        elif copier is None:
            unpacking.copy_out(grant, self._place(layout.regions, arrays))
        else:
            copies = self._place(layout.regions, arrays)
            try:
                batch.copying = copier.submit(unpacking.copy_out_on_thread, grant, copies, arrays)
            except RuntimeError as error:
                if "cannot schedule" not in str(error):  # as it says once the main thread has ended
                    raise
                unpacking.copy_out(grant, copies)
        self.copies = self._policy.is_blocked
        batch.arrays = arrays
        batch.refused = self.host_buffers.refused

    def assemble(self, unpacked: SlotBatch) -> Any:
        """Put the batch together, after waiting for a copy in the background."""
        if unpacked.copying is not None:
            unpacked.copying.result()
        assert isinstance(unpacked.body, bytes)
        batch = pickle.loads(unpacked.body, buffers=unpacked.arrays)  # see `codec.Encoder`
        if unpacked.refused:
            self._recorder.unpinned += 1
        elif unpacked.pins_itself:
            return map_like_torch(batch, unchanged, self.host_buffers.let_pin_itself)
        return batch

    def _pin(self, slot: Slot) -> bool:
        """Register the slot if need be. Returns False if the batch should be copied instead."""
        if (pinned := self.pool.pinned) is None:
            return True
        refusal = self.host_buffers.attempt(_register, pinned, slot)
        if refusal is None:  # pinned; or there is no pinned memory at all, so a copy gains nothing
            return True
        self._policy.note_refusal(refusal)
        if not self._warned_of_refusal:
            self._warned_of_refusal = True
            warn(
                f"The driver of {self.options.hooks} refused to register shared memory "
                f"({refusal}). Batches are still pinned, at the cost of one copy each.",
                RuntimeWarning,
            )
        return False

    def _place(self, regions: list[SlotRegion], arrays: list[Any]) -> list[tuple[int, SlotRegion]]:
        """Put views of fresh memory in `arrays`. Returns the address that each region goes to."""
        host_buffers = self.host_buffers
        copies = []
        if not host_buffers.has_arena:
            requests = [region.contents() for region in regions]
            if placed := host_buffers.attempt(placing.place, host_buffers.hooks, requests):
                for region, (address, views) in zip(regions, placed, strict=True):
                    region.put(views, arrays)
                    copies.append((address, region))
                return copies
        for region in regions:
            buffer, offset, address = host_buffers.reserve(region.nbytes)
            region.view(buffer, offset, arrays)
            copies.append((address, region))
        return copies


def _register(pinned: PinnedSlots, slot: Slot) -> Exception | None:
    """Returns the error of a driver that refuses the slot, but would pin memory of its own."""
    try:
        pinned.register(slot)
    except OutOfPinnedMemoryError as error:
        if not budget.has_room(pinned, slot.nbytes):
            raise
        pools.allocator_for(pinned.hooks).allocate(slot.nbytes)  # raises if nothing can be pinned
        return error.with_traceback(None)
    except Warning:  # turned into an error by the user's filter
        raise
    except Exception as error:
        return error.with_traceback(None)
    return None
