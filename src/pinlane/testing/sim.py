"""A strict fake accelerator: real bytes, and copies that run only when something waits for them.

Memory that is reused too early therefore always shows as wrong data, and memory that is freed too
early as an error.
"""

import ctypes
import threading
from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pinlane.accelerator.hooks import AcceleratorHooks, Fence, RawAllocator
from pinlane.errors import PinlaneError
from pinlane.system.mappings import Mapping
from pinlane.system.ranges import Ranges


@dataclass(frozen=True)
class _Copy:
    number: int
    host: int
    device: NDArray[np.uint8]


@dataclass(frozen=True)
class _SimFence:
    sim: "Sim"
    number: int

    def done(self) -> bool:
        return self.sim._reached(self.number)

    def wait(self) -> None:
        self.sim._run(self.number)


class Sim(AcceleratorHooks):
    fork_safe = True
    reads_pageable_late = True

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pinned = Ranges()
        self._mappings: dict[int, Mapping] = {}
        self._pending: deque[_Copy] = deque()
        self._queued = 0

    def is_pinned_ptr(self, ptr: int) -> bool:
        return self._pinned.find(ptr) is not None

    def pinned_allocator(self) -> RawAllocator:
        return self

    def allocate(self, nbytes: int) -> int:
        mapping = Mapping(nbytes)
        self.register(mapping.address, nbytes)
        self._mappings[mapping.address] = mapping
        return mapping.address

    def free(self, ptr: int, nbytes: int) -> None:
        self.unregister(ptr, nbytes)
        del self._mappings[ptr]

    def register(self, ptr: int, nbytes: int) -> None:
        if nbytes <= 0 or self._pinned.find(ptr, nbytes):
            raise PinlaneError(f"sim: {nbytes} bytes at {ptr:#x} are empty or pinned already")
        self._pinned.add(ptr, nbytes)

    def unregister(self, ptr: int, nbytes: int) -> None:
        with self._lock:
            if any(ptr <= copy.host < ptr + nbytes for copy in self._pending):
                raise PinlaneError(f"sim: a pending copy still uses the memory at {ptr:#x}")
        self._pinned.remove(ptr, nbytes)

    def read_later(self, ptr: int, nbytes: int) -> NDArray[np.uint8]:
        """Queue a copy that, like `x.to(device, non_blocking=True)`, does not keep its source.

        The returned bytes are filled once something waits for the copy.
        """
        device = np.zeros(nbytes, np.uint8)
        with self._lock:
            self._queued += 1
            self._pending.append(_Copy(self._queued, ptr, device))
        return device

    def record_fence(self) -> Fence:
        return _SimFence(self, self._queued)

    def record_stream_fence(self) -> Fence:
        return self.record_fence()

    def synchronize(self, index: int | None = None) -> None:
        self._run(self._queued)

    def _reached(self, number: int) -> bool:
        with self._lock:
            return not self._pending or self._pending[0].number > number

    def _run(self, number: int) -> None:
        with self._lock:
            while not self._reached(number):
                copy = self._pending.popleft()
                ctypes.memmove(copy.device.ctypes.data, copy.host, copy.device.nbytes)
