"""A lane is a copy of the dataset with its reader. One thread or task uses it at a time."""

import itertools
import threading
from typing import NamedTuple

from pinlane.loader.contents.per_thread.copies import DatasetCopies, ThreadCopy
from pinlane.loader.fetch import threads
from pinlane.loader.fetch.samples import Fetched, SampleReader
from pinlane.loader.sampling.seeds import Seeds, derive


class Lane(NamedTuple):
    """What one fetch needs."""

    reader: SampleReader
    copy: ThreadCopy

    def finish(self, fetched: Fetched, calls: int) -> Fetched:
        """Make what was fetched for a batch of this many calls safe from the lane's next fetch.

        A worker sends a batch before it fetches the next, so a dataset may return its scratch
        array from a call that is the whole batch.
        """
        if calls == 1:
            fetched.samples = self.copy.detached(fetched.samples)
        return fetched


class Lanes:
    """Makes lanes for the dataset as it is now. Raises ValueError for one that cannot have any.

    A dataset may load an index or make a client on first use, which no thread should repeat. So
    its first sample is fetched alone, and the other lanes are copies of the one that fetched it.
    """

    def __init__(self, reader: SampleReader, awaits: bool) -> None:
        self.copies = DatasetCopies(reader.dataset, awaits)
        self.idle: list[Lane] = []
        """For tasks, which unlike threads do not keep a lane."""
        self._reader = reader
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._has_begun = not self.copies.fills_on_first_use
        self._first: tuple[threading.Thread, Lane] | None = None

    def new(self, seeds: Seeds) -> Lane:
        """Return a new lane, for a fetch with these seeds. Call `is_kept` after that fetch."""
        with self._lock:
            if not self._has_begun:
                self._first = threading.current_thread(), self._make(seeds)
                self._has_begun = True
                return self._first[1]
            # Not for ever: the first sample may hang, or wait for the others.
            threads.wait_for(lambda: [first[0]] if (first := self._first) else [])
            self._first = None
        return self._make(seeds)

    def is_kept(self, lane: Lane, succeeded: bool) -> bool:
        """After a new lane's first fetch: whether its thread goes on with it."""
        if (first := self._first) is None or first[1] is not lane:
            if self.copies.fills_on_first_use:
                lane.copy.seed_late_generators()
            return True
        try:
            if succeeded and self.copies.go_on_from(lane.copy):
                return False
            lane.copy.seed_late_generators()
            return True
        finally:
            self._first = None

    def _make(self, seeds: Seeds) -> Lane:
        number = next(self._numbers)
        # Without new seeds, every lane, worker and epoch would draw the same numbers.
        own = self.copies.make(lambda state: derive(state, *seeds, number) & 0xFFFFFFFF)
        return Lane(self._reader.for_copy(own.dataset), own)
