"""A dataset's arrays in shared memory, of which a worker on another machine has only copies.

What the trainer writes to them, such as the epoch, is sent along with its next request. What a
worker writes could reach nobody, so that is an error.
"""

import zlib
from collections.abc import Mapping
from time import monotonic, thread_time
from typing import Any

import numpy as np
import torch

from pinlane.system import torch_private
from pinlane.system.ranges import Ranges
from pinlane.system.sizes import KIB

SMALL_BYTES = 64 * KIB
"""Arrays up to this size are compared at every look."""
_REST = 100  # larger ones take at most a hundredth of the time

Writes = Mapping[int, Any]
"""The new contents of arrays, by their numbers. Large ones travel as Ray's references."""


def is_shared(value: Any, shared: Ranges) -> bool:
    """Whether this is a tensor or an array that can be written, and lies in those addresses."""
    if isinstance(value, torch.Tensor):
        try:
            storage = value.untyped_storage()
            is_found = value.is_cpu and (storage.is_shared() or shared.find(storage.data_ptr()))
        except RuntimeError:  # it is sparse, or a wrapper without memory of its own
            return False
        return bool(is_found and storage.nbytes())
    is_writable = isinstance(value, np.ndarray) and value.size and value.flags.writeable
    return bool(is_writable and shared.find(value.ctypes.data))


class SharedArrays:
    """Finds out which arrays have changed. The trainer and each worker have one, numbered alike."""

    def __init__(self) -> None:
        self.values: list[list[Any]] = []
        """For each number, an array or all the tensors on one storage."""
        self._numbers: dict[int, int] = {}
        self._checksums: list[int] = []
        self._versions: list[int] = []
        self._is_small: list[bool] = []
        self._next_thorough = 0.0

    def add(self, value: Any) -> None:
        is_tensor = isinstance(value, torch.Tensor)
        key = id(value.untyped_storage() if is_tensor else value)
        number = self._numbers.setdefault(key, len(self.values))
        if number == len(self.values):
            self.values.append([])
            self._checksums.append(_checksum(value))
            self._versions.append(0)
            self._is_small.append(_contents(value).nbytes <= SMALL_BYTES)
        self.values[number].append(value)
        self._versions[number] += _version(value)

    def changes(self, thorough: bool = False) -> Writes:
        """Return the arrays that have changed since the last look.

        A large one is read only if torch has counted a write to it, if `thorough`, or from time to
        time, since nothing counts writes through NumPy.
        """
        began = thread_time()
        thorough = thorough or monotonic() >= self._next_thorough
        found = {}
        for number, values in enumerate(self.values):
            version = sum(map(_version, values))
            if thorough or self._is_small[number] or version != self._versions[number]:
                self._versions[number] = version
                if (checksum := _checksum(values[0])) != self._checksums[number]:
                    self._checksums[number] = checksum
                    found[number] = _contents(values[0])
        if thorough:
            self._next_thorough = monotonic() + _REST * (thread_time() - began)
        return found

    def write(self, number: int, contents: np.ndarray[Any, Any]) -> None:
        """In a worker: take over what the trainer has written. That does not count as a change."""
        value = self.values[number][0]
        np.copyto(_contents(value), contents)
        self._checksums[number] = _checksum(value)


def _contents(value: Any) -> np.ndarray[Any, Any]:
    """Return a view of its memory. It is not kept, since `share_memory_()` moves a storage."""
    if isinstance(value, torch.Tensor):
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(value.untyped_storage()).numpy()
    return np.asarray(value)


def _checksum(value: Any) -> int:
    return zlib.crc32(_contents(value).ravel().view(np.uint8).data)


def _version(value: Any) -> int:
    is_counted = isinstance(value, torch.Tensor) and not value.is_inference()
    return int(torch_private.version(value)) if is_counted else 0
