"""The backend without a device, where pinned means locked in RAM."""

from pinlane.accelerator.fences import PASSED
from pinlane.accelerator.hooks import Fence
from pinlane.accelerator.mapped import MappedMemory
from pinlane.backends.host_facts import HostFacts
from pinlane.system import mappings


class LockedMemory(MappedMemory):
    """Pinning by `mlock`, for accelerators that read ordinary host memory."""

    def register(self, ptr: int, nbytes: int) -> None:
        mappings.lock(ptr, nbytes)
        self._pinned.add(ptr, nbytes)

    def unregister(self, ptr: int, nbytes: int) -> None:
        self._pinned.remove(ptr, nbytes)
        mappings.unlock(ptr, nbytes)


class Host(LockedMemory, HostFacts):
    """The host backend. No device reads its memory, so every fence is complete at once."""

    fork_safe = True

    def record_fence(self) -> Fence:
        return PASSED
