"""How a batch gets from its slot to the user: lent as it lies, or copied once."""

import weakref
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.loader.delivery import unpacking
from pinlane.loader.delivery.host_buffers import HostBuffers
from pinlane.loader.delivery.policy import Lending
from pinlane.loader.delivery.unpacking import SlotBatch, SlotRegion
from pinlane.loader.stats import Recorder
from pinlane.memory.budget import Account
from pinlane.pinning import placing
from pinlane.system.warn import warn
from pinlane.transport import codec
from pinlane.transport.slots import Grant, Slot, SlotPool

MAX_LENT = 8192  # each is a mapping, and Linux allows a process 65,530


@dataclass(frozen=True)
class DeliveryOptions:
    """The options that decide how slots are used. Slots are kept while it stays the same."""

    hooks: AcceleratorHooks | None
    pin: bool
    uploads: bool
    current_stream: bool
    account: Account


@dataclass(slots=True)
class Unpacked:
    payload: bytes
    arrays: list[Any]
    pins_itself: bool
    refused: bool
    copying: Future[None] | None


class Delivery:
    def __init__(self, options: DeliveryOptions, recorder: Recorder) -> None:
        self.options = options
        self._recorder = recorder
        self._lending = Lending(options.hooks, options.pin, options.uploads, options.current_stream)
        late_reader = options.hooks if self._lending.fenced else None
        self.host_buffers = HostBuffers(
            options.hooks if options.pin else None, recorder, late_reader
        )
        self.lends = self._lending.allowed
        self.pool = SlotPool(options.hooks, self._lending.fenced, self._lending.record)
        weakref.finalize(self, self.pool.close).atexit = False

    @property
    def route(self) -> str:
        """Whether batches are lent or copied, and why."""
        return "lent" if self.lends() else "copied"

    def wait_for_device(self) -> None:
        """Called first in each `next()`. It loses nothing if Ctrl-C interrupts it."""

    def grant(self) -> Grant:
        """A slot for a worker to fill."""
        return self.pool.grant()

    def before_fork(self) -> None:
        """A slot that still counts as lent at a fork is never reused."""
        self.pool.collect()

    def end_epoch(self, keep: bool = False) -> None:
        """Called when an epoch has run to its end."""
        self.host_buffers.rest()

    def close(self) -> None:
        """Give back all that no batch uses."""
        self.host_buffers.rest()
        self.pool.close()
        self.pool.reclaim()

    def unpack(self, slot_batch: SlotBatch, busy: int, copier: Executor | None = None) -> Unpacked:
        """Make the batch's arrays. With a `copier`, they are filled in the background."""
        slot, layout, host_buffers = slot_batch.grant.slot, slot_batch.layout, self.host_buffers
        self._recorder.spills += self.pool.map(slot, slot_batch.used)
        self._recorder.bytes += layout.nbytes
        host_buffers.next_batch()
        payload, copying = slot_batch.payload(), None
        arrays: list[Any] = [None] * layout.arrays
        # An upload gives the slot back by itself, so there a tiny batch is worth one too.
        if (layout.large or (self.options.uploads and layout.nbytes)) and self._may_lend(slot):
            lent = layout.parts if self.options.uploads else layout.large
            if layout.small and not self.options.uploads:
                unpacking.copy_out(slot_batch.grant, self._place(layout.small, arrays))
            buffer = self.pool.lend(slot_batch.grant, busy)
            for part in lent:
                part.view(buffer, part.offset, arrays)
        elif copier is None:
            unpacking.copy_out(slot_batch.grant, self._place(layout.parts, arrays))
        else:
            copies = self._place(layout.parts, arrays)
            try:
                copying = copier.submit(
                    unpacking.copy_out_on_thread, slot_batch.grant, copies, arrays
                )
            except RuntimeError as error:
                if "cannot schedule" not in str(error):  # as it says once the main thread has ended
                    raise
                unpacking.copy_out(slot_batch.grant, copies)
        return Unpacked(payload, arrays, slot_batch.pins_itself, host_buffers.refused, copying)

    def batch(self, unpacked: Unpacked) -> Any:
        if unpacked.copying is not None:
            unpacked.copying.result()
        batch = codec.decode(unpacked.payload, unpacked.arrays)
        if unpacked.refused:
            self._recorder.unpinned += 1
        elif unpacked.pins_itself:
            return self.host_buffers.let_pin_itself(batch)
        return batch

    def _may_lend(self, slot: Slot) -> bool:
        if slot.spoiled or len(self.pool.slots) >= MAX_LENT or not self.lends():
            return False
        if self.options.pin and not slot.pinned:
            try:
                self.host_buffers.attempt(self.pool.pin, slot)
            except Warning:  # turned into an error by the user's filter
                raise
            except Exception as error:
                self._lending.can_register = False
                warn(
                    f"The driver of {self.options.hooks} refused to register shared memory "
                    f"({error}). Batches are still pinned, at the cost of one copy each.",
                    RuntimeWarning,
                )
        return self._lending.can_register

    def _place(self, parts: list[SlotRegion], arrays: list[Any]) -> list[tuple[int, SlotRegion]]:
        """Put views of fresh memory in `arrays`. Returns the address that each part goes to."""
        host_buffers, copies = self.host_buffers, []
        if not host_buffers.has_shelf:
            requests = [(part.nbytes, part.members) for part in parts]
            if placed := host_buffers.attempt(placing.place, host_buffers.hooks, requests):
                for part, (address, views) in zip(parts, placed, strict=True):
                    part.put(views, arrays)
                    copies.append((address, part))
                return copies
        for part in parts:
            buffer, offset, address = host_buffers.reserve(part.nbytes)
            part.view(buffer, offset, arrays)
            copies.append((address, part))
        return copies
