"""Into how many pieces a batch is cut. The batch is the same either way."""

import math
from collections import deque

from pinlane.loader.fetch.samples import fetches_whole_batches
from pinlane.loader.options import FetchOptions
from pinlane.loader.sharing.messages import Report

SHORTEST_PIECE, LONGEST_PIECE = 0.004, 0.02  # seconds; a ticket costs about 0.0001
MAX_PIECES = 256
FEW_WORKERS = 4  # so few can each have whole batches without much memory
TRY_AGAIN_EVERY = 64


class Splitter:
    """Chooses the size of pieces from what samples cost to fetch and to pass on."""

    def __init__(self, options: FetchOptions) -> None:
        self.whole_batches = fetches_whole_batches(options)
        self._can_split = not self.whole_batches
        self._concurrency = options.concurrency
        self._seconds: float | None = None  # of one sample
        self._overheads: deque[float] = deque(maxlen=8)
        self._batches = 0

    def begin_epoch(self) -> None:
        self._batches = 0

    def observe(self, seconds: float, samples: int, report: Report) -> None:
        """Learn from a batch whose samples took this long to fetch."""
        each = seconds / samples
        self._seconds = each if self._seconds is None else 0.8 * self._seconds + 0.2 * each
        self._can_split &= not report.fetched_again
        if report.overhead:
            self._overheads.append(report.overhead)

    def split(self, samples: int, workers: int) -> tuple[int, int]:
        """The number of pieces of the next batch, and the number of samples in each."""
        size = samples = max(samples, 1)
        if self._can_split and workers > 1:
            size = min(self._piece_size(samples, workers), samples)
        self._batches += 1
        return math.ceil(samples / size), size

    def _piece_size(self, samples: int, workers: int) -> int:
        least = max(math.ceil(samples / MAX_PIECES), self._concurrency // 8)
        if self._seconds is None:
            return max(least, samples // (4 * workers), 1)
        # The least of several, since a board's first use also pays for its pages.
        overhead = min(self._overheads, default=0.0) * self._concurrency
        limit = 0.03 if workers <= FEW_WORKERS and self._concurrency == 1 else 0.3
        # An epoch's first batch is worth splitting in any case: the trainer is waiting for it.
        if overhead > limit * self._seconds and self._batches % TRY_AGAIN_EVERY:
            return samples
        # Each worker's part of the batch is cut evenly, so that they all finish it together.
        each = math.ceil(samples / workers)
        even = math.ceil(each / max(math.ceil(each * self._seconds / LONGEST_PIECE), 1))
        return max(least, even, round(SHORTEST_PIECE / (self._seconds or 1e-9)))
