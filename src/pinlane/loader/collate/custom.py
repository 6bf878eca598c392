"""In a worker: running the user's `collate_fn` so that its large results are made in the slot."""

import math
from collections.abc import Callable
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from pinlane.arrays import tensors
from pinlane.loader.collate.default import Collator, on_heap
from pinlane.loader.collate.redirect import JoinRedirect
from pinlane.memory.lease import Bytes
from pinlane.pinning.placing import slot_bytes
from pinlane.system import forks
from pinlane.system.sizes import KIB
from pinlane.transport.writer import SlotWriter

_WORTH_REDIRECTING_BYTES = 256 * KIB


class CustomCollate:
    """Calls a `collate_fn`, during which `default_collate`, `pinlane.empty` and torch's large
    joins allocate in the slot. At any other time they use the heap, since what a dataset
    allocates is no part of the batch.
    """

    def __init__(self, collate_fn: Callable[[Any], Any], writer: SlotWriter) -> None:
        self._collate_fn = collate_fn
        self._writer = writer
        self._thread = get_ident()  # the only one that may use the writer
        self._running = False
        self._uses_slot = collate_fn is not default_collate
        self._may_redirect = self._uses_slot
        self._redirect_bytes = 0
        """How far joins may fill the slot. A loop of them must not grow it without bound."""
        # Now, since changing torch's kernels is not safe once the dataset has started threads.
        self._redirect = JoinRedirect(self._room_for_join) if self._may_redirect else None
        Collator(self._allocate, None, in_worker=True).serve_default_collate()
        slot_bytes.set(self._bytes)
        forks.in_child(self._leave_slot)

    def __call__(self, samples: Any) -> Any:
        self._running = self._uses_slot and self._writer.is_open
        try:
            return self._collate_fn(samples)
        finally:
            self._running = False

    def in_slot(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised tensor in the open slot."""
        buffer, offset, _ = self._writer.reserve(math.prod(shape) * dtype.itemsize)
        return tensors.contiguous(buffer, offset, shape, dtype)

    def adapt(self, copied: int, placed: int, kept: bool) -> None:
        """After a batch: go on allocating in the slot only while that saves copies.

        Args:
            copied: bytes of the batch that had to be copied into the slot.
            placed: bytes of it that were there already.
            kept: whether the worker held on to memory of the slot, which costs a copy too.
        """
        if not self._uses_slot:
            return
        wasted = self._writer.used - copied - placed  # results that were only intermediate
        if self._redirect_bytes:
            self._may_redirect = wasted <= placed
        elif wasted > placed + copied // 4 + _WORTH_REDIRECTING_BYTES:
            self._uses_slot = False
        worth_it = self._redirect_bytes or copied >= _WORTH_REDIRECTING_BYTES
        largest = max(self._redirect_bytes, 3 * (copied + placed))
        self._redirect_bytes = largest if self._may_redirect and worth_it else 0
        self._uses_slot &= not kept

    def _leave_slot(self) -> None:
        """In a child that the `collate_fn` forked: none of its writes may reach the batch."""
        if self._running:
            self._running = False
            self._writer.end()

    def _is_collating(self) -> bool:
        return self._running and get_ident() == self._thread

    def _room_for_join(self) -> Callable[..., torch.Tensor | None] | None:
        return self._allocate_join if self._redirect_bytes and self._is_collating() else None

    def _allocate_join(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        fits = self._writer.used + math.prod(shape) * dtype.itemsize <= self._redirect_bytes
        return self.in_slot(shape, dtype) if fits else None

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return (self.in_slot if self._is_collating() else on_heap)(shape, dtype)

    def _bytes(self, nbytes: int) -> Bytes:
        if not self._is_collating():
            return np.empty(nbytes, np.uint8)
        buffer, offset, _ = self._writer.reserve(nbytes)
        return buffer[offset : offset + nbytes]
