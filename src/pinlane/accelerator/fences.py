"""When, and with what, pinlane may wait for an accelerator."""

import sys
import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from pinlane.accelerator.hooks import (
    AcceleratorHooks,
    Fence,
    SupportsFences,
    SupportsGraphCapture,
    SupportsStreamFences,
    SupportsSynchronize,
)


class _Passed:
    def done(self) -> bool:
        return True

    def wait(self) -> None:
        return None


PASSED: Fence = _Passed()
"""The fence of a device that has no work."""


class AllOf:
    """One fence from those of several streams."""

    def __init__(self, fences: list[Fence]) -> None:
        self._fences = fences

    def done(self) -> bool:
        return all(fence.done() for fence in self._fences)

    def wait(self) -> None:
        for fence in self._fences:
            fence.wait()


class EventFence:
    """One of torch's events, already recorded."""

    def __init__(self, event: Any, spare: deque[Any] | None = None) -> None:
        """`spare` gets the event afterwards, since destroying one calls the driver."""
        self.event = event
        self._spare = spare

    def __del__(self) -> None:
        if self._spare is not None:
            self._spare.append(self.event)

    def done(self) -> bool:
        return bool(self.event.query())

    def wait(self) -> None:
        self.event.synchronize()


own_streams_only = ContextVar("pinlane_own_streams_only", default=False)
"""Set inside a loader with `device=` or `fence="current_stream"`. Those are for programs that may
capture on another thread, so even its small blocks must cause no device-wide fence.
"""


class Fencing:
    """An accelerator's ways of waiting, looked up once because protocol checks are slow."""

    def __init__(self, hooks: AcceleratorHooks) -> None:
        self.record: Callable[[], Fence] | None = None
        self.record_stream: Callable[[], Fence] | None = None
        self._is_capturing: Callable[[], bool] | None = None
        if isinstance(hooks, SupportsFences):
            self.record = hooks.record_fence
        if isinstance(hooks, SupportsStreamFences):
            self.record_stream = hooks.record_stream_fence
        if isinstance(hooks, SupportsGraphCapture):
            self._is_capturing = hooks.is_capturing
        self._synchronize = hooks.synchronize if isinstance(hooks, SupportsSynchronize) else None

    def is_capturing(self) -> bool:
        return self._is_capturing is not None and self._is_capturing()

    def thread_may_wait(self) -> bool:
        """Only the current stream can be asked about a capture, and programs capture on the main
        thread. Any other thread could break a capture without being able to see it.
        """
        return self._is_capturing is None or (
            threading.current_thread() is threading.main_thread() and not own_streams_only.get()
        )

    def may_wait(self) -> bool:
        """Whether a device-wide fence, wait or free is safe here and now."""
        return self._is_capturing is None or (self.thread_may_wait() and not self._is_capturing())

    def can_fence(self) -> bool:
        """Whether this thread can, outside a capture, fence the whole device without blocking."""
        return self.record is not None and self.thread_may_wait()

    def can_synchronize(self) -> bool:
        return bool(self.record or self._synchronize or _torch_accelerator())

    def synchronize(self) -> None:
        """Block until every device in use is idle. Does nothing where that cannot be asked."""
        if self._synchronize is not None:
            self._synchronize()
        elif self.record is not None:
            self.record().wait()
        elif accelerator := _torch_accelerator():
            accelerator.synchronize()


@cache
def fencing(hooks: AcceleratorHooks) -> Fencing:
    return Fencing(hooks)


def _torch_accelerator() -> Any:
    accelerator = getattr(sys.modules.get("torch"), "accelerator", None)
    return accelerator if accelerator is not None and accelerator.is_available() else None
