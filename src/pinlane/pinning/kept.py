"""Pinned buffers that are filled again and again, as by offloading and checkpoints."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import leaves
from pinlane.arrays.layout import Contents
from pinlane.arrays.leaves import tensors_on
from pinlane.memory.budget import budget
from pinlane.pinning import placing
from pinlane.pinning.placing import Placed
from pinlane.system.references import references_outside
from pinlane.system.sizes import ALIGNMENT_BYTES
from pinlane.system.weak_set import ThreadSafeWeakSet


class KeptBuffers:
    """Storages that are reused once nothing else refers to them.

    Idle ones are given up at the limit and by `empty_cache`. No fence guards their reuse, so the
    caller must first wait for the device.
    """

    def __init__(self) -> None:
        self._storages: dict[tuple[AcceleratorHooks, int, int], Any] = {}
        """By accelerator, size and address. Whoever pops one has it alone, so there is no lock."""
        _all.add(self)

    def place(self, hooks: AcceleratorHooks, requests: Sequence[Contents]) -> list[Placed]:
        """Give each request a pinned storage of its own, reusing an idle one of the same size."""
        sizes = [request.nbytes or ALIGNMENT_BYTES for request in requests]
        by_size = defaultdict(list)
        for key in reversed(list(self._storages)):
            by_size[key[:2]].append(key)
        storages = []
        for nbytes in sizes:
            keys = by_size[hooks, nbytes]
            storage = None
            while keys and storage is None:
                storage = self._take_if_idle(keys.pop())
            storages.append(storage)
        if any(storage is None for storage in storages):
            self.release_idle()  # the sizes have changed, so the others are of no more use
        placed = []
        for storage, nbytes, request in zip(storages, sizes, requests, strict=True):
            if storage is None:
                storage = placing.new_storage(hooks, nbytes)
            self._storages[hooks, nbytes, storage.data_ptr()] = storage
            arrays = leaves.views_of_storage(storage, request.members)
            placed.append(Placed(storage.data_ptr(), arrays))
        return placed

    def release_idle(self) -> None:
        for key in list(self._storages):
            self._take_if_idle(key)

    def in_use(self) -> bool:
        """Whether a tensor still lies in one of them."""
        return any(map(tensors_on, list(self._storages.values())))

    def clear(self) -> None:
        self._storages.clear()

    def _take_if_idle(self, key: tuple[AcceleratorHooks, int, int]) -> Any:
        box = [self._storages.pop(key, None)]  # a variable would be one more reference
        if box[0] is None or box[0].data_ptr() != key[2]:  # `share_memory_` moves the bytes
            return None
        if tensors_on(box[0]) or references_outside(box):
            self._storages[key] = box[0]
            return None
        return box[0]


_all = ThreadSafeWeakSet[KeptBuffers]()


def _release_idle(reclaiming: bool) -> None:
    for buffers in _all if reclaiming else ():
        buffers.release_idle()


budget.collect_hooks.append(_release_idle)
