"""Where memory waits between its last Python reference and the end of the device's copies."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from pinlane.accelerator.fences import PASSED, Fencing
from pinlane.accelerator.hooks import Fence
from pinlane.system.locks import Guard

T = TypeVar("T")


class _Group(NamedTuple, Generic[T]):
    """Items behind one fence."""

    fence: Fence
    items: list[T]


class Quarantine(Generic[T]):
    """Moves items from `released` to `passed`, once a fence recorded in between has completed.

    An item changes lists in statements with no call between them, so Ctrl-C cannot lose it.
    """

    def __init__(self, fencing: Fencing, record: Callable[[list[T]], Fence] | None = None) -> None:
        """`record` makes a fence for some streams only, in place of one for the whole device."""
        self.released: list[T] = []
        """Items whose last view has died, and that have no fence yet. Finalizers append here."""
        self.fenced: list[_Group[T]] = []
        self.passed: list[T] = []
        """Items that are safe to reuse. The owner takes them from the front."""
        self._fencing = fencing
        self._record = record
        self._waiter = fencing.device_waiter if record is None else fencing.stream_waiter
        self._lock = Guard()  # never held while waiting

    def waiting(self) -> list[T]:
        """The items that the device may still be reading."""
        return self.released + [item for group in self.fenced[:] for item in group.items]

    def poll(self) -> None:
        """Put released items behind a fence, and move finished ones to `passed`. Never blocks."""
        fencing = self._fencing
        captures = fencing.has_capture
        if self._lock.is_mine() or (captures and fencing.is_capturing()):
            return
        with self._lock:
            if items := self.released[:]:
                if self._record is not None:
                    self._add(self._record(items), items)
                elif (not captures or fencing.thread_may_wait()) and (record := fencing.record):
                    self._add(record(), items)
            while self.fenced and self.fenced[0].fence.done():
                self.passed += self.fenced[0].items
                del self.fenced[0]

    def wait_for_oldest(self) -> bool:
        """Wait for the oldest fence, on any thread. Return whether any items became reusable."""
        if self._lock.is_mine() or self._fencing.is_capturing():
            return False
        with self._lock:
            if not self.fenced and (items := self.released[:]):
                record = self._record
                self._add(record(items) if record else self._fencing.device_fence(), items)
                if not self.fenced:
                    return True
            oldest = self.fenced[0] if self.fenced else None
        if oldest is None or not self._waiter.wait(oldest.fence):
            return False
        with self._lock:
            if self.fenced and self.fenced[0] is oldest:  # or another thread was faster
                self.passed += oldest.items
                del self.fenced[0]
        return True

    def wait_for_all(self) -> None:
        """Wait for the items that are here now, but not for those that other threads add later."""
        for _ in range(len(self.fenced) + 1):
            if not self.wait_for_oldest():
                return

    def _add(self, fence: Fence, items: list[T]) -> None:
        count = len(items)
        if fence is PASSED:  # an idle device, and the host always
            self.passed += items
        else:
            self.fenced += [_Group(fence, items)]
        del self.released[:count]
