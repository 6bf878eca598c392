"""A lane is a copy of the dataset with its reader. One thread or task uses it at a time."""

import itertools
import threading
from typing import NamedTuple

from pinlane.loader.contents.per_thread.copies import DatasetCopies, ThreadCopy
from pinlane.loader.contents.per_thread.plan import CannotShareError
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
    """Makes lanes for the dataset, as it is when the first one is asked for.

    A dataset may load an index or make a client on first use, which no thread should repeat. So
    its first sample is fetched alone, and the other lanes are copies of the one that fetched it.
    """

    def __init__(self, reader: SampleReader, awaits: bool) -> None:
        self.idle: list[Lane] = []
        """For tasks, which unlike threads do not keep a lane."""
        self.is_planned = threading.Event()
        self._reader = reader
        self._awaits = awaits
        self._copies: DatasetCopies | None = None
        self._refusal = ""
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._first: tuple[threading.Thread, Lane] | None = None

    def outlast_an_epoch(self) -> bool:
        """A persistent worker calls `set_epoch` on its dataset, and the copies would miss that."""
        return self._copies is not None and not self._copies.has_epochs

    def check(self) -> None:
        """Raise ValueError if the fetches so far have shared something that they must not."""
        if self._copies is not None:
            self._copies.check()

    def new(self, seeds: Seeds) -> Lane:
        """Return a new lane, for a fetch with these seeds. Call `is_kept` after that fetch.

        Raises ValueError for a dataset that cannot have lanes.
        """
        with self._lock:
            if (copies := self._copies) is None:
                copies = self._copies = self._plan()
                if copies.fills_on_first_use:
                    self._first = threading.current_thread(), self._make(copies, seeds)
                    return self._first[1]
            # Not for ever: the first sample may hang, or wait for the others.
            threads.wait_for(lambda: [first[0]] if (first := self._first) else [])
            self._first = None
        return self._make(copies, seeds)

    def is_kept(self, lane: Lane, succeeded: bool) -> bool:
        """After a new lane's first fetch: whether its thread goes on with it."""
        if self._copies is None or not self._copies.fills_on_first_use:
            return True
        if (first := self._first) is not None and first[1] is lane:
            try:
                if succeeded and self._copies.go_on_from(lane.copy):
                    return False
            finally:
                self._first = None
        else:
            self._copies.compare_with_first(lane.copy)
        lane.copy.seed_late_generators()
        return True

    def _plan(self) -> DatasetCopies:
        try:
            if self._refusal:
                raise ValueError(self._refusal)
            return DatasetCopies(self._reader.dataset, self._awaits)
        except CannotShareError as error:
            self._refusal = str(error)
            raise ValueError(self._refusal) from None
        finally:
            self.is_planned.set()

    def _make(self, copies: DatasetCopies, seeds: Seeds) -> Lane:
        number = next(self._numbers)
        # Without new seeds, every lane, worker and epoch would draw the same numbers.
        own = copies.make(lambda state: derive(state, *seeds, number) & 0xFFFFFFFF)
        return Lane(self._reader.for_copy(own.dataset), own)
