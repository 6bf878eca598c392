"""The streams and arrays of the `sim` accelerator."""

import ctypes
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from pinlane.accelerator.hooks import DeviceView, Fence
from pinlane.errors import PinlaneError

if TYPE_CHECKING:
    from pinlane.testing.sim import Sim

Memory = NDArray[np.uint8]


@dataclass(frozen=True)
class _Work:
    run: Callable[[], object]
    ptr: int = 0
    nbytes: int = 0


@dataclass(frozen=True)
class _SimFence:
    stream: "SimStream"
    position: int

    def done(self) -> bool:
        return self.stream.finished >= self.position

    def wait(self) -> None:
        self.stream.run_to(self.position)


class SimStream:
    """Waiting for one stream runs no other's work, unless `wait_for` has ordered the two."""

    device = 0

    def __init__(self, sim: "Sim") -> None:
        self.finished = 0
        self._sim = sim
        self._work: deque[_Work] = deque()

    def upload(self, ptr: int, nbytes: int) -> Memory:
        self._sim.check_copy(ptr, nbytes)
        return self.read_later(ptr, nbytes)

    def read_later(self, ptr: int, nbytes: int) -> Memory:
        memory = np.zeros(nbytes, np.uint8)
        with self._sim.lock:
            self._sim.device_memory[id(memory)] = memory
        self._add(_Work(lambda: ctypes.memmove(memory.ctypes.data, ptr, nbytes), ptr, nbytes))
        return memory

    def download(self, memory: Memory, offset: int, ptr: int, nbytes: int) -> None:
        self._sim.check_copy(ptr, nbytes)
        if not 0 <= offset <= memory.nbytes - nbytes:
            raise PinlaneError(f"sim: {nbytes} bytes at offset {offset} lie outside their memory")
        source = memory[offset:]
        self._add(_Work(lambda: ctypes.memmove(ptr, source.ctypes.data, nbytes), ptr, nbytes))

    def record(self) -> Fence:
        with self._sim.lock:
            return _SimFence(self, self.finished + len(self._work))

    def wait_for(self, fence: Fence) -> None:
        if not fence.done():
            self._add(_Work(fence.wait))

    def uses(self, ptr: int, nbytes: int) -> bool:
        return any(w.ptr < ptr + nbytes and ptr < w.ptr + w.nbytes for w in self._work)

    def run_to(self, position: int) -> None:
        with self._sim.lock:
            while self.finished < position:
                self._work[0].run()
                self._work.popleft()
                self.finished += 1

    def _add(self, work: _Work) -> None:
        with self._sim.lock:
            self._work.append(work)
            self._sim.copies += bool(work.nbytes)


class SimArray:
    """An array on the simulated device. As on a real one, the host cannot read it directly."""

    def __init__(self, sim: "Sim", view: DeviceView) -> None:
        self.sim, self.view = sim, view
        self.shape, self.dtype = view.shape, view.dtype

    def __len__(self) -> int:
        return len(self._values())

    def numpy(self) -> NDArray[Any]:
        """A blocking copy on the current stream, as `Tensor.cpu()` is."""
        self.sim.current_stream().record().wait()
        return self._values().copy()

    def _values(self) -> NDArray[Any]:
        view = self.view
        return np.ndarray(view.shape, view.dtype, view.memory, view.offset, view.strides)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("This array is on the sim device. Use pinlane.to_host() first.")

    def __repr__(self) -> str:
        return f"SimArray(shape={self.shape}, dtype={self.dtype})"
