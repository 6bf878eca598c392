"""Where memory waits between its last Python reference and the end of the device's copies.

Nothing leaves before a fence has completed that was recorded after its lease died. Threads need no
lock: each entry is popped from a deque by exactly one of them, and put back if it must wait on.
"""

from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from pinlane.accelerator.fences import PASSED, Fencing
from pinlane.accelerator.hooks import Fence


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_Sized)


class Quarantine(Generic[T]):
    def __init__(self, fencing: Fencing, record: Callable[[], Fence] | None = None) -> None:
        """`record` replaces the device-wide fence, where the user has promised it is enough."""
        self.released: deque[T] = deque()
        """Leases append here when they die."""
        self._fenced: deque[tuple[Fence, list[T]]] = deque()
        self._fencing = fencing
        self._record = record

    def __bool__(self) -> bool:
        return bool(self.released or self._fenced)

    def waiting(self) -> list[T]:
        return [*self.released.copy(), *(i for _, items in self._fenced.copy() for i in items)]

    def poll(self) -> list[T]:
        """Fence what was released, and return what is safe by now. Never blocks."""
        fencing = self._fencing
        if fencing.is_capturing():
            return []
        record = self._record or (fencing.record if fencing.thread_may_wait() else None)
        if record is not None and self.released:
            fence, items = self._fence(record)
            if fence is PASSED and not self._fenced:  # an idle device, and the host always
                return items
            self._fenced.append((fence, items))
        return self._pass(wait=False, everything=True)

    def wait(self, *, everything: bool = True) -> list[T]:
        """Block for the oldest fence, or for all. Without a fence, share one synchronise."""
        if self._fencing.is_capturing():
            return []
        if self.released and (everything or not self._fenced):
            self._fenced.append(self._fence(self._synchronize))
        return self._pass(wait=True, everything=everything)

    def _pass(self, *, wait: bool, everything: bool) -> list[T]:
        safe: list[T] = []
        try:
            while self._fenced and self._pass_oldest(safe, wait=wait) and everything:
                pass
        except BaseException:  # such as Ctrl-C in a later wait: keep what had passed
            self._fenced.appendleft((PASSED, safe))
            raise
        return safe

    def _synchronize(self) -> Fence:
        self._fencing.synchronize()
        return PASSED

    def _fence(self, record: Callable[[], Fence]) -> tuple[Fence, list[T]]:
        items = drain(self.released)
        try:
            return record(), items
        except BaseException:
            self.released.extend(items)
            raise

    def _pass_oldest(self, safe: list[T], *, wait: bool) -> bool:
        try:
            fence, items = entry = self._fenced.popleft()
        except IndexError:
            return False
        passed = False
        try:
            if wait:
                fence.wait()
            passed = wait or fence.done()
        finally:
            if passed:
                safe += items
            else:
                self._fenced.appendleft(entry)
        return passed


Item = TypeVar("Item")


def drain(queue: deque[Item]) -> list[Item]:
    """Everything in a deque that finalizers and other threads use too."""
    items = []
    try:
        while queue:
            items.append(queue.popleft())
    except IndexError:
        pass
    return items
