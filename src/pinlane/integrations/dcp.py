"""A stager for `torch.distributed.checkpoint.async_save`."""

import contextlib
import copy
import gc
import time
from typing import Any

import numpy as np
from torch.distributed.checkpoint.staging import AsyncStager

from pinlane.accelerator.current import current_accelerator
from pinlane.arrays import leaves, ndarrays, tensors
from pinlane.arrays.nests import CLOSED, Nest, Reduction
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.pinning.kept import KeptBuffers
from pinlane.transfers import links
from pinlane.transfers.host_copies import host_copies, is_flattenable

__all__ = ["Stager"]

_GRACE_SECONDS = 0.05  # a writer's thread lets go of its tensors only just after `result()` returns


class Stager(AsyncStager):
    """Copies a state dict into pinned buffers, which it keeps from one save to the next.

    Training waits only for that copy. Tied tensors are stored once. Buffers that an earlier save
    still reads are never overwritten: the new save gets others, within the memory limit.

    Example:
        >>> stager = pinlane.integrations.dcp.Stager()
        >>> saving = dcp.async_save(state, checkpoint_id="step-100", async_stager=stager)
        >>> saving.result()  # before the next save, so that it reuses the buffers
    """

    _synchronize_after_execute = False  # `stage` returns only when it has finished

    def __init__(self) -> None:
        self._buffers = KeptBuffers()

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Take a snapshot, after waiting for the device. `async_save` calls this.

        Args:
            state_dict: Any nest of tensors, DTensors, arrays and other values.

        Returns:
            A deep copy whose arrays are pinned. It stays valid for as long as it is kept.

        Raises:
            OutOfPinnedMemoryError: The limit or the driver allows no more.
        """
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._buffers.in_use() and time.monotonic() < deadline:
            time.sleep(0.001)
        links.has_arrays(current_accelerator())
        found = Nest(state_dict, _open).leaves
        try:
            copies = self._copy(found)
        except OutOfPinnedMemoryError as error:
            error.add_note(
                "If an earlier save is still being written, wait for its result() first. If one "
                "has failed, drop its future and its error, which hold its buffers."
            )
            raise
        return copy.deepcopy(state_dict, dict(zip(map(id, found), copies, strict=True)))

    def _copy(self, found: list[Any]) -> list[Any]:
        if self._buffers.in_use():
            with contextlib.suppress(OutOfPinnedMemoryError):
                return host_copies(found, self._buffers, snapshot=True)
            gc.collect()  # a failed save leaves its tensors in a reference cycle
        return host_copies(found, self._buffers, snapshot=True)

    def close(self) -> None:
        """Give up the buffers. Those of an unfinished save go when it ends."""
        self._buffers.clear()


def _open(obj: Any) -> Reduction | None:
    """What cannot go into a buffer, such as a ShardedTensor, is left to `deepcopy`."""
    if isinstance(obj, np.ndarray) and not ndarrays.holds_bytes(obj):
        return None
    if leaves.is_tensor(obj) and (
        obj.is_meta or (tensors.is_wrapper(obj) and not is_flattenable(obj))
    ):
        return CLOSED
    return links.open_array(obj)
