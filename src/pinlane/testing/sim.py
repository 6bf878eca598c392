"""A strict fake accelerator: real bytes, and copies that run only when something waits for them.

Memory that is reused too early therefore always shows as wrong data, and memory that is freed too
early as an error.
"""

import os
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.accelerator.hooks import DeviceView, Fence
from pinlane.accelerator.mapped import MappedMemory
from pinlane.accelerator.streams import StreamOwner
from pinlane.errors import PinlaneError
from pinlane.system.sizes import GIB
from pinlane.testing.sim_streams import SimArray, SimStream

MEMORY_BYTES = 16 * GIB  # what it reports; the bytes come from the host's heap


class Sim(MappedMemory, StreamOwner[SimStream]):
    """The `sim` backend, on which memory that is reused too early gives wrong data every time.

    It copies real bytes, but a copy runs only when something waits for it.

    Example:
        >>> with pinlane.use_accelerator("sim") as sim:
        ...     on_device = pinlane.to_device(np.arange(3))
        ...     sim.copies, pinlane.to_host(on_device).tolist()
        (1, [0, 1, 2])
    """

    fork_safe = True
    reads_pageable_late = True

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.RLock()
        self.copies = 0
        """How many copies have been queued."""
        self.device_memory: dict[int, tuple[int, object]] = {}
        """The size of each live array on the device, and a weak reference that strikes it out."""

    def register(self, ptr: int, nbytes: int) -> None:
        if nbytes <= 0 or self._pinned.find(ptr, nbytes):
            raise PinlaneError(f"sim: {nbytes} bytes at {ptr:#x} are empty or pinned already")
        self._pinned.add(ptr, nbytes)

    def unregister(self, ptr: int, nbytes: int) -> None:
        with self.lock:
            if any(stream.uses(ptr, nbytes) for stream in self._streams.copy().values()):
                raise PinlaneError(f"sim: a pending copy still uses the memory at {ptr:#x}")
        self._pinned.remove(ptr, nbytes)

    def check_copy(self, ptr: int, nbytes: int) -> None:
        """Refuse what CUDA refuses: a range that is pinned in part, or in two registrations."""
        found = self._pinned.find(ptr, nbytes)
        if nbytes <= 0 or (found and not found[0] <= ptr <= sum(found) - nbytes):
            raise PinlaneError(
                f"sim: the {nbytes} bytes at {ptr:#x} are empty or cross the end of a registration"
            )

    def read_later(self, ptr: int, nbytes: int) -> NDArray[np.uint8]:
        """Queue a copy that, like `x.to(device, non_blocking=True)`, does not keep its source.

        The returned bytes are filled once something waits for the copy.
        """
        return self.current_stream().read_later(ptr, nbytes)

    def record_fence(self) -> Fence:
        return self._record_all()

    def _make_stream(self, index: int, *, default: bool) -> SimStream:
        return SimStream(self)

    def array_of(self, view: DeviceView, stream: Any) -> SimArray:
        return SimArray(self, view)

    def view_of(self, obj: Any) -> tuple[DeviceView, SimStream] | None:
        mine = isinstance(obj, SimArray) and obj.sim is self
        return (obj.view, self.current_stream()) if mine else None

    def device_count(self) -> int:
        return 1

    def device_info(self, index: int | None) -> DeviceInfo:
        return DeviceInfo("pinlane's simulated device", "sim", 1, MEMORY_BYTES, True, False)

    def mem_get_info(self, index: int | None) -> tuple[int, int]:
        return max(MEMORY_BYTES - self._used_bytes(), 0), MEMORY_BYTES

    def list_processes(self, index: int | None) -> ProcessList:
        return ProcessList.of([(os.getpid(), self._used_bytes())])

    def _used_bytes(self) -> int:
        with self.lock:
            return sum(nbytes for nbytes, _ in list(self.device_memory.values()))
