"""The one sentence in `stats()` that names the option which would end the trainer's waiting."""

import math
from typing import NamedTuple

from pinlane.loader.contents.savings import Savings
from pinlane.loader.options import Options, can_share
from pinlane.loader.stats import LoaderStats
from pinlane.system import installed, limits
from pinlane.system.sizes import GIB, format_size

FEWEST_BATCHES = 8
"""With fewer, the waiting is mostly start-up and says little."""
_QUICK_BATCH_SECONDS = 0.005
_CHANGES_DRAWS = ", which changes the random draws"


class Circumstances(NamedTuple):
    """What the advice depends on, besides the stats."""

    options: Options
    workers: int
    cores: float
    """This rank's share of the machine."""
    epochs: int
    first_wait: float
    """The part of the waiting that was for each epoch's first batch, in seconds."""
    queued: float = 0.0
    """The part of the fetching that was spent waiting for a core, in seconds."""
    savings: Savings = Savings()


def advise(stats: LoaderStats, circumstances: Circumstances) -> str:
    """One sentence on what to change, if anything."""
    if not stats.batches:
        return "No batch has been loaded yet."
    if stats.unpinned_batches:
        return (
            f"{stats.unpinned_batches} of {stats.batches} batches were not pinned: keep fewer "
            "batches, or raise `ulimit -l` or the limit of set_memory_limit()."
        )
    if (private := max((w.private_bytes or 0 for w in stats.workers), default=0)) > 2 * GIB:
        return f"A worker has {format_size(private)} to itself: put long lists in a SharedList."
    if stats.batches < FEWEST_BATCHES:
        return "Too few batches have been loaded to give advice."
    seconds = stats.wait_seconds + stats.train_seconds + stats.device_wait_seconds or 1.0
    waits = f"The trainer waits for data {stats.wait_seconds / seconds:.0%} of the time"
    if stats.wait_seconds < 0.05 * seconds:
        return f"{waits}, so the loader keeps up."
    return f"{waits}{_remedy(stats, circumstances, seconds)}."


def _remedy(stats: LoaderStats, known: Circumstances, seconds: float) -> str:
    """The end of the sentence: why the trainer waits, and the change that gains most."""
    options = known.options
    if stats.slowest and stats.slowest[0].seconds > stats.wait_seconds / 2:
        samples = stats.batches * (options.fetch.batch_size or 1)
        if stats.slowest[0].seconds > 10 * stats.fetch_seconds / samples:
            return f", much of it for one sample: look at index {stats.slowest[0].index!r}"
    later_wait = stats.wait_seconds - known.first_wait
    making = stats.fetch_seconds + stats.collate_seconds
    if later_wait > max(_QUICK_BATCH_SECONDS * stats.batches, 4 * making, stats.wait_seconds / 2):
        return ", but not for the dataset or collate_fn: see whether the sampler is slow"
    work = stats.fetch_seconds / options.fetch.concurrency + stats.collate_seconds
    cpu = stats.fetch_cpu_seconds + stats.collate_seconds
    # With this many times the fetchers, the trainer would not wait.
    factor = min(max(math.ceil(1.2 * seconds / (seconds - stats.wait_seconds or 1e-9)), 2), 32)
    cores_are_full = cpu > 0.75 * known.cores * seconds
    if work < 0.75 * known.workers * seconds and not cores_are_full:
        return _for_idle_workers(stats, known, work / stats.batches, factor)
    if stats.collate_seconds > stats.fetch_seconds:
        return ", and collating takes longer than fetching: speed up collate_fn"
    if cores_are_full or known.queued > 0.4 * stats.fetch_seconds:
        return f" with every core in use{_for_busy_cores(stats, known)}"
    fetchers = max(known.workers, 1)
    if _sleeping(stats, known) > 0.5 and cpu < 0.6 * fetchers * seconds:
        return _for_slow_storage(stats, known, factor)
    wanted = max(min(fetchers * factor, math.ceil(known.cores)), known.workers + 1)
    return f" while cores are free: {_more_workers(known, wanted)}"


def _for_busy_cores(stats: LoaderStats, known: Circumstances) -> str:
    """Only doing less for each sample can help."""
    extra = known.options.extra
    cache = known.options.fetch.cache
    settings = []
    if known.savings.fusing and not extra.fuse_transforms:
        needs = "" if installed.has("numba") else " (it needs the extra `vision`)"
        settings.append(f"fuse_transforms=True{needs}")
    if known.savings.caching and cache is None and (size := limits.host_memory()[0] // 2 // GIB):
        settings.append(f'cache="{size}GiB" (it helps from the second epoch)')
    if settings:
        return f": pass {' and '.join(settings)}, and the batches stay the same"
    is_full = cache is not None and stats.cache_bytes > 0.9 * cache.limit
    if is_full and stats.cache_misses * known.epochs > 2 * (stats.cache_hits + stats.cache_misses):
        return ", and the cache is full: make it larger, on a local disk if memory is short"
    return ": make the samples cheaper to fetch, or keep what never changes with @pinlane.cached"


def _sleeping(stats: LoaderStats, known: Circumstances) -> float:
    """The share of the fetching that neither ran on a core nor waited for one."""
    return 1 - (stats.fetch_cpu_seconds + known.queued) / (stats.fetch_seconds or 1.0)


def _for_slow_storage(stats: LoaderStats, known: Circumstances, factor: int) -> str:
    """Most of the fetching is waiting, so more fetches should be in flight."""
    options = known.options
    cause = f", and fetching is {_sleeping(stats, known):.0%} waiting, not computing"
    if not can_share(options.fetch.dataset):
        return f"{cause}: {_more_workers(known, max(known.workers, 1) * min(factor, 4))}"
    now = options.fetch.concurrency
    remedy = f"pass concurrency={min(now * factor, max(2 * now, 64))}"
    if now > 1:
        return f"{cause}: {remedy}"
    if options.wants_repeatable:
        return f"{cause}: {remedy}, which changes global random draws (sample_seed() repeats)"
    return f"{cause}: {remedy}{_CHANGES_DRAWS}"


def _more_workers(known: Circumstances, wanted: int) -> str:
    fetch = known.options.fetch
    remedy = f"raise num_workers from {known.workers} to {wanted}"
    if fetch.iterable:  # every worker runs through the whole of a stream that does not shard itself
        return f"shard the dataset by worker and {remedy} in the program, which changes the batches"
    if not can_share(fetch.dataset):
        return f"{remedy}, which changes the batches"
    return remedy if fetch.seeded else remedy + _CHANGES_DRAWS


def _for_idle_workers(
    stats: LoaderStats, known: Circumstances, per_batch: float, factor: int
) -> str:
    """The trainer waits although the workers have time to spare."""
    options = known.options
    fetch = options.fetch
    waits_at_starts = known.first_wait > stats.wait_seconds / 2
    if waits_at_starts and known.first_wait > 2 * per_batch * known.epochs:
        if known.epochs == 1:
            return ", most of it for the workers to start: measure a longer run"
        if not options.persistent_workers:
            draws = "" if fetch.seeded else "changes the random draws and "
            return (
                ", most of it for workers to start in each epoch: pass persistent_workers=True, "
                f"which {draws}hides later edits of the dataset from them"
            )
    if per_batch < _QUICK_BATCH_SECONDS:
        return ", though a batch takes little time to make: only larger batches would help"
    if can_share(fetch.dataset) and fetch.concurrency == 1 and _sleeping(stats, known) > 0.5:
        # Fetching a batch's samples at once also shortens the wait for an epoch's first batch.
        return _for_slow_storage(stats, known, max(factor, fetch.batch_size or 1))
    if waits_at_starts:
        return f", most of it for each epoch's first batch: {_for_short_epochs(known)}"
    if can_share(fetch.dataset) and not fetch.seeded and fetch.concurrency == 1:
        return f' while workers idle behind slow batches: pass seed="auto"{_CHANGES_DRAWS}'
    return f" while workers idle: raise prefetch_factor to {2 * options.prefetch_factor}"


def _for_short_epochs(known: Circumstances) -> str:
    options = known.options
    if known.epochs == 1:
        return "measure a longer run"
    if options.extra.prefetch_next_epoch or not can_share(options.fetch.dataset):
        return "only longer epochs would help"
    settings = ["prefetch_next_epoch=True"]
    if not options.persistent_workers:
        settings.append("persistent_workers=True")
    if type(options.extra.seed) is not int:
        settings.append("seed=0, which changes the order and the random draws")
    return f"if the data stays the same between epochs, pass {' and '.join(settings)}"
