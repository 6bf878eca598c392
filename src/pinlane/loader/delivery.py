"""How a batch gets from its slot to the user: lent as it lies, or copied once."""

import weakref
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import placing
from pinlane.loader import unpacking
from pinlane.loader.pinner import Pinner
from pinlane.loader.stats import Recorder
from pinlane.loader.unpacking import Parcel, Part
from pinlane.memory.budget import Account
from pinlane.system.warn import warn
from pinlane.transport import codec
from pinlane.transport.lending import Lending
from pinlane.transport.slots import Slot, SlotPool

MAX_LENT = 8192  # each is a mapping, and Linux allows a process 65,530


@dataclass(frozen=True)
class Route:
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
    def __init__(self, route: Route, recorder: Recorder) -> None:
        self.route = route
        self._recorder = recorder
        self._lending = Lending(route.hooks, route.pin, route.uploads, route.current_stream)
        late_reader = route.hooks if self._lending.fenced else None
        self.pinner = Pinner(route.hooks if route.pin else None, recorder, late_reader)
        self.lends = self._lending.allowed
        self.pool = SlotPool(route.hooks, self._lending.fenced, self._lending.record)
        weakref.finalize(self, self.pool.close).atexit = False

    def unpack(self, parcel: Parcel, busy: int, copier: Executor | None = None) -> Unpacked:
        """Make the batch's arrays. With a `copier`, they are filled in the background."""
        slot, layout, pinner = parcel.grant.slot, parcel.layout, self.pinner
        self._recorder.spills += self.pool.map(slot, parcel.used)
        self._recorder.bytes += layout.nbytes
        pinner.next_batch()
        payload, copying = parcel.payload(), None
        arrays: list[Any] = [None] * layout.arrays
        # An upload gives the slot back by itself, so there a tiny batch is worth one too.
        if (layout.large or (self.route.uploads and layout.nbytes)) and self._may_lend(slot):
            lent = layout.parts if self.route.uploads else layout.large
            if layout.small and not self.route.uploads:
                unpacking.copy_out(parcel.grant, self._place(layout.small, arrays))
            buffer = self.pool.lend(parcel.grant, busy)
            for part in lent:
                part.view(buffer, part.offset, arrays)
        elif copier is None:
            unpacking.copy_out(parcel.grant, self._place(layout.parts, arrays))
        else:
            copies = self._place(layout.parts, arrays)
            try:
                copying = copier.submit(unpacking.copy_out_on_thread, parcel.grant, copies, arrays)
            except RuntimeError as error:
                if "cannot schedule" not in str(error):  # as it says once the main thread has ended
                    raise
                unpacking.copy_out(parcel.grant, copies)
        return Unpacked(payload, arrays, parcel.pins_itself, pinner.refused, copying)

    def batch(self, unpacked: Unpacked) -> Any:
        if unpacked.copying is not None:
            unpacked.copying.result()
        batch = codec.decode(unpacked.payload, unpacked.arrays)
        if unpacked.refused:
            self._recorder.unpinned += 1
        elif unpacked.pins_itself:
            return self.pinner.let_pin_itself(batch)
        return batch

    def _may_lend(self, slot: Slot) -> bool:
        if slot.spoiled or len(self.pool.slots) >= MAX_LENT or not self.lends():
            return False
        if self.route.pin and not slot.pinned:
            try:
                self.pinner.attempt(self.pool.pin, slot)
            except Warning:  # turned into an error by the user's filter
                raise
            except Exception as error:
                self._lending.can_register = False
                warn(
                    f"The driver of {self.route.hooks} refused to register shared memory "
                    f"({error}). Batches are still pinned, at the cost of one copy each.",
                    RuntimeWarning,
                )
        return self._lending.can_register

    def _place(self, parts: list[Part], arrays: list[Any]) -> list[tuple[int, Part]]:
        """Put views of fresh memory in `arrays`. Returns the address that each part goes to."""
        pinner, copies = self.pinner, []
        if not pinner.has_shelf:
            requests = [(part.nbytes, part.members) for part in parts]
            if placed := pinner.attempt(placing.place, pinner.hooks, requests):
                for part, (address, views) in zip(parts, placed, strict=True):
                    part.put(views, arrays)
                    copies.append((address, part))
                return copies
        for part in parts:
            buffer, offset, address = pinner.reserve(part.nbytes)
            part.view(buffer, offset, arrays)
            copies.append((address, part))
        return copies
