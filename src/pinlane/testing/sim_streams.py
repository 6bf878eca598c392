"""The streams and arrays of the `sim` accelerator."""

import ctypes
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from pinlane.accelerator.hooks import DeviceView, Fence
from pinlane.errors import PinlaneError

Memory = NDArray[np.uint8]


class SimState(Protocol):
    """What streams and arrays need from their `Sim`."""

    lock: "threading.RLock"
    copies: int
    device_memory: dict[int, tuple[int, object]]

    def check_copy(self, ptr: int, nbytes: int) -> None: ...
    def current_stream(self) -> "SimStream": ...


@dataclass(frozen=True)
class _Work:
    """One queued step of a stream, and the host bytes that it uses."""

    run: Callable[[], object]
    ptr: int = 0
    nbytes: int = 0


@dataclass(frozen=True)
class _SimFence:
    """A position in a stream. Waiting for it runs the work up to there."""

    stream: "SimStream"
    position: int

    def done(self) -> bool:
        return self.stream.finished >= self.position

    def wait(self) -> None:
        self.stream.run_to(self.position)


class SimStream:
    """A queue of copies. Waiting for it runs no other stream's, unless `wait_for` orders them."""

    device = 0

    def __init__(self, sim: SimState) -> None:
        self.finished = 0
        self._sim = sim
        self._work: deque[_Work] = deque()

    def upload(self, ptr: int, nbytes: int) -> Memory:
        self._sim.check_copy(ptr, nbytes)
        return self.read_later(ptr, nbytes)

    def allocate(self, nbytes: int) -> Memory:
        memory = np.zeros(nbytes, np.uint8)
        with self._sim.lock:
            strike_out = functools.partial(self._sim.device_memory.pop, id(memory))
            self._sim.device_memory[id(memory)] = nbytes, weakref.ref(memory, strike_out)
        return memory

    def read_later(self, ptr: int, nbytes: int) -> Memory:
        memory = self.allocate(nbytes)
        self._add(_Work(lambda: ctypes.memmove(memory.ctypes.data, ptr, nbytes), ptr, nbytes))
        return memory

    def upload_into(self, memory: Memory, offset: int, ptr: int, nbytes: int) -> None:
        target = self._checked(memory, offset, ptr, nbytes)
        self._add(_Work(lambda: ctypes.memmove(target.ctypes.data, ptr, nbytes), ptr, nbytes))

    def download(self, memory: Memory, offset: int, ptr: int, nbytes: int) -> None:
        source = self._checked(memory, offset, ptr, nbytes)
        self._add(_Work(lambda: ctypes.memmove(ptr, source.ctypes.data, nbytes), ptr, nbytes))

    def _checked(self, memory: Memory, offset: int, ptr: int, nbytes: int) -> Memory:
        """Return the device's side of a copy, if a driver would accept both sides."""
        self._sim.check_copy(ptr, nbytes)
        if not 0 <= offset <= memory.nbytes - nbytes:
            raise PinlaneError(f"sim: {nbytes} bytes at offset {offset} lie outside their memory")
        return memory[offset:]

    def record(self) -> Fence:
        with self._sim.lock:
            return _SimFence(self, self.finished + len(self._work))

    def wait_for(self, fence: Fence) -> None:
        if not fence.done():
            self._add(_Work(fence.wait))

    def uses(self, ptr: int, nbytes: int) -> bool:
        """Whether a pending copy reads or writes any of these host bytes."""
        return any(w.ptr < ptr + nbytes and ptr < w.ptr + w.nbytes for w in self._work)

    def run_to(self, position: int) -> None:
        """Run queued work until this many steps have finished."""
        with self._sim.lock:
            while self.finished < position:
                self._work[0].run()
                del self._work[0]  # not a call, after which Ctrl-C could skip the count
                self.finished += 1

    def _add(self, work: _Work) -> None:
        with self._sim.lock:
            self._work.append(work)
            self._sim.copies += bool(work.nbytes)


class SimArray:
    """An array on the simulated device. As on a real one, the host cannot read it directly."""

    def __init__(self, sim: SimState, view: DeviceView) -> None:
        self.sim = sim
        self.view = view
        self.shape = view.shape
        self.dtype = view.dtype

    def __len__(self) -> int:
        return len(self._values())

    def numpy(self) -> NDArray[Any]:
        """Copy to the host on the current stream and wait, as `Tensor.cpu()` does."""
        self.sim.current_stream().record().wait()
        return self._values().copy()

    def _values(self) -> NDArray[Any]:
        view = self.view
        return np.ndarray(view.shape, view.dtype, view.memory, view.offset, view.strides)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("This array is on the sim device. Use pinlane.to_host() first.")

    def __repr__(self) -> str:
        return f"SimArray(shape={self.shape}, dtype={self.dtype})"
