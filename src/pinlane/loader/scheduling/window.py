"""How many batches may be pending at once. Arithmetic only: no clocks and no processes."""

import math

from pinlane.system.sizes import GIB

WINDOW_BYTES = GIB
"""The most that the batches of an adaptive window take, unless one for each worker takes more."""
SPARE_BATCHES = 4  # beyond those that keep the workers busy, to be ready when the trainer asks
GROWTH_PER_WORKER = 5  # enough to hide a sample that is forty times slower than the others
SAMPLES_PER_THREAD = 3  # reads have a long tail, so every thread needs a few to go on with


class Window:
    """torch's fixed number of batches. The random numbers that a program sees depend on it."""

    def __init__(self, size: int) -> None:
        self.size = size


class AdaptiveWindow(Window):
    """A window that starts small, and grows only while it is what makes workers idle."""

    def __init__(
        self,
        workers: int,
        concurrency: int,
        whole_batches: bool,
        factor: int | None,
        limit: int,
        in_transit: int = 0,
    ) -> None:
        """Make the window of an epoch's first batch, which `note_samples` then widens.

        Args:
            workers: How many processes fetch. Threads in the trainer count as one.
            concurrency: How many calls of the dataset each of them runs at once.
            whole_batches: Whether one call fetches a whole batch.
            factor: The `prefetch_factor`, if the user gave one.
            limit: A bound from outside, such as the number of files that may be open.
            in_transit: How many of each worker's batches are on their way over a network.
        """
        super().__init__(1)
        self.each = 1
        """How many unfinished batches it takes to keep one worker and its threads busy."""
        self.most = 1
        """The size beyond which it will not grow."""
        self.samples = self.batch_bytes = 0
        """Of the first batch and of the largest so far; 0 until they are known."""
        self._workers = workers
        self._concurrency = concurrency
        self._whole_batches = whole_batches
        self._factor = factor
        self._limit = limit
        self._in_transit = in_transit

    def note_samples(self, samples: int) -> None:
        """Learn how many samples a batch has."""
        self.samples = max(samples, 1)
        self._fit()

    def note_bytes(self, nbytes: int) -> None:
        """Learn of a batch that is larger than all before it."""
        self.batch_bytes = nbytes
        self._fit()

    def note_workers(self, workers: int) -> None:
        """Learn that the number of workers has changed."""
        self._workers = workers
        self._fit()

    def grow(self, batches: int) -> None:
        """Make room for this many more batches, as far as the bounds allow."""
        self.size = min(self.size + batches, self.most)

    def _fit(self) -> None:
        workers = self._workers
        calls = 1 if self._whole_batches else max(self.samples, 1)
        at_once = math.ceil(self._concurrency / calls)
        each = at_once
        if self._concurrency > 1 and not self._whole_batches:
            each = math.ceil(SAMPLES_PER_THREAD * self._concurrency / calls)
        each += self._in_transit
        self.each = each
        first = workers * each + min(workers, SPARE_BATCHES)
        most = workers * (each + GROWTH_PER_WORKER)
        if self._factor is not None:
            most = self._factor * workers * at_once
        if self.batch_bytes:
            most = min(
                most, max(WINDOW_BYTES // self.batch_bytes, workers * (1 + self._in_transit) + 1)
            )
        elif self._whole_batches:  # each thread could bring a huge batch
            first = workers * (math.ceil(self._concurrency / max(self.samples, 1)) + 1)
        self.most = min(most, self._limit)
        self.size = min(max(self.size, first), self.most)
