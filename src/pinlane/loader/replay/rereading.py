"""Reading a stream again from the start of its pass, and proving that the order is the same."""

from collections.abc import Callable

from pinlane.loader.fetch.fetcher import Fetcher
from pinlane.loader.replay import refetch
from pinlane.loader.replay.fingerprint import TRIED_ITEMS, Evidence, Fingerprint, Fingerprinter
from pinlane.loader.replay.holdings import GLOBALS, Holdings, global_states, set_to
from pinlane.loader.replay.trial import undoing
from pinlane.loader.sampling.seeds import Seeds

_HEAD_BATCHES = 32


class Rereading:
    """Drops the batches that a stream gave before its fingerprint was saved.

    A field that is only a random draw, such as a sampled negative, says nothing of the order. It
    agrees in any order, and it differs in the right one if the trainer drew from its generator too.
    So where fields differ and the stream draws, a trial finds such fields, and they are left out.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        holdings: Holdings,
        begin: Callable[[], Fingerprinter | None],
        shares_globals: bool,
    ) -> None:
        """`begin` begins the pass. `shares_globals` says that the trainer draws between batches."""
        self._fetcher = fetcher
        self._holdings = holdings
        self._begin = begin
        self._shares_globals = shares_globals

    def prove(self, batches: int, saved: Fingerprint) -> None:
        """Drop this many batches. Raises ReplayError unless they had the saved order."""
        undo = undoing(self._fetcher, self._holdings)
        if (replayed := self._start()) is None:  # the stream has a state now, and no fingerprint
            self._drop(batches, batches)
            return
        at_start = self._holdings.save(with_globals=True)
        # Most differences show at once, and then a long replay need not be done twice.
        head = min(batches, _HEAD_BATCHES)
        self._drop(head, batches)
        done = head
        if replayed.begins_like(saved) or not self._has_drawn(at_start):
            self._drop(batches - head, batches)
            done = batches
        draws = set[str]()
        if replayed.so_far()["sums"] != saved["sums"] and self._has_drawn(at_start):
            if undo is None:  # any field that agrees may be a draw
                draws = {
                    n for n, s in replayed.so_far()["sums"].items() if s == saved["sums"].get(n)
                }
            else:
                undo()
                draws = self._constant_under_equal_draws()
                undo()
                replayed = self._start() or replayed
                done = 0
        self._drop(batches - done, batches)
        evidence = replayed.evidence or Evidence()
        replayed.evidence = None
        moved = any(at_start[name] != state for name, state in global_states().items())
        verdict = evidence.judge(replayed.so_far(), saved, self._shares_globals and moved, draws)
        refetch.require_same(*verdict)

    def _start(self) -> Fingerprinter | None:
        if (fingerprinter := self._begin()) is not None:
            fingerprinter.evidence = Evidence()
        return fingerprinter

    def _drop(self, count: int, of: int) -> None:
        if not refetch.fetch_again(self._fetcher, count, []):
            raise refetch.too_short(of)

    def _has_drawn(self, at_start: object) -> bool:
        return self._holdings.save(with_globals=True) != at_start

    def _constant_under_equal_draws(self) -> set[str]:
        """Return the fields that stay the same if every item begins with the same generators."""
        fingerprinter = self._start()
        stream = self._fetcher.stream
        seeds = stream.seeds
        try:
            self._fetcher.read_items(range(1), None)  # this one may also set the pass up
            while stream.count < TRIED_ITEMS and not stream.ended:
                for generator in (GLOBALS | self._holdings.owned()).values():
                    set_to(generator, 1)
                stream.seeds = Seeds(seeds[0], 1 - stream.count, 1)
                self._fetcher.read_items(range(1), None)
        except Exception:  # a bad item was reported when it was first met
            pass
        finally:
            stream.seeds = seeds
        evidence = fingerprinter and fingerprinter.evidence
        return evidence.constant_after_the_first() if evidence else set()
