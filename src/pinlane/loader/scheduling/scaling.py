"""How many workers `num_workers="auto"` keeps. Arithmetic only: no clocks and no processes."""

import collections
import math
from typing import NamedTuple

WORKERS_PER_CORE = 8  # beyond this, threads serve better than processes
MAX_WORKERS = 64
_WAITS = 0.04  # of the trainer's time
_ASLEEP = 0.1  # of a core
_MARGIN = 1.25
_FIRST_PAUSE = 4  # intervals
_JUDGED_OVER = 4  # intervals; in a single one, a slow sample can hide what new workers gain


class Interval(NamedTuple):
    """What was measured while the number of workers stayed the same. Times are in seconds."""

    seconds: float
    batches: int
    wait: float
    """For how long the trainer was blocked, waiting for workers."""
    work: float
    """For how long workers were occupied, summed over them."""
    cpu: float
    """For how much of that they ran on a core."""
    queued: float
    """For how much of it they waited for a core."""
    spare_cores: float


class Scaler:
    """Adds workers while the trainer waits and they help, and gives back those that idle."""

    def __init__(self, cores: float) -> None:
        """`cores` is this rank's share of the machine."""
        self._most = min(max(int(WORKERS_PER_CORE * cores), 1), MAX_WORKERS)
        self._before: tuple[int, float] | None = None  # the count and speed before a growth
        self._paused = 0  # intervals left in which no growth is tried
        self._pause = _FIRST_PAUSE
        self._enough: list[int] = []  # lower counts that would have done in the last intervals
        self._count = 0
        self._recent: collections.deque[Interval] = collections.deque(maxlen=_JUDGED_OVER)

    def choose(self, count: int, interval: Interval) -> int:
        """The number of workers for the next interval."""
        seconds, _, wait, work, cpu, queued, spare_cores = interval
        speed = self._speed(count, interval)
        before = self._before
        self._before = None
        self._paused -= 1
        if before and count > before[0] and wait > _WAITS * seconds:
            # A growth that has not ended the waiting must give a fifth of what it promised.
            expected = before[1] * (1 + 0.2 * (count / before[0] - 1))
            if speed < expected:
                if len(self._recent) < _JUDGED_OVER:
                    self._before = before
                    return count
                self._paused = self._pause
                self._pause *= 4
                return before[0]
        # Time spent waiting for a core is no reason to keep a worker.
        useful = max(work - queued, 0.0)
        needed = math.ceil(_MARGIN * useful / max(seconds - wait, 1e-3 * seconds))
        # If the trainer waits although workers idle, then their number is not what it waits for.
        enough = needed if wait < _WAITS * seconds else math.ceil(2 * useful / seconds)
        self._enough = [*self._enough, max(enough, 1)] if enough < count else []
        if len(self._enough) >= 3:
            count = max(self._enough)
            self._enough = []
            return count
        if wait < _WAITS * seconds or enough < count or self._paused > 0:
            return count
        cores_each = (cpu + queued) / max(work, 1e-9)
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
