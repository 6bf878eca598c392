"""Pinned memory for a loader, which goes on unpinned when there is none."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import leaves, nests, tensors
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.loader.collate.default import on_heap
from pinlane.loader.delivery.shelf import Shelf, from_heap
from pinlane.loader.stats import Recorder
from pinlane.memory import pools
from pinlane.memory.lease import Bytes
from pinlane.pinning import pin, placing
from pinlane.system.warn import warn

T = TypeVar("T")

RETRY_BATCHES = 64  # a refusal empties every cache, so the next try waits


class HostBuffers:
    def __init__(
        self,
        hooks: AcceleratorHooks | None,
        recorder: Recorder,
        late_reader: AcceleratorHooks | None = None,
    ) -> None:
        """Without hooks, all memory is ordinary memory. But the heap reuses it at once, so copies
        out of a slot are still fenced for a `late_reader` of pageable memory.
        """
        self.hooks = hooks
        self.refused = False
        """Whether some of the batch in hand could not be pinned."""
        self.has_shelf = True
        """False while only torch's pool is safe, whose blocks cannot be shared."""
        self._recorder = recorder
        self._retry_in = 0
        self._warned = False
        self._heap = Shelf(from_heap)
        self._shelf = self._heap
        if (reader := hooks or late_reader) is not None:
            self._shelf = Shelf(lambda nbytes: pools.allocator_for(reader).allocate(nbytes))

    def next_batch(self) -> None:
        self.refused = False
        self._retry_in -= 1
        self.has_shelf = self.hooks is None or not placing.uses_torch_pool(self.hooks)

    def rest(self) -> None:
        self._shelf.clear()
        self._heap.clear()

    def attempt(self, pin: Callable[..., T], *arguments: Any) -> T | None:
        if self._retry_in <= 0:
            try:
                return pin(*arguments)
            except OutOfPinnedMemoryError as error:
                reason = str(error)
            self.note_refusal(reason)
        self.refused = True
        return None

    def note_refusal(self, reason: object) -> None:
        self._retry_in, self.refused = RETRY_BATCHES, True
        if not self._warned:
            self._warned = True
            warn(
                f"The DataLoader goes on with batches that are not pinned. {reason}", RuntimeWarning
            )

    def reserve(self, nbytes: int) -> tuple[Bytes, int, int]:
        """A buffer, and the offset and address of `nbytes` in it."""
        room = self.attempt(self._shelf.reserve, nbytes) if self.has_shelf else None
        return room or self._heap.reserve(nbytes)

    def sink(
        self, shape: tuple[int, ...], dtype: torch.dtype, nbytes: int
    ) -> tuple[Any, Bytes, int, int] | None:
        """Without workers: where collation puts a leaf."""
        if not self.has_shelf:
            return None
        buffer, offset, address = self.reserve(nbytes)
        self._recorder.bytes += nbytes
        return tensors.contiguous(buffer, offset, shape, dtype), buffer, offset, address

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Without workers: where a large leaf is stacked."""
        tensor = self.attempt(pin.empty_tensor, self.hooks, shape, dtype) if self.hooks else None
        return on_heap(shape, dtype) if tensor is None else tensor

    def pin(self, batch: Any, counted: int) -> Any:
        """Without workers: pin the rest. `counted` is the recorder's bytes before this batch."""
        nest = nests.Nest(batch, _open_on_host)
        pinned = self.attempt(pin.pinned_leaves, self.hooks, nest.leaves)
        if pinned is None:
            return batch
        self._recorder.bytes = counted + sum([leaf.nbytes for leaf in pinned])
        return self.let_pin_itself(nest.replace(pinned))

    def let_pin_itself(self, batch: Any) -> Any:
        """Stock calls a batch's own `pin_memory()`, which needs torch to have the accelerator."""
        if self.hooks is None or self.hooks.torch_device_type is None:
            return batch
        nest = nests.Nest(batch, _open_self_pinning)
        return nest.replace([obj.pin_memory() for obj in nest.leaves])


def _open_on_host(obj: Any) -> nests.Reduction | None:
    """As with workers, a tensor that is on a device stays as it is."""
    on_device = isinstance(obj, torch.Tensor) and not obj.is_cpu
    return nests.CLOSED if on_device else leaves.open_leaf(obj)


def _open_self_pinning(obj: Any) -> nests.Reduction | None:
    if leaves.open_leaf(obj) is not None:
        return nests.CLOSED
    return nests.LEAF if hasattr(type(obj), "pin_memory") else None
