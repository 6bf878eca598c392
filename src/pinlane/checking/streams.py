"""Whether every worker yields the same items of an iterable dataset.

Workers that divide a stream of repeated values can yield equal items too. So each is also compared
with one worker alone, which gives the whole stream.
"""

from collections import Counter
from itertools import chain

from pinlane.checking.report import CannotJudge, CheckReport, Finding
from pinlane.checking.spy import GLOBALS
from pinlane.checking.trials import TrialResult, Trials

_ITEMS = 512  # of each worker, once the first few batches have raised a suspicion
_FEWEST_SHUFFLED = 8


def check_stream(trials: Trials, report: CheckReport) -> None:
    """Add a finding if each worker yields the whole stream."""
    if not trials.is_iterable or trials.workers < 2:
        return
    # With equal seeds, workers that do not divide the stream agree even if it is shuffled.
    seeded_alike = _items(trials.run(spied=True, reseeded=frozenset(GLOBALS)))
    if len(seeded_alike) > 1 and _begin_alike(seeded_alike) and _is_duplicated(trials):
        report.findings.append(
            Finding(
                "duplicate_items",
                "dataset.__iter__",
                f"every worker yields the same items, so each comes {trials.workers} times.",
                "give each worker its part: with info = torch.utils.data.get_worker_info(), yield "
                "only itertools.islice(items, info.id, None, info.num_workers).",
            )
        )
    elif shuffler := _shuffles_before_dividing(trials, seeded_alike):
        report.findings.append(
            Finding(
                "duplicate_items",
                "dataset.__iter__",
                f"each worker shuffles with its own seed of {shuffler} before it takes its part, "
                "so some items come twice and others never.",
                "take the worker's part first, and then shuffle that.",
            )
        )
    else:
        report.passed.append("workers do not duplicate the stream")


def _long_run(trials: Trials) -> int:
    """Return the batches for each worker. Without a batch size, an item is likely a whole batch."""
    return int(max(_ITEMS // (trials.loader.batch_size or 8), 2))


def _shuffles_before_dividing(trials: Trials, seeded_alike: list[list[str]]) -> str | None:
    """Return the global generator that makes the workers' parts overlap, or None."""
    traces = [trace for trace in trials.watched().traces if trace.epoch == 0]
    once = [path for path in GLOBALS if any(t.generators[path].drew_once for t in traces)]
    pairs = zip(seeded_alike, (trace.samples for trace in traces), strict=False)
    if not once or all(_begin_alike(list(pair)) for pair in pairs):
        return None
    count = _long_run(trials) * trials.workers
    own_seeds = trials.run(spied=True, batches=count)
    if own_seeds.ended:
        one_seed = trials.run(spied=True, batches=count, reseeded=frozenset(once))
        ours = Counter(chain(*_items(own_seeds)))
        whole = Counter(chain(*_items(one_seed)))
        if ours == whole or ours.total() == len(ours):
            return None
        is_exact = whole.total() == len(whole) == ours.total() >= _FEWEST_SHUFFLED
        if is_exact and ours.keys() < whole.keys():
            return once[0]
    raise CannotJudge(
        f"each worker draws from {once[0]} with its own seed as it begins. If that shuffles the "
        "stream, the worker must take its part first"
    )


def _is_duplicated(trials: Trials) -> bool:
    count = _long_run(trials)
    together = trials.run(spied=True, batches=count * trials.workers)
    alone = trials.run(spied=True, batches=count, workers=1)
    [stream] = _items(alone)
    parts = _items(together)
    distinct = len(set(stream))
    if together.ended and any(len(part) < len(stream) for part in parts):
        return False
    if distinct < 2:
        raise CannotJudge("all its items are equal")
    mostly_distinct = distinct > len(stream) / 2
    if not _begin_alike(parts):
        is_whole = alone.ended and distinct == len(stream) >= _FEWEST_SHUFFLED
        if is_whole and all(Counter(part) == Counter(stream) for part in parts):
            return True
        raise CannotJudge(
            "its workers differ only in their random draws. That is right for a random stream. "
            "Stored data must be divided by get_worker_info(), or each item comes once per worker"
        )
    if not _begin_alike([stream, *parts]):
        return False
    if not (alone.ended or mostly_distinct):
        raise CannotJudge("its workers begin alike, but the stream repeats its values anyway")
    return True


def _items(outcome: TrialResult) -> list[list[str]]:
    return [trace.samples for trace in outcome.traces]


def _begin_alike(parts: list[list[str]]) -> bool:
    return all(len(set(items)) == 1 for items in zip(*parts, strict=False))
