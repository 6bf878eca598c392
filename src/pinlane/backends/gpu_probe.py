"""The stream and the memory with which a CUDA or ROCm device is put to the trials."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pinlane.accelerator.hooks import Fence
from pinlane.accelerator.trials import HoldingProbe, PostponedError
from pinlane.backends.gpu_driver import GATE_BYTES, OUT_OF_MEMORY, Driver, DriverError
from pinlane.system.mappings import PAGE_BYTES, Mapping, bytes_at

_ABOUT_CAPTURE = range(900, 909)


class GpuProbe(HoldingProbe):
    """A probe on one device. Each part is made on first use, and kept for the next trial."""

    def __init__(
        self,
        driver: Driver,
        on_device: Callable[[], AbstractContextManager[None]],
        record: Callable[[int | None], Fence],
    ) -> None:
        """`record` fences one of the device's streams, or with None all of them."""
        super().__init__()
        self._driver = driver
        self._on_device = on_device
        self._record = record
        self._owned = ExitStack()
        self._gates = 0

    def pages(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        return bytes_at(self._host, PAGE_BYTES), bytes_at(self._host + PAGE_BYTES, PAGE_BYTES)

    def register(self, slot: Mapping) -> None:
        with self._on_device():
            self._driver.register(slot.address, slot.nbytes)
            self._owned.callback(self._driver.unregister, slot.address)

    def round_trip(self, page: NDArray[np.uint8]) -> None:
        with self._calling():
            self._driver.upload(self._memory, page.ctypes.data, PAGE_BYTES, self._stream)
            self._driver.download(self._host + PAGE_BYTES, self._memory, PAGE_BYTES, self._stream)

    def new_gate(self) -> tuple[Callable[[], None], Callable[[], None]]:
        # An allocation may wait for the device, so none may come after the stream is held.
        stream = self._stream
        _ = self._memory
        self._gates += 1  # an interrupted trial's stream may not have reached the last one yet
        gate = self._host + 2 * PAGE_BYTES + self._gates * GATE_BYTES % PAGE_BYTES
        wait_on, release = self._driver.make_gate(gate)

        def hold() -> None:
            with self._calling():
                wait_on(stream)

        return hold, release

    def record(self) -> Fence:
        with self._calling():
            return self._record(self._stream)

    def record_device(self) -> Fence:
        with self._calling():
            return self._record(None)

    def close(self) -> None:
        with self._on_device():
            self._owned.close()

    @cached_property
    def _host(self) -> int:
        """Three pinned pages: one to send, one to receive into, and one for gates."""
        with self._calling():
            address = self._driver.allocate(3 * PAGE_BYTES)
        self._owned.callback(self._driver.free, address)
        return address

    @cached_property
    def _memory(self) -> int:
        with self._calling():
            address = self._driver.allocate_on_device(PAGE_BYTES)
        self._owned.callback(self._driver.free_on_device, address)
        return address

    @cached_property
    def _stream(self) -> int:
        with self._calling():
            stream = self._driver.create_stream()
        self._owned.callback(self._driver.destroy_stream, stream)
        return stream

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Make the device current, and postpone the trial on errors that may pass."""
        try:
            with self._on_device():
                yield
        except DriverError as error:
            if error.code == OUT_OF_MEMORY or error.code in _ABOUT_CAPTURE:
                raise PostponedError(str(error)) from error
            raise
