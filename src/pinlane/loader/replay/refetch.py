"""Fetching and dropping the batches that were delivered before a resume or a restart."""

import contextlib
import sys
from time import monotonic
from typing import Any

from pinlane.loader.fetch.fetcher import Fetcher
from pinlane.loader.replay import randomness
from pinlane.loader.replay.fingerprint import Likeness
from pinlane.loader.sampling.seeds import Seeds
from pinlane.loader.stateful import ReplayError

PROGRESS_SECONDS = 10.0
_WAY_ON = (
    "Give the stream state_dict() and load_state_dict(), or make its order repeatable: seed each "
    "shuffle (in WebDataset: detshuffle=True, .shuffle(n, seed=0), and deterministic=True for "
    "ResampledShards), and pass seed= to the loader if it shuffles with a global generator."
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


def require_same(verdict: Likeness, differing: list[str]) -> None:
    """Raise ReplayError unless a replay is proved to have had the saved order."""
    if verdict is Likeness.SAME:
        return
    if verdict is Likeness.UNREADABLE:
        raise ReplayError(
            "Cannot resume: the stream was read again from its start, but the loader cannot read "
            f"{_named(differing)}, and no other field proves that the order is the same. Put a "
            "label or a key in each item, or give the stream state_dict() and load_state_dict(). "
            f"{_AFRESH}"
        )
    found = (
        "Cannot resume: the stream was read again from its start, and its items differ in "
        f"{_named(differing)} from those before the saved state"
    )
    if verdict is Likeness.DIFFERENT:
        raise ReplayError(f"{found}, so samples would be lost or repeated. {_WAY_ON} {_AFRESH}")
    raise ReplayError(
        f"{found}. That may be only random augmentation, but no field proves that the order is the "
        "same: a counter does not. Put a label or a key in each item, or make the augmentation "
        f"repeatable with seed=, or give the stream state_dict() and load_state_dict(). {_AFRESH}"
    )


def not_repeatable(differing: list[str]) -> ReplayError:
    return ReplayError(
        "Cannot resume: the state is from an older pinlane, another rank or torchdata, and does "
        "not hold the stream's order. The stream was read again from its start twice, and its "
        f"items differ in {_named(differing)}, so samples would be lost or repeated. Load this "
        "rank's own state, or one from the end of an epoch. If torchdata's state is from the first "
        f"epoch, say so with set_epoch(0) on the loader. {_AFRESH}"
    )


def other_since_snapshot(differing: list[str]) -> ReplayError:
    return ReplayError(
        "Cannot resume: the stream went on from the latest snapshot of its state, and its items "
        f"differ in {_named(differing)} from those that had followed that snapshot, so samples "
        "would be lost or repeated. Put all that decides its order in its state_dict(). For a "
        f"source that cannot be read twice, pass snapshot_every_n_steps=1. {_AFRESH}"
    )


def too_short(batches: int) -> ReplayError:
    return ReplayError(
        f"Cannot resume: the stream was read again from its start, and ended before the {batches} "
        f"batches that it had given before the saved state. {_WAY_ON} {_AFRESH}"
    )


def _named(fields: list[str]) -> str:
    return ", ".join(fields[:4])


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
