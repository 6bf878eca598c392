"""Fresh pinned memory for arrays, from whichever allocator can keep it safe from the device."""

from collections.abc import Sequence
from typing import Any

from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import leaves
from pinlane.arrays.layout import ALIGNMENT_BYTES
from pinlane.arrays.leaves import Member
from pinlane.memory import in_place, pools
from pinlane.memory.allocator import SMALL_BYTES
from pinlane.memory.lease import address_of
from pinlane.system.sizes import round_up

Request = tuple[int, Sequence[Member]]
"""The size of a region, and the arrays in it."""

Placed = tuple[int, list[Any]]
"""The address of a region, and its arrays, not yet filled."""


def uses_torch_pool(hooks: AcceleratorHooks) -> bool:
    """Without a cheap fence of our own, only torch knows when its copies of a tensor end."""
    return hooks.torch_device_type is not None and not fencing(hooks).can_fence()


def covers(hooks: AcceleratorHooks, start: int, nbytes: int) -> bool:
    """Whether these bytes are pinned."""
    if (known := in_place.verdict(hooks, start, start + (nbytes or 1))) is not None:
        return known
    return bool(start and hooks.is_pinned_ptr(start)) and (
        nbytes < 2 or hooks.is_pinned_ptr(start + nbytes - 1)
    )


def place(hooks: AcceleratorHooks, requests: Sequence[Request]) -> list[Placed]:
    """Small regions of like size share a block; a small one never holds a large one's."""
    torch_owned = uses_torch_pool(hooks)
    allocator = pools.allocator_for(hooks)
    placed: dict[int, Placed] = {}
    groups: list[list[int]] = []
    open_groups: dict[int, tuple[list[int], int]] = {}
    for index, (nbytes, members) in enumerate(requests):
        if torch_owned and leaves.has_tensor(members):
            storage = leaves.adapter().from_torch_pool(hooks, nbytes or ALIGNMENT_BYTES)
            placed[index] = storage.data_ptr(), leaves.views_of_storage(storage, members)
            continue
        size_class = max(nbytes, 1024).bit_length() // 2
        group, total = open_groups.get(size_class, ([], 0))
        if not group or total + nbytes > SMALL_BYTES:
            group, total = [], 0
            groups.append(group)
        group.append(index)
        open_groups[size_class] = group, total + nbytes
    for group in groups:
        sizes = [round_up(requests[index][0] or 1, ALIGNMENT_BYTES) for index in group]
        buffer = allocator.allocate(sum(sizes[:-1]) + (requests[group[-1]][0] or sizes[-1]))
        address, offset = address_of(buffer), 0
        for index, size in zip(group, sizes, strict=True):
            placed[index] = address + offset, leaves.views(buffer, offset, *requests[index])
            offset += size
    return [placed[index] for index in range(len(requests))]
