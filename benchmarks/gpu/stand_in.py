"""A fake GPU for rehearsing the driver's rows, on the tests' stand-in for libcuda."""

import numpy as np

from benchmarks.gpu.driver import MIB, Gpu


class StandInGpu(Gpu):
    """The stand-in has no kernels, but its copies stay pending until something waits for them."""

    slot_bytes = MIB
    pool_bytes = 4 * MIB

    def __init__(self) -> None:
        super().__init__()
        self._source = self.hooks.allocate(64)
        self._target = np.zeros(64, np.uint8)

    def device_memory(self, nbytes: int) -> int:
        self._memory = np.zeros(nbytes, np.uint8)
        return self._memory.ctypes.data

    def read_back(self) -> np.ndarray:
        return self._memory

    def launch_long_kernel(self) -> None:
        self.copy(self._target.ctypes.data, self._source, self._target.nbytes)
