"""When, with what and for how long pinlane may wait for an accelerator."""

import _thread
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache, partial
from time import perf_counter
from typing import Any, Protocol, TypeVar

from pinlane.accelerator.hooks import (
    AcceleratorHooks,
    Fence,
    SupportsFences,
    SupportsGraphCapture,
    SupportsStreamFences,
    SupportsSynchronize,
)
from pinlane.accelerator.proofs import Proofs, proofs_of
from pinlane.accelerator.waiting import on_torch_device, wait_on_thread
from pinlane.system.finalizers import Finalizer

PATIENCE_SECONDS = 0.5  # how long a loader waits for a fence before it goes on without

T = TypeVar("T")


class _Complete:
    """A fence that is complete from the start."""

    def done(self) -> bool:
        return True

    def wait(self) -> None:
        return None


PASSED: Fence = _Complete()
"""The fence of a device that has no work."""


class AllOf:
    """One fence from those of several streams."""

    def __init__(self, fences: list[Fence]) -> None:
        self._fences = fences

    def done(self) -> bool:
        return all([fence.done() for fence in self._fences])  # noqa: C419

    def wait(self) -> None:
        for fence in self._fences:
            fence.wait()


class _BySynchronize:
    """A fence that cannot be polled: it passes only by a wait for the whole device."""

    def __init__(
        self, synchronize: Callable[[], None], as_caller: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`as_caller` gives the thread that waits the device of the thread that made the fence."""
        self._synchronize = synchronize
        self._as_caller = as_caller
        self._passed = False

    def done(self) -> bool:
        return self._passed

    def wait(self) -> None:
        if not self._passed:
            with self._as_caller():
                self._synchronize()
            self._passed = True


class EventFence:
    """A fence made of an event with torch's methods."""

    def __init__(
        self, event: Any, spare: deque[Any] | None = None, torch_index: int | None = None
    ) -> None:
        """The event goes to `spare` when the fence dies. `torch_index` is its device in torch."""
        self.event = event
        self._torch_index = torch_index
        self._recycle = None if spare is None else Finalizer(spare.append, event)

    def done(self) -> bool:
        with on_torch_device(self._torch_index):
            return bool(self.event.query())

    def wait(self) -> None:
        with on_torch_device(self._torch_index):
            self.event.synchronize()


class EventPool:
    """Events to record again. Destroying one would call the driver from a finalizer."""

    def __init__(self) -> None:
        self._spare: defaultdict[Hashable, deque[Any]] = defaultdict(deque)

    def take(
        self, device: Hashable, make: Callable[[Any], Any], torch_index: int | None = None
    ) -> EventFence:
        """Return a fence around `make(event)`, which gets a spare event of `device`, or None."""
        spare = self._spare[device]
        try:
            event = spare.pop()
        except IndexError:
            event = None
        return EventFence(make(event), spare, torch_index)


own_streams_only = ContextVar("pinlane_own_streams_only", default=False)
"""Set inside a loader with `device=` or `fence="current_stream"`. Those are for programs that may
capture on another thread, so even its small blocks must cause no device-wide fence.
"""


class _Clock(Protocol):
    """Where a loader adds up the seconds that it has waited for the device."""

    device_wait: float


class BoundedWaits:
    """The scope of a loader's calls into memory, in which no wait for the device is unlimited.

    A device-wide fence also covers work that may end only after the loader's next batch, such as
    a posted receive. Freeing and unregistering wait for that work too.
    """

    def __init__(self, clock: _Clock, own_streams: bool = False) -> None:
        self.clock = clock
        self.own_streams = own_streams
        """Whether `own_streams_only` holds in this scope too."""
        self.prefers_torch_pool = False
        """Set while the device is so far behind that our fences would only pile up."""

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Call `work` in this scope. It gets a context of its own, so nothing has to be undone."""
        context = copy_context()
        context.run(bounded_waits.set, self)
        if self.own_streams:
            context.run(own_streams_only.set, True)
        return context.run(work, *arguments)


bounded_waits: ContextVar[BoundedWaits | None] = ContextVar("pinlane_bounded_waits", default=None)


class Waiter:
    """Waits for fences: to their end, or inside `BoundedWaits` briefly and interruptibly.

    While a brief wait is overdue, no other is begun.
    """

    def __init__(self, patience: float | None = None) -> None:
        self._patience = patience
        self._overdue = _thread.allocate_lock()

    def is_overdue(self) -> bool:
        """Whether a wait that was given up has still not ended."""
        return self._overdue.locked()

    def wait(self, fence: Fence) -> bool:
        """Wait for the fence, and return whether it has passed."""
        if (scope := bounded_waits.get()) is None:
            fence.wait()
            return True
        if (passed := fence.done()) or self.is_overdue():
            return passed
        began = perf_counter()
        try:
            overdue = wait_on_thread(fence, self._patience or PATIENCE_SECONDS)
        finally:
            scope.clock.device_wait += perf_counter() - began
        if overdue is not None:
            self._overdue = overdue
        return overdue is None


class Recordable(Protocol):
    """A stream, or one for each device, that can be fenced while another is current."""

    def record(self) -> Fence: ...


class Fencing:
    """An accelerator's ways of waiting, looked up once because protocol checks are slow."""

    def __init__(self, hooks: AcceleratorHooks) -> None:
        self.has_device_fence = isinstance(hooks, SupportsFences)
        """Whether the backend offers one. `record` says whether it can be relied on now."""
        self._record: Callable[[], Fence] | None = None
        self.record_stream: Callable[[], Fence] | None = None
        self.current_stream: Callable[[], Recordable] | None = getattr(
            hooks, "current_streams", getattr(hooks, "current_stream", None)
        )
        # Apart, since a stream that never ends holds up every fence of the device but not others'.
        self.device_waiter = Waiter()
        self.stream_waiter = Waiter()
        self._is_capturing: Callable[[], bool] | None = None
        if isinstance(hooks, SupportsFences):
            self.record = hooks.record_fence
        if isinstance(hooks, SupportsStreamFences):
            self.record_stream = hooks.record_stream_fence
        if isinstance(hooks, SupportsGraphCapture):
            self._is_capturing = hooks.is_capturing
        self.has_capture = self._is_capturing is not None
        self._synchronize = hooks.synchronize if isinstance(hooks, SupportsSynchronize) else None
        self._carry_thread = getattr(hooks, "carry_thread_state", lambda: nullcontext)
        self.proofs: Proofs | None = proofs_of(hooks)

    @property
    def record(self) -> Callable[[], Fence] | None:
        """The function that fences every device in use, or None if that cannot be relied on now.

        It can change between two reads, so read it once, just before calling it.
        """
        if (proofs := self.proofs) is None or self._record is None:
            return self._record
        proofs.find_devices()
        return None if proofs.obstacle(("device_fence",), self.thread_may_wait) else self._record

    @record.setter
    def record(self, record: Callable[[], Fence] | None) -> None:
        self._record = record

    def is_capturing(self) -> bool:
        return self._is_capturing is not None and self._is_capturing()

    def thread_may_wait(self) -> bool:
        """Whether this thread may fence the whole device, provided that it is not capturing.

        Only the current stream can be asked about a capture, and programs capture on the main
        thread. Any other thread could break a capture without being able to see it.
        """
        return self._is_capturing is None or (
            threading.current_thread() is threading.main_thread() and not own_streams_only.get()
        )

    def may_wait(self) -> bool:
        """Whether a device-wide fence or wait would break no graph capture, here and now."""
        return self._is_capturing is None or (self.thread_may_wait() and not self._is_capturing())

    def may_free(self) -> bool:
        """Whether memory may be freed or unregistered in passing, which waits for the device."""
        if self.device_waiter.is_overdue() or not self.may_wait():
            return False
        return bounded_waits.get() is None or self.is_idle()

    def prepare_to_free(self) -> bool:
        """Whether memory may be freed when more is needed. A loader first waits briefly."""
        return not self.is_capturing() and (
            bounded_waits.get() is None or self.device_waiter.wait(self.device_fence())
        )

    def is_idle(self) -> bool:
        """Whether the device has no work, as far as can be told without waiting."""
        return self.device_fence().done()

    def can_fence(self) -> bool:
        """Whether this thread can and should fence the whole device, outside a capture."""
        if self._record is None or not self.thread_may_wait():
            return False
        if self.proofs and self.proofs.obstacle(("device_fence",)):
            return False
        return (scope := bounded_waits.get()) is None or not scope.prefers_torch_pool

    def can_synchronize(self) -> bool:
        """Whether there is any way to wait for the device."""
        return bool(self._record or self._synchronize or _torch_accelerator())

    def device_fence(self) -> Fence:
        """Return a fence behind all work so far, by whatever means the backend offers."""
        if (record := self.record) is not None:
            return record()
        if self._synchronize is not None:
            return _BySynchronize(self._synchronize, self._carry_thread())
        if accelerator := _torch_accelerator():
            device = accelerator.current_device_index()
            synchronize = partial(accelerator.synchronize, device)
            return _BySynchronize(synchronize, partial(on_torch_device, device))
        return PASSED

    def synchronize(self) -> None:
        """Block until every device in use is idle. Does nothing where that cannot be asked."""
        if self._synchronize is not None:
            self._synchronize()
        else:
            self.device_fence().wait()


@cache
def fencing(hooks: AcceleratorHooks) -> Fencing:
    """Return the one `Fencing` of an accelerator."""
    return Fencing(hooks)


def _torch_accelerator() -> Any:
    accelerator = getattr(sys.modules.get("torch"), "accelerator", None)
    return accelerator if accelerator is not None and accelerator.is_available() else None
