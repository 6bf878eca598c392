"""What can be checked of a stream's order when the saved state has no fingerprint."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from pinlane.loader.fetch.fetcher import Fetcher
from pinlane.loader.replay import refetch
from pinlane.loader.replay.fingerprint import Evidence, Fingerprint, Fingerprinter, Likeness
from pinlane.loader.replay.holdings import Holdings
from pinlane.loader.sampling.seeds import seed_globals

_SEARCHED = 2000  # items
_SEARCH_SECONDS = 10.0


class Trial:
    """A first reading of a stream, for a state that has no fingerprint to compare a replay with.

    All that the state does not hold is made different for it. If the replay still has the same
    order, that order depends on none of those things.
    """

    def __init__(self, fetcher: Fetcher, holdings: Holdings, unknown: list[str]) -> None:
        """`unknown` may name the "globals", the stream's "generators" and its "counters"."""
        self._fetcher = fetcher
        self._holdings = holdings
        self._unknown = unknown
        self._evidence = Evidence()
        self._fingerprint: Fingerprint | None = None

    def read(self, batches: int, begin: Callable[[], Fingerprinter | None]) -> None:
        """Read this many batches of the pass that `begin` begins, and then undo that."""
        if (undo := undoing(self._fetcher, self._holdings)) is None:
            return
        try:
            self._disturb(self._fetcher.options.dataset)
            if (fingerprinter := begin()) is not None:
                fingerprinter.evidence = self._evidence
                refetch.fetch_again(self._fetcher, batches, [])
                self._fingerprint = fingerprinter.so_far()
                self._read_on(fingerprinter)
        finally:
            undo()

    def check(self, replayed: Fingerprinter) -> None:
        """Raise ReplayError if the replay has had another order."""
        if self._fingerprint is not None:
            verdict, differing = self._evidence.judge(self._fingerprint, replayed.so_far(), False)
            if verdict is Likeness.DIFFERENT:
                raise refetch.not_repeatable(differing)

    def _disturb(self, dataset: Any) -> None:
        holdings = self._holdings
        if "generators" in self._unknown:  # move those that a pass moves, and no others
            counters = holdings.counters()
            with contextlib.suppress(Exception):  # the replay will report it
                next(iter(dataset))
            holdings.set_counters(counters)
        if "counters" in self._unknown:
            holdings.count_on()
        if "globals" in self._unknown:
            seed_globals(0x5EED)

    def _read_on(self, fingerprinter: Fingerprinter) -> None:
        """In another order, the replay's first items may come later. Augmented ones never do."""
        deadline = monotonic() + _SEARCH_SECONDS
        for _ in range(_SEARCHED):
            if fingerprinter.items >= _SEARCHED or monotonic() > deadline:
                return
            if not refetch.fetch_again(self._fetcher, 1, []):
                return


def undoing(fetcher: Fetcher, holdings: Holdings) -> Callable[[], None] | None:
    """Return a function that puts the stream back as it is now, or None if nothing could."""
    table = getattr(fetcher.options.dataset, "__dict__", {})
    if any(isinstance(value, Iterator) for value in table.values()):
        return None  # such as an open file, which a reading uses up
    lists = [(value, copy.copy(value)) for value in table.values() if type(value) is list]
    attributes = table.copy()
    rewind = holdings.mark()

    def undo() -> None:
        fetcher.close()
        table.clear()  # it may have made a generator, or counted under any name
        table.update(attributes)
        rewind()
        for value, before in lists:  # it may shuffle its files in place
            value[:] = before

    return undo
