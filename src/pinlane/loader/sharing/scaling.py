"""How many workers `num_workers="auto"` keeps. Arithmetic only: no clocks and no processes."""

import collections
import math
from typing import NamedTuple

WORKERS_PER_CORE = 8  # beyond this, threads serve better than processes
MAX_WORKERS = 64
_WAITS, _KEEPS_UP = 0.04, 0.02  # shares of the trainer's time
_ASLEEP = 0.1  # of a core
_MARGIN = 1.25
_FIRST_PAUSE = 4  # intervals
_JUDGED_OVER = 4  # intervals; in a single one, a slow sample can hide what new workers gain


class Interval(NamedTuple):
    """What was measured while the number of workers stayed the same. Times are in seconds."""

    seconds: float
    batches: int
    wait: float
    """The trainer's, inside `next()`."""
    work: float
    """For how long workers were occupied, summed over them."""
    cpu: float
    """For how much of that they ran on a core, or waited for one."""
    spare_cores: float


class Scaler:
    """Adds workers while the trainer waits and they help, and gives back those that idle."""

    def __init__(self, cores: float) -> None:
        """`cores` is this rank's share of the machine."""
        self._most = min(max(int(WORKERS_PER_CORE * cores), 1), MAX_WORKERS)
        self._before: tuple[int, float] | None = None  # the count and speed before a growth
        self._paused, self._pause = 0, _FIRST_PAUSE
        self._needed: list[int] = []
        self._count = 0
        self._recent: collections.deque[Interval] = collections.deque(maxlen=_JUDGED_OVER)

    def choose(self, count: int, interval: Interval) -> int:
        """The number of workers for the next interval."""
        seconds, _, wait, work, cpu, spare_cores = interval
        speed, before, self._before = self._speed(count, interval), self._before, None
        self._paused -= 1
        if before and count > before[0] and wait > _WAITS * seconds:
            # A growth that has not ended the waiting must give a fifth of what it promised.
            expected = before[1] * (1 + 0.2 * (count / before[0] - 1))
            if speed < expected:
                if len(self._recent) < _JUDGED_OVER:
                    self._before = before
                    return count
                self._paused, self._pause = self._pause, 4 * self._pause
                return before[0]
        needed = math.ceil(_MARGIN * work / max(seconds - wait, 1e-3 * seconds))
        if wait < _KEEPS_UP * seconds:
            self._needed.append(max(needed, 1))
            if len(self._needed) < 3:
                return count
            needed, self._needed = max(self._needed), []
            return min(needed, count)
        self._needed = []
        if wait < _WAITS * seconds or self._paused > 0:
            return count
        cores_each = cpu / max(work, 1e-9)
        room = int(spare_cores / max(cores_each, 0.01) + 0.4) if spare_cores > 0.3 else 0
        if cores_each < _ASLEEP:  # these may help even on a busy host, and are given back if not
            room = count
        wanted = min(needed, 2 * count, count + room, self._most)
        if wanted > count:
            self._before = count, speed
        return max(wanted, count)

    def _speed(self, count: int, interval: Interval) -> float:
        """Batches per second, over the last few intervals with this many workers."""
        if count != self._count:
            self._count = count
            self._recent.clear()
        self._recent.append(interval)
        return sum(i.batches for i in self._recent) / sum(i.seconds for i in self._recent)
