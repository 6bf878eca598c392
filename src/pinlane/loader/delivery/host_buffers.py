"""Pinned memory for a loader, which goes on unpinned when there is none."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pinlane.accelerator.fences import BoundedWaits
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import tensors
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.loader.collate.default import LARGE_BYTES, on_heap
from pinlane.loader.delivery.arena import Arena, from_heap
from pinlane.loader.delivery.policy import RETRY_BATCHES
from pinlane.loader.delivery.separating import pins_itself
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
        """Without `hooks`, nothing is pinned.

        A `late_reader` is an accelerator that copies from unpinned memory asynchronously. The
        heap would reuse memory under such a copy, so that accelerator's allocator is used instead.
        """
        self.hooks = hooks
        # On MPS, most versions of torch raise or return a tensor on the device.
        self.torch_can_pin = hooks is not None and hooks.torch_device_type not in (None, "mps")
        """Whether `Tensor.pin_memory()` works, so that a batch's own method can be called."""
        self.refused = False
        """Whether some of the batch in hand could not be pinned."""
        self.has_arena = True
        """Whether leaves may share a block. They may not while torch's pool has to be used."""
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
        if self.hooks is not None and self.hooks.torch_device_type is not None:
            self.has_arena = not (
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
        self._retry_in = RETRY_BATCHES
        self.refused = True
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

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Without workers: an uninitialised contiguous tensor, pinned if that is possible."""
        if (nbytes := tensor.nbytes) >= LARGE_BYTES or not self.has_arena:
            return self.allocate(tensor.shape, tensor.dtype)
        buffer, offset, _ = self.reserve(nbytes)
        return tensors.contiguous(buffer, offset, tensor.shape, tensor.dtype)

    def pin_arrays(self, arrays: list[Any]) -> list[Any]:
        """Without workers: copy the host arrays that are not pinned, and keep their ties."""
        if self.hooks is None or not arrays:
            return pin.pinned_copies(None, list(arrays))
        pinned = self.attempt(pin.pinned_leaves, self.hooks, arrays)
        return pinned or pin.pinned_copies(None, list(arrays))

    def is_pinned(self, start: int, nbytes: int) -> bool:
        """Whether these bytes are pinned for the loader's accelerator."""
        return self.hooks is not None and placing.covers(self.hooks, start, nbytes)

    def let_pin_itself(self, obj: Any) -> Any:
        """Call an object's own `pin_memory()`, if it has one and torch has the device."""
        return obj.pin_memory() if self.torch_can_pin and pins_itself(obj) else obj
