"""Which worker gets the next task, and which result is handed out next. No processes."""

from collections import deque
from typing import Generic, Protocol, TypeVar


class _Task(Protocol):
    """Anything that is assigned to a worker."""

    worker: int


T = TypeVar("T", bound=_Task)


class Schedule(Generic[T]):
    """torch's round robin. Moving a task to another worker would change random augmentation."""

    def __init__(self, ended: list[bool], first: int, depth: int, in_order: bool) -> None:
        self.ended = ended
        """Per worker: whether its iterable dataset has run out."""
        self.pending: dict[T, bool] = {}
        """The tasks not yet handed out, oldest first, and whether each has its result."""
        self._turn = first
        self._depth = depth
        self._in_order = in_order
        self._load = [0] * len(ended)
        self._arrivals: deque[T] = deque()

    def next_worker(self) -> int | None:
        count = len(self.ended)
        for turn in range(self._turn, self._turn + count):
            worker = turn % count
            if not self.ended[worker] and (
                self._in_order or self._load[worker] < self._depth // self.ended.count(False)
            ):
                return worker
        return None

    def issue(self, task: T) -> None:
        self.pending[task] = False
        self._load[task.worker] += 1
        self._turn = task.worker + 1

    def arrive(self, task: T) -> None:
        self.pending[task] = True
        if not self._in_order:
            self._arrivals.append(task)

    def ready(self) -> T | None:
        """The task to hand out next, if its result is here."""
        if not self._in_order:
            return self._arrivals[0] if self._arrivals else None
        for task, arrived in self.pending.items():
            return task if arrived else None
        return None

    def hand_out(self, task: T) -> None:
        del self.pending[task]
        self._load[task.worker] -= 1
        if not self._in_order:
            self._arrivals.popleft()
