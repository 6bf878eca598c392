"""Current and extra streams, for the backends that have no torch to keep track of them."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from pinlane.accelerator.devices import check_index
from pinlane.accelerator.fences import AllOf
from pinlane.accelerator.hooks import AcceleratorHooks, Fence, Stream

EXTRA_STREAMS = 16  # per device. Every fence covers them all, so a fixed set is reused in turn.

S = TypeVar("S", bound=Stream)


class StreamOwner(AcceleratorHooks, ABC, Generic[S]):
    """A backend that keeps track of its own streams.

    A stream's `device` is its index, and the current device is that of the current stream.
    """

    def __init__(self) -> None:
        self._streams: dict[Any, S] = {}
        self._streams_lock = threading.RLock()
        self._turns = itertools.count()
        self._current: ContextVar[S | None] = ContextVar("pinlane_stream", default=None)

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def _make_stream(self, index: int, *, default: bool) -> S: ...

    def current_stream(self, index: int | None = None) -> S:
        chosen = self._current.get()
        if chosen is not None and index in (None, chosen.device):
            return chosen
        return self._stream(index or 0, None)

    def new_stream(self, index: int | None = None) -> S:
        return self._stream(self._index(index), next(self._turns) % EXTRA_STREAMS)

    @contextmanager
    def use_stream(self, stream: S) -> Iterator[S]:
        """Make `stream` the current one, in this thread or task."""
        if stream not in self._streams.copy().values():
            raise TypeError(f"use_stream() takes a stream of {self.name}; got {stream!r}")
        token = self._current.set(stream)
        try:
            yield stream
        finally:
            self._current.reset(token)

    def record_stream_fence(self) -> Fence:
        return self.current_stream().record()

    def synchronize(self, index: int | None = None) -> None:
        check_index(self, index, self.device_count())
        self._record_all(index).wait()

    def _record_all(self, index: int | None = None) -> Fence:
        """Record one fence behind every known stream of a device, or of all devices."""
        streams = self._streams.copy().values()
        return AllOf([stream.record() for stream in streams if index in (None, stream.device)])

    def _index(self, index: int | None) -> Any:
        """Return `index`, or the current device's index if it is None."""
        chosen = self._current.get()
        return index if index is not None else 0 if chosen is None else chosen.device

    def _stream(self, index: int, turn: int | None) -> S:
        """Return a device's extra stream `turn`, or with None its default one. Made on demand."""
        if (index, turn) not in self._streams:
            check_index(self, index, self.device_count())
            with self._streams_lock:
                if (index, turn) not in self._streams:
                    self._streams[index, turn] = self._make_stream(index, default=turn is None)
        return self._streams[index, turn]
