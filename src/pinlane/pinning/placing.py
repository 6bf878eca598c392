"""Fresh pinned memory for arrays, from whichever allocator can keep it safe from the device."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from pinlane.accelerator.current import current_accelerator
from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import layout, leaves
from pinlane.arrays.layout import Contents
from pinlane.memory import in_place, pools
from pinlane.memory.allocator import SMALL_BYTES
from pinlane.memory.lease import Bytes, address_of
from pinlane.system import forks
from pinlane.system.sizes import ALIGNMENT_BYTES

slot_bytes: ContextVar[Callable[[int], Bytes] | None] = ContextVar("pinlane_slot", default=None)
"""Allocates in the batch's slot. A DataLoader worker sets it."""


class Placed(NamedTuple):
    """A region in fresh memory."""

    address: int
    arrays: list[Any]
    """Uninitialised views of that memory."""


Place = Callable[[Any, Sequence[Contents]], list[Placed]]
"""The type of `place`, for callers that bring memory of their own."""


def pinning_accelerator() -> AcceleratorHooks | None:
    """The current accelerator. None in a DataLoader worker, which leaves pinning to the trainer."""
    return None if forks.is_worker else current_accelerator()


def uses_torch_pool(hooks: AcceleratorHooks) -> bool:
    """Whether to allocate in torch's pool, as we cannot cheaply tell when a copy has ended."""
    if hooks.torch_device_type is None:
        return False
    waits = fencing(hooks)
    if waits.is_capturing():  # a replay may read the memory, and only torch then never reuses it
        return True
    if waits.can_fence():
        return False
    # A reserve is worth more: its blocks are reused after a wait for the whole device.
    return not pools.allocator_for(hooks).reserve_heap.segments


def covers(hooks: AcceleratorHooks, start: int, nbytes: int) -> bool:
    """Whether these bytes are pinned."""
    if (known := in_place.verdict(hooks, start, start + (nbytes or 1))) is not None:
        return known
    return bool(start and hooks.is_pinned_ptr(start)) and (
        nbytes < 2 or hooks.is_pinned_ptr(start + nbytes - 1)
    )


def allocate(hooks: AcceleratorHooks | None, nbytes: int) -> Bytes:
    """Bytes from the active pool. Without hooks, from the worker's slot or else from the heap."""
    nbytes = nbytes or ALIGNMENT_BYTES
    if hooks is not None:
        return pools.allocator_for(hooks).allocate(nbytes)
    in_slot = slot_bytes.get()
    return in_slot(nbytes) if in_slot else np.empty(nbytes, np.uint8)


def new_storage(hooks: AcceleratorHooks, nbytes: int) -> Any:
    """A pinned torch storage."""
    if uses_torch_pool(hooks):
        return leaves.adapter().from_torch_pool(hooks, nbytes)
    return leaves.adapter().storage(allocate(hooks, nbytes))


def place(hooks: AcceleratorHooks | None, requests: Sequence[Contents]) -> list[Placed]:
    """Make room for regions. Small ones of like size share a block, and never a large one's."""
    torch_pool = hooks if hooks is not None and uses_torch_pool(hooks) else None
    placed: dict[int, Placed] = {}
    by_size: dict[int, list[int]] = {}
    for index, (nbytes, members) in enumerate(requests):
        if torch_pool is not None and leaves.has_tensor(members):
            storage = leaves.adapter().from_torch_pool(torch_pool, nbytes or ALIGNMENT_BYTES)
            placed[index] = Placed(storage.data_ptr(), leaves.views_of_storage(storage, members))
        else:
            by_size.setdefault(max(nbytes, 1024).bit_length() // 2, []).append(index)
    for similar in by_size.values():
        sizes = [requests[index].nbytes for index in similar]
        for batch in layout.batches(sizes, SMALL_BYTES):
            *offsets, _ = layout.offsets([sizes[i] for i in batch])
            buffer = allocate(hooks, offsets[-1] + (sizes[batch[-1]] or ALIGNMENT_BYTES))
            for i, offset in zip(batch, offsets, strict=True):
                arrays = leaves.views(buffer, offset, *requests[similar[i]])
                placed[similar[i]] = Placed(address_of(buffer) + offset, arrays)
    return [placed[index] for index in range(len(requests))]
