"""Where a loader's time and memory went."""

import heapq
import itertools
import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

from pinlane.cache.access import CacheReport
from pinlane.loader.collate.errors import short
from pinlane.loader.options import FetchOptions
from pinlane.system.sizes import format_size
from pinlane.system.warn import warn
from pinlane.vision.report import FusionReport, Note

_SLOWEST = 5
_NO_PIPELINE = (
    "Nothing was fused, because the dataset called no Compose of torchvision's. Put its steps in "
    "one, or wrap them in pinlane.vision.fuse()."
)


@dataclass(frozen=True)
class SlowSample:
    """A sample that took long to fetch."""

    index: Any
    """Its index. For an iterable dataset, its position in its worker's stream."""
    seconds: float


@dataclass(frozen=True)
class WorkerStats:
    """One worker process."""

    id: int
    pid: int
    private_bytes: int | None
    """Memory that it shares with no other process: now, or at exit if it ran for a second."""


@dataclass(frozen=True)
class LoaderStats:
    """What `DataLoader.stats()` and `loader_stats` return: totals since the loader was made.

    It prints as a table.
    """

    batches: int
    """Batches delivered."""
    bytes: int
    """The size of the arrays that came through a worker's shared buffer or were pinned."""
    wait_seconds: float
    """Time that the trainer spent inside `next()`, waiting for data."""
    train_seconds: float
    """Time that it spent between two calls of `next()`."""
    fetch_seconds: float
    """Time spent in the dataset, summed over the workers and their concurrent fetches."""
    collate_seconds: float
    """Time spent collating, summed over the workers."""
    slowest: tuple[SlowSample, ...]
    """Up to five of the slowest samples. Empty for a dataset with `__getitems__`."""
    spills: int
    """Batches that outgrew their buffer, which then had to be pinned again."""
    unpinned_batches: int
    """Batches that should have been pinned and could not be."""
    restarts: int
    """Workers that were replaced."""
    workers: tuple[WorkerStats, ...]
    """The worker processes."""
    advice: str
    """One sentence on what to change."""
    route: str = ""
    """A sentence that says why batches are "lent" in the workers' buffers, or "copied" out."""
    device_wait_seconds: float = 0.0
    """Time inside `next()` spent waiting for the device. It is not part of `wait_seconds`."""
    fetch_cpu_seconds: float = 0.0
    """The part of `fetch_seconds` for which the fetching threads ran on a core."""
    skipped: tuple[Any, ...] = ()
    """The indices of the samples that `max_skipped_samples` has left out, in order."""
    cache_hits: int = 0
    """Images and `cached` results that came from the cache."""
    cache_misses: int = 0
    """Those that were decoded or computed, though the loader has a cache."""
    cache_bytes: int = 0
    """The size of all entries in the cache at the latest batch, including other loaders'."""
    fused: str = ""
    """With `fuse_transforms`: which steps were fused, and why the others ran as written."""

    def __str__(self) -> str:
        """A short table. Rows with nothing to report are left out."""
        seconds = self.wait_seconds + self.train_seconds + self.device_wait_seconds or 1.0
        fetching = f"{self.fetch_seconds:.2f} s, of which {self.fetch_cpu_seconds:.2f} s on a core"
        slowest = [f"index {short(s.index)} ({s.seconds:.3f} s)" for s in self.slowest[:3]]
        skipped = f"{len(self.skipped)}: {short(list(self.skipped[:8]))}"
        cache = f"{self.cache_hits:,} hits, {self.cache_misses:,} misses, "
        rows = {
            "batches": f"{self.batches:,} ({format_size(self.bytes)})",
            "training": f"{self.train_seconds:.2f} s",
            "waiting for data": f"{self.wait_seconds:.2f} s ({self.wait_seconds / seconds:.0%})",
            "waiting for device": self.device_wait_seconds >= 0.005
            and f"{self.device_wait_seconds:.2f} s",
            "workers": len(self.workers),
            "fetching": fetching,
            "collating": f"{self.collate_seconds:.2f} s",
            "cache": (self.cache_hits or self.cache_misses)
            and cache + format_size(self.cache_bytes),
            "slowest samples": ", ".join(slowest),
            "skipped samples": self.skipped and skipped,
            "restarts": self.restarts,
            "unpinned batches": self.unpinned_batches,
            "transforms": self.fused,
            "route": self.route,
            "advice": self.advice,
        }
        return "\n".join(
            textwrap.fill(str(value), 100, initial_indent=f"{name:20}", subsequent_indent=" " * 20)
            for name, value in rows.items()
            if value
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Show the table when this is the value of a cell in IPython or a notebook."""
        printer.text(str(self))


class Timing(NamedTuple):
    """How long one batch took to make, in seconds."""

    fetch: float = 0.0
    collate: float = 0.0
    slowest: float = 0.0
    slowest_at: int = 0
    """The slowest sample's place in the batch, or in an iterable dataset's stream."""
    fetch_cpu: float = 0.0
    fetch_queued: float = 0.0
    """The part of `fetch` that was spent waiting for a core."""
    cache: CacheReport | None = None
    fused: tuple[Note, ...] = ()
    """All that this worker has noted of fused transforms."""


class Recorder:
    """The running totals behind `LoaderStats`."""

    def __init__(self) -> None:
        self.batches = self.bytes = self.spills = self.unpinned = self.restarts = 0
        self.wait = self.train = self.fetch = self.collate = self.device_wait = 0.0
        self.fetch_cpu = self.fetch_queued = self.first_wait = 0.0
        self.cache_hits = self.cache_misses = self.cache_bytes = 0
        self._cache_warnings: set[str] = set()
        self.epochs = 0
        self.chosen_workers = 0
        """The number that "auto" has come to, where the next epoch begins."""
        self.warned_of_draws = False
        self.skipped: list[Any] = []
        self.fused: FusionReport | None = None
        self.processes: list[Any] = []
        self.cores = 0
        """How many cores the workers may use, if those are not this host's."""
        self._slowest: list[tuple[float, int, Any]] = [
            (0.0, -n, None) for n in range(_SLOWEST, 0, -1)
        ]

    def add_batch(self, timing: Timing, options: FetchOptions, indices: Any) -> None:
        self.batches += 1
        self.fetch += timing.fetch
        self.fetch_cpu += timing.fetch_cpu
        self.fetch_queued += timing.fetch_queued
        self.collate += timing.collate
        if options.fused is not None:
            self.fused = self.fused or FusionReport()
            self.fused.merge(timing.fused)
        if timing.slowest > self._slowest[0][0]:
            index = timing.slowest_at if options.iterable else indices
            if options.batched and not options.iterable:
                index = next(itertools.islice(indices, timing.slowest_at, None), None)
            heapq.heapreplace(self._slowest, (timing.slowest, self.batches, index))
        if timing.cache is not None:
            self._add_cache_report(*timing.cache)

    def _add_cache_report(
        self, hits: int, misses: int, nbytes: int, warnings: tuple[str, ...]
    ) -> None:
        self.cache_hits += hits
        self.cache_misses += misses
        self.cache_bytes = max(self.cache_bytes, nbytes)  # replies may be older than one another
        for message in warnings:
            if message not in self._cache_warnings:
                self._cache_warnings.add(message)
                warn(message, RuntimeWarning)

    def report(self, route: str) -> LoaderStats:
        """The stats, as yet without advice."""
        ranked = sorted(self._slowest, reverse=True)
        unique = {
            repr(index): SlowSample(index, seconds) for seconds, _, index in ranked[::-1] if seconds
        }
        slowest = tuple(sorted(unique.values(), key=lambda sample: -sample.seconds))
        workers = tuple(
            WorkerStats(n, p.pid, p.private_bytes()) for n, p in enumerate(self.processes)
        )
        return LoaderStats(
            batches=self.batches,
            bytes=self.bytes,
            wait_seconds=self.wait,
            train_seconds=self.train,
            fetch_seconds=self.fetch,
            collate_seconds=self.collate,
            slowest=slowest,
            spills=self.spills,
            unpinned_batches=self.unpinned,
            restarts=self.restarts,
            workers=workers,
            advice="",
            route=route,
            device_wait_seconds=self.device_wait,
            fetch_cpu_seconds=self.fetch_cpu,
            skipped=tuple(self.skipped),
            cache_hits=self.cache_hits,
            cache_misses=self.cache_misses,
            cache_bytes=self.cache_bytes,
            fused="" if self.fused is None else str(self.fused) or _NO_PIPELINE,
        )
