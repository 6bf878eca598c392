"""With `fence="current_stream"`: fences on the streams that a loader's `next()` saw."""

from collections.abc import Callable
from threading import get_ident

from pinlane.accelerator.fences import AllOf, Fencing, Recordable
from pinlane.accelerator.hooks import Fence
from pinlane.transport.slot import Slot


class _UnknownStream:
    """Stands for the current stream of a backend that cannot name it, during one epoch."""

    def __init__(self, fencing: Fencing) -> None:
        self.record = fencing.device_fence


class StreamFences:
    """Remembers the stream of `next()`, since a slot may be fenced while another is current."""

    def __init__(self, fencing: Fencing) -> None:
        self.latest: Recordable | None = None
        """The stream of the latest `next()`."""
        self._fencing = fencing
        self._thread_in_next: int | None = None

    def in_next(self, poll: Callable[[], None]) -> None:
        """Note the current stream, and call `poll`, which may record fences."""
        if current := self._fencing.current_stream:
            self.latest = current()
        elif self.latest is None:
            self.latest = _UnknownStream(self._fencing)
        try:
            self._thread_in_next = get_ident()
            poll()
        finally:
            self._thread_in_next = None

    def record(self, slots: list[Slot]) -> Fence:
        """Fence the streams that `next()` saw when it lent these slots, and the latest it saw."""
        streams = [self.latest]
        record_current = self._fencing.record_stream
        for slot in slots:
            if slot.stream not in streams:
                streams.append(slot.stream)
        fences = []
        for stream in filter(None, streams):
            is_current = self._thread_in_next == get_ident() and stream is self.latest
            fences.append(record_current() if is_current and record_current else stream.record())
        return fences[0] if len(fences) == 1 else AllOf(fences)

    def end_epoch(self) -> None:
        """The next epoch may run on another stream, which some backends could not tell."""
        if isinstance(self.latest, _UnknownStream):
            self.latest = None
