"""The one sentence in `stats()` that names the option which would end the trainer's waiting."""

import math
from typing import NamedTuple

from pinlane.loader.options import Options, can_share
from pinlane.loader.stats import LoaderStats
from pinlane.system.sizes import GIB, format_size

_WORTH_SHARING_SECONDS = 0.005  # to make one batch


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
    seconds = stats.wait_seconds + stats.train_seconds + stats.device_wait_seconds or 1.0
    waits = f"The trainer waits for data {stats.wait_seconds / seconds:.0%} of the time"
    if stats.wait_seconds < 0.05 * seconds:
        return f"{waits}, so the loader keeps up."
    return f"{waits}{_remedy(stats, circumstances, seconds)}."


def _remedy(stats: LoaderStats, circumstances: Circumstances, seconds: float) -> str:
    options, workers, cores = circumstances[:3]
    slowest, concurrency = stats.slowest, options.fetch.concurrency
    if slowest and stats.batches > 4 and slowest[0].seconds > stats.wait_seconds / 2:
        samples = stats.batches * (options.fetch.batch_size or 1)
        if slowest[0].seconds > 10 * stats.fetch_seconds / samples:
            return f", much of it for one sample: look at index {slowest[0].index!r}"
    later_wait = stats.wait_seconds - circumstances.first_wait
    making = stats.fetch_seconds + stats.collate_seconds
    if later_wait > max(_WORTH_SHARING_SECONDS * stats.batches, 4 * making, stats.wait_seconds / 2):
        return ", but not for the dataset or collate_fn: see whether the sampler is slow"
    work = stats.fetch_seconds / concurrency + stats.collate_seconds
    cpu = stats.fetch_cpu_seconds + stats.collate_seconds
    if workers and work < 0.75 * workers * seconds and cpu < 0.75 * cores * seconds:
        return _for_idle_workers(stats, circumstances, work / stats.batches)
    if stats.collate_seconds > stats.fetch_seconds:
        return ", and collating takes longer than fetching: speed up collate_fn"
    if cpu > 0.75 * cores * seconds or circumstances.queued > 0.4 * stats.fetch_seconds:
        return " with every core in use, so no option helps: make the samples cheaper to fetch"
    # With this many times the fetchers, the trainer would not wait.
    factor = min(max(math.ceil(1.2 * seconds / (seconds - stats.wait_seconds or 1e-9)), 2), 32)
    sleeping = 1 - (stats.fetch_cpu_seconds + circumstances.queued) / (stats.fetch_seconds or 1.0)
    # Every worker runs through the whole of a stream that does not shard itself.
    more = "shard the dataset by worker and raise" if options.fetch.iterable else "raise"
    if sleeping > 0.5 and cpu < 0.6 * max(workers, 1) * seconds:
        idle = f", and fetching is {sleeping:.0%} waiting, not computing"
        if not can_share(options.fetch.dataset):
            return (
                f"{idle}: {more} num_workers from {workers} to {max(workers, 1) * min(factor, 4)}"
            )
        first = (
            "draw any random numbers from sample_seed() and "
            if options.wants_repeatable and concurrency == 1
            else ""
        )
        wanted = min(concurrency * factor, max(2 * concurrency, 64))
        return f"{idle}: {first}pass concurrency={wanted}"
    wanted = max(min(max(workers, 1) * factor, math.ceil(cores)), workers + 1)
    return f" while cores are free: {more} num_workers from {workers} to {wanted}"


def _for_idle_workers(stats: LoaderStats, circumstances: Circumstances, per_batch: float) -> str:
    """The trainer waits although the workers have time to spare."""
    options, _, _, epochs, first_wait, _ = circumstances
    if first_wait > stats.wait_seconds / 2 and first_wait > 2 * per_batch * epochs:
        if epochs == 1:
            return ", most of it for the workers to start: measure a longer run"
        if not options.persistent_workers:
            return ", most of it for workers to start in each epoch: pass persistent_workers=True"
    if per_batch < _WORTH_SHARING_SECONDS:
        return ", though a batch takes little time to make: only larger batches would help"
    if can_share(options.fetch.dataset) and not options.shares_batches:
        return " while workers idle: pass seed= to let them fill the oldest batch together"
    if first_wait > stats.wait_seconds / 2:
        return ", most of it for each epoch's first batch: only longer epochs would help"
    return f" while workers idle: raise prefetch_factor to {2 * options.prefetch_factor}"
