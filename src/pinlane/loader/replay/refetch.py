"""Fetching and dropping the batches that were delivered before a resume or a restart."""

import contextlib
import sys
from time import monotonic
from typing import Any

from pinlane.loader.fetch.fetcher import Fetcher
from pinlane.loader.fetch.stream import SampleStream
from pinlane.loader.replay import randomness
from pinlane.loader.replay.fingerprint import Fingerprint, Fingerprinter, Likeness
from pinlane.loader.sampling.seeds import Seeds
from pinlane.loader.stateful import ReplayError

PROGRESS_SECONDS = 10.0
_SEARCH_SECONDS = 30.0
_WAY_ON = (
    "Give the stream state_dict() and load_state_dict(), or make its order repeatable: seed each "
    "shuffle (in WebDataset, use detshuffle), and pass seed= to the loader if it shuffles with a "
    "global generator."
)
_AFRESH = "To begin the epoch anew instead, call load_state_dict({}) and iter()."


def fetch_again(fetcher: Fetcher, batches: int, since: list[Any]) -> bool:
    """Fetch and drop this many batches. Returns False if a stream ran out before that.

    `since` has each batch's indices and generators, where those are needed.
    """
    began = told_at = monotonic()
    for number in range(batches):
        fetch, rng = since[number] if number < len(since) else (None, None)
        if rng is not None:
            randomness.restore(rng)
        with contextlib.suppress(Exception):  # it was reported when it first happened
            if not _skip(fetcher, fetch):
                return False
        if (now := monotonic()) - told_at >= PROGRESS_SECONDS:
            told_at = now
            left = (now - began) / (number + 1) * (batches - number - 1)
            print(
                f"pinlane: resuming has read {number + 1} of {batches} earlier batches again; "
                f"about {left:.0f} s to go",
                file=sys.stderr,
                flush=True,
            )
    return True


def check(
    replayed: Fingerprinter, saved: Fingerprint, stream: SampleStream | None, may_draw_anew: bool
) -> str | None:
    """Return None if the replay had the same order, or a warning if that cannot be told.

    Before it gives a warning it reads on in `stream`, to look for the saved items there.

    Raises:
        ReplayError: If the order was another.
    """
    verdict, differing = replayed.judge(saved, may_draw_anew)
    if verdict is Likeness.UNKNOWN and stream is not None:
        assert replayed.evidence is not None
        deadline = monotonic() + _SEARCH_SECONDS
        with contextlib.suppress(Exception):  # StopIteration, most often
            while not stream.ended and replayed.evidence.wants_more() and monotonic() < deadline:
                stream[0]
        if replayed.evidence.has_moved(saved):
            verdict = Likeness.DIFFERENT
    fields = ", ".join(differing[:4]) or "their number"
    if verdict is Likeness.DIFFERENT:
        raise ReplayError(
            f"Cannot resume: the stream was read again from its start, and its items differ in "
            f"{fields} from those before the saved state, so samples would be lost or repeated. "
            f"{_WAY_ON} {_AFRESH}"
        )
    if verdict is Likeness.UNKNOWN:
        return (
            f"The stream was read again to resume it, and its items differ in {fields}. That looks "
            "like random augmentation, since no item came at another place, but no field proves "
            "that the order is the same. Put a label or a key in each item to have it proved."
        )
    return None


def too_short(batches: int) -> ReplayError:
    return ReplayError(
        f"Cannot resume: the stream was read again from its start, and ended before the {batches} "
        f"batches that it had given before the saved state. {_WAY_ON} {_AFRESH}"
    )


def _skip(fetcher: Fetcher, fetch: list[Any] | None) -> bool:
    """Fetch and drop one batch. A custom `collate_fn` runs too, since it may draw numbers."""
    options = fetcher.options
    stream = fetcher.stream
    if fetch is not None:
        indices, seeds = fetch
        fetched = fetcher.reader.read(indices if options.batched else [indices], Seeds(*seeds))
    else:
        places = range(stream.count, stream.count + (options.batch_size or 1))
        if stream.ended or (items := fetcher.read_items(places, None)) is None:
            return False
        fetched = items
    if not fetcher.by_default:
        options.collate_fn(fetched.samples if options.batched else fetched.samples[0])
    return True
