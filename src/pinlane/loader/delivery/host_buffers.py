"""Pinned memory for a loader, which goes on unpinned when there is none."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from pinlane.accelerator.fences import BoundedWaits
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import leaves, nests, tensors
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.loader.collate.default import on_heap
from pinlane.loader.delivery.arena import Arena, from_heap
from pinlane.loader.delivery.policy import RETRY_BATCHES
from pinlane.loader.stats import Recorder
from pinlane.memory import pools
from pinlane.memory.lease import Bytes
from pinlane.pinning import pin, placing
from pinlane.system.warn import warn

T = TypeVar("T")


class HostBuffers:
    """The memory for whatever is not lent: copies out of slots, and batches without workers."""

    def __init__(
        self,
        hooks: AcceleratorHooks | None,
        recorder: Recorder,
        waits: BoundedWaits,
        late_reader: AcceleratorHooks | None = None,
    ) -> None:
        """Without hooks, all memory is ordinary memory. But the heap reuses it at once, so copies
        out of a slot are still fenced for a `late_reader` of pageable memory.
        """
        self.hooks = hooks
        self.refused = False
        """Whether some of the batch in hand could not be pinned."""
        self.has_arena = True
        """False while only torch's pool is safe, whose blocks cannot be shared."""
        self._waits = waits
        self._recorder = recorder
        self._retry_in = 0
        self._warned = False
        self._heap = Arena(from_heap)
        self._arena = self._heap
        if (reader := hooks or late_reader) is not None:
            self._arena = Arena(lambda n: waits.run(pools.allocator_for(reader).allocate, n))

    def next_batch(self) -> None:
        """Call before each batch."""
        self.refused = False
        self._retry_in -= 1
        self.has_arena = self.hooks is None or not (
            self._waits.prefers_torch_pool or placing.uses_torch_pool(self.hooks)
        )

    def release(self) -> None:
        """Let go of the blocks that are being filled."""
        self._arena.clear()
        self._heap.clear()

    def attempt(self, pin: Callable[..., T], *arguments: Any) -> T | None:
        """Call something that pins. Returns None if there is no pinned memory to be had."""
        return self._attempt(self._waits.run, pin, *arguments)

    def _attempt(self, pin: Callable[..., T], *arguments: Any) -> T | None:
        if self._retry_in <= 0:
            try:
                return pin(*arguments)
            except OutOfPinnedMemoryError as error:
                reason = str(error)
            self.note_refusal(reason)
        self.refused = True
        return None

    def note_refusal(self, reason: object) -> None:
        """Go on unpinned for a while, with one warning."""
        self._retry_in, self.refused = RETRY_BATCHES, True
        if not self._warned:
            self._warned = True
            warn(
                f"The DataLoader goes on with batches that are not pinned. {reason}", RuntimeWarning
            )

    def reserve(self, nbytes: int) -> tuple[Bytes, int, int]:
        """A buffer, and the offset and address of `nbytes` in it."""
        room = self._attempt(self._arena.reserve, nbytes) if self.has_arena else None
        return room or self._heap.reserve(nbytes)

    def sink(
        self, shape: tuple[int, ...], dtype: torch.dtype, nbytes: int
    ) -> tuple[Any, Bytes, int, int] | None:
        """Without workers: where collation puts a leaf."""
        if not self.has_arena:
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
        plain: list[torch.Tensor] = []
        nest = nests.Nest(batch, partial(_open_on_host, plain))
        pinned = self._attempt(self._copy_plain, plain) if len(plain) == len(nest.leaves) else None
        pinned = pinned or self.attempt(pin.pinned_leaves, self.hooks, nest.leaves)
        if pinned is None:
            return batch
        self._recorder.bytes = counted + sum([leaf.nbytes for leaf in pinned])
        batch = nest.replace(pinned)
        return self.let_pin_itself(batch) if nest.objects else batch

    def _copy_plain(self, plain: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """A short cut for `pinned_leaves`. None if some of the tensors overlap or are pinned."""
        if self.hooks is None or not self.has_arena:
            return None
        end = 0
        for start, nbytes in sorted([(tensor.data_ptr(), tensor.nbytes) for tensor in plain]):
            if start < end or placing.covers(self.hooks, start, nbytes):
                return None
            end = start + nbytes
        copies = []
        for tensor in plain:
            buffer, offset, _ = self._arena.reserve(tensor.nbytes)
            copy = tensors.contiguous(buffer, offset, tensor.shape, tensor.dtype)
            if copy.stride() != tensor.stride():  # those of axes of size 1 are arbitrary
                copy.as_strided_(tensor.shape, tensor.stride())
            copies.append(copy)
        # Last, since each large copy pushes the interpreter's own data out of the cache.
        return list(map(torch.Tensor.copy_, copies, plain))

    def let_pin_itself(self, batch: Any) -> Any:
        """Call a batch's own `pin_memory()`, as torch's loader does, if torch has the device."""
        # On MPS, most versions of torch raise there or return a tensor on the device.
        if self.hooks is None or self.hooks.torch_device_type in (None, "mps"):
            return batch
        nest = nests.Nest(batch, _open_self_pinning)
        return nest.replace([obj.pin_memory() for obj in nest.leaves])


def _open_on_host(plain: list[torch.Tensor], obj: Any) -> nests.Reduction | None:
    """Lists plain tensors in `plain`. As with workers, one that is on a device stays as it is."""
    if tensors.is_plain(obj):
        plain.append(obj)
        return nests.LEAF
    on_device = isinstance(obj, torch.Tensor) and not obj.is_cpu
    return nests.CLOSED if on_device else leaves.open_leaf(obj)


def _open_self_pinning(obj: Any) -> nests.Reduction | None:
    if leaves.open_leaf(obj) is not None:
        return nests.CLOSED
    return nests.LEAF if hasattr(type(obj), "pin_memory") else None
