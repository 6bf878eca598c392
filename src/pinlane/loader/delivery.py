"""How a batch gets from its slot to the user: lent as it lies, or copied once. See
docs/architecture.md for the table that this file implements.
"""

import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import leaves, nests, pinning, placing
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.loader import unpacking
from pinlane.loader.collate import on_heap
from pinlane.loader.packing import Piece
from pinlane.loader.stats import Recorder
from pinlane.loader.unpacking import Parcel
from pinlane.memory.budget import Account
from pinlane.system.warn import warn
from pinlane.transport import codec
from pinlane.transport.lending import Lending
from pinlane.transport.slots import Slot, SlotPool

T = TypeVar("T")

MAX_LENT = 8192  # each is a mapping, and Linux allows a process 65,530
RETRY_BATCHES = 64  # a refusal empties every cache, so the next try waits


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
    nbytes: int
    pinned: bool
    copying: Future[None] | None = None


class Delivery:
    def __init__(self, route: Route, recorder: Recorder) -> None:
        self.route = route
        self._recorder = recorder
        self._hooks = hooks = route.hooks
        self._pin_for = hooks if route.pin else None
        self._lending = Lending(hooks, route.pin, route.uploads, route.current_stream)
        self._retry_in = 0
        self._warned = False
        self.pool = SlotPool(hooks, self._lending.fenced, self._lending.record)
        weakref.finalize(self, self.pool.close).atexit = False

    def lends(self) -> bool:
        return self._lending.allowed()

    def unpack(self, parcel: Parcel, busy: int, copier: Executor | None = None) -> Unpacked:
        """Make the batch's arrays. With a `copier`, they are filled in the background."""
        slot, layout = parcel.grant.slot, parcel.layout
        self._recorder.spills += self.pool.map(slot, parcel.used)
        self._retry_in -= 1
        result = Unpacked(
            parcel.payload(), [None] * layout.arrays, parcel.pins_itself, layout.nbytes, True
        )
        lend = (
            bool(layout.large)
            and not slot.spoiled
            and len(self.pool.slots) < MAX_LENT
            and self.lends()
        )
        if lend and self._pin_for and not slot.pinned:
            self._register(slot)
            lend = self._lending.can_register
            result.pinned = slot.pinned or not lend
        if not lend:
            self._copy(parcel, layout.pieces, result, copier)
            return result
        if layout.small and not self.route.uploads:
            self._copy(parcel, layout.small, result, None)
        buffer, arrays = self.pool.lend(parcel.grant, busy), result.arrays
        for offset, nbytes, members, places in (
            layout.pieces if self.route.uploads else layout.large
        ):
            for place, view in zip(
                places, leaves.views(buffer, offset, nbytes, members), strict=True
            ):
                arrays[place] = view
        return result

    def batch(self, unpacked: Unpacked) -> Any:
        if unpacked.copying is not None:
            unpacked.copying.result()
        self._recorder.bytes += unpacked.nbytes
        self._recorder.unpinned += not unpacked.pinned
        batch = codec.decode(unpacked.payload, unpacked.arrays)
        return self._let_pin_itself(batch) if unpacked.pins_itself and unpacked.pinned else batch

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Without workers: where a large leaf is stacked."""
        hooks = self._pin_for
        tensor = self._try(lambda: pinning.empty_tensor(hooks, shape, dtype)) if hooks else None
        return on_heap(shape, dtype) if tensor is None else tensor

    def pin(self, batch: Any) -> Any:
        """Without workers: pin the leaves that were not stacked in pinned memory."""
        self._retry_in -= 1
        if (hooks := self._pin_for) is None or self.route.uploads:  # the uploader packs its own
            return batch
        nest = nests.Nest(batch, leaves.open_leaf)
        pinned = self._try(lambda: pinning.pinned_leaves(hooks, nest.leaves))
        if pinned is None:
            self._recorder.unpinned += 1
            return batch
        self._recorder.bytes += sum([leaf.nbytes for leaf in pinned])
        return self._let_pin_itself(nest.replace(pinned))

    def _copy(
        self, parcel: Parcel, pieces: list[Piece], result: Unpacked, copier: Executor | None
    ) -> None:
        hooks, requests = self._pin_for, [piece[1:3] for piece in pieces]
        placed = self._try(lambda: placing.place(hooks, requests)) if hooks else None
        if placed is None:
            placed, result.pinned = unpacking.place_on_heap(requests), hooks is None
        for piece, (_, views) in zip(pieces, placed, strict=True):
            for place, view in zip(piece[3], views, strict=True):
                result.arrays[place] = view
        if copier is None:
            unpacking.copy_out(parcel.grant, pieces, placed)
        else:
            result.copying = copier.submit(
                unpacking.copy_out_on_thread, parcel.grant, pieces, placed
            )

    def _register(self, slot: Slot) -> None:
        try:
            self._try(lambda: self.pool.pin(slot))
        except Exception as error:
            self._lending.can_register = False
            warn(
                f"The driver of {self._hooks} refused to register shared memory ({error}). "
                "Batches are still pinned, at the cost of one copy each.",
                RuntimeWarning,
            )

    def _try(self, pin: Callable[[], T]) -> T | None:
        if self._retry_in > 0:
            return None
        try:
            return pin()
        except OutOfPinnedMemoryError as error:
            self._retry_in, reason = RETRY_BATCHES, str(error)
        if not self._warned:
            self._warned = True
            warn(
                f"The DataLoader goes on with batches that are not pinned. {reason}", RuntimeWarning
            )
        return None

    def _let_pin_itself(self, batch: Any) -> Any:
        """Stock calls a batch's own `pin_memory()`, which needs torch to have the accelerator."""
        if self._pin_for is None or self._pin_for.torch_device_type is None:
            return batch
        nest = nests.Nest(batch, _open_self_pinning)
        return nest.replace([obj.pin_memory() for obj in nest.leaves])


def _open_self_pinning(obj: Any) -> nests.Recipe | None:
    if leaves.open_leaf(obj) is not None:
        return nests.CLOSED
    return nests.LEAF if hasattr(type(obj), "pin_memory") else None
