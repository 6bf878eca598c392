"""Fetching and collating one batch, in a worker or in the trainer's own process."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate

from pinlane.cache.scope import serving
from pinlane.errors import WorkerError
from pinlane.loader.collate import rows
from pinlane.loader.collate.default import Collator
from pinlane.loader.collate.errors import mismatch, note, short
from pinlane.loader.fetch.fusion import FusedRows, fusion_scope
from pinlane.loader.fetch.owned import OwnedSeeds
from pinlane.loader.fetch.samples import Fetched, SampleReader
from pinlane.loader.fetch.stream import SampleStream
from pinlane.loader.options import FetchOptions
from pinlane.loader.sampling.seeds import Seeds, seed_globals
from pinlane.loader.stats import Timing

END: Any = object()
"""An iterable dataset has run out."""
_NOT_AWAITED = (
    "The samples are coroutines, which a collate_fn of your own gets as they are, as in torch. "
    "Pass concurrency=2 or more to have the loader await them."
)


class Fetcher:
    """Reads one copy of the dataset, batch by batch."""

    def __init__(self, options: FetchOptions, collator: Collator) -> None:
        self.timing = Timing()
        """Of the last batch."""
        self.skipped: list[tuple[int, Any]] = []
        """The place and the error of each sample that the last batch left out."""
        self.options = options
        self._collator = collator
        self.by_default = options.collate_fn is default_collate
        self.stream = SampleStream(options.dataset)
        self.reader = SampleReader(options, self.stream if options.iterable else options.dataset)
        self.around: Callable[[Callable[[], Any]], Any] | None = None
        """After a resume, it is given each call of `batch`, and may make it twice."""
        self._recheck_in = 0
        self._of_collation = OwnedSeeds.of_collation(options.collate_fn)

    def close(self) -> None:
        """Drop the dataset's iterator, so that a generator's `finally` and `with` blocks end."""
        self.stream.items = None

    def batch(self, indices: Any, seeds: Seeds) -> Any:
        """The batch, or END. An exception leaves with a note of where it arose."""
        if (around := self.around) is not None:
            try:
                self.around = None
                return around(lambda: self.batch(indices, seeds))
            finally:
                self.around = around
        if not self.options.iterable:
            return self.fetch_and_collate(indices if self.options.batched else (indices,), seeds)
        if self.stream.ended:
            return END
        places = range(self.stream.count, self.stream.count + (self.options.batch_size or 1))
        try:
            if (fetched := self.read_items(places, self._row_store(places))) is None:
                return END
            return self.collate(fetched, list(places[: len(fetched.samples)]), seeds)
        except StopIteration as error:
            raise never_stop_iteration(error) from error
        finally:
            self._collator.stacked.clear()

    def fetch_and_collate(self, indices: Any, seeds: Seeds) -> Any:
        """A map-style dataset's batch. With `batch_size=None`, `indices` holds the one index."""
        try:
            fetched = self.reader.read(indices, seeds, self._row_store(indices))
            return self.collate(fetched, indices, seeds)
        except StopIteration as error:
            raise never_stop_iteration(error) from error
        finally:
            self._collator.stacked.clear()

    def collate(self, fetched: Fetched, indices: Any, seeds: Seeds) -> Any:
        """Make a batch of what was fetched for these indices, and set `timing` and `skipped`."""
        options = self.options
        self.skipped = fetched.failures
        if fetched.failures:
            left_out = dict(fetched.failures)
            indices = [index for place, index in enumerate(indices) if place not in left_out]
            if not indices:
                self.skipped = []
                note(error := fetched.failures[0][1], "No sample of its batch could be fetched.")
                raise error
        samples = fetched.samples if options.batched else fetched.samples[0]
        began = perf_counter()
        try:
            if self.by_default:
                batch = self._collator.collate(samples)
            else:
                with serving(self.reader.cache), fusion_scope(options.fused):
                    batch = self._call_collate_fn(samples, seeds)
        except Exception as error:
            self._explain(error, samples, indices)
            raise
        self.timing = Timing(
            fetched.seconds,
            perf_counter() - began,
            fetched.slowest,
            fetched.slowest_at,
            fetched.cpu_seconds,
            fetched.queued_seconds,
            cache=self.reader.cache.report() if self.reader.cache else None,
            fused=() if options.fused is None else options.fused.notes(),
        )
        return batch

    def _call_collate_fn(self, samples: Any, seeds: Seeds) -> Any:
        if self.options.seeded and not self.options.iterable:
            seed_globals(seed := seeds.of_collation())
            owned = self._of_collation
            if seeds.reach_owned_generators() and not owned.is_idle(seeds.key):
                call = functools.partial(self.options.collate_fn, samples)
                with owned.borrowed():
                    return owned.call(call, seeds.key, seed)
        return self.options.collate_fn(samples)

    def read_items(self, places: range, store: Callable[[Any], Any] | None) -> Fetched | None:
        """An iterable dataset's next items, or None if they do not make a batch."""
        stream = self.stream
        key, first, step = stream.seeds
        seeds = tuple.__new__(Seeds, (key, first + stream.count * step, step))  # saves two calls
        fetched = self.reader.read(places, seeds, store)
        count = len(fetched.samples)
        fetched.slowest_at += stream.count
        stream.count += count
        stream.ended = count < len(places)
        if stream.after_read is not None:
            stream.after_read(stream.ended)
        if not count or (stream.ended and self.options.drop_last):
            return None
        if stream.on_batch is not None:
            if self._collator.stacked:
                self._collator.fill_rows()
            stream.on_batch(fetched.samples)
        return fetched

    def _row_store(self, indices: Any) -> Callable[[Any], Any] | None:
        """What moves the large leaves of each sample to their rows, if that is worth trying."""
        if not self._plans_rows(indices):
            return None
        trees: list[Any] = []

        def store(sample: Any) -> Any:
            if not trees:
                trees.append(rows.plan(sample, len(indices), self._collator))
                self._recheck_in = 0 if trees[0] else 64
            return sample if trees[0] is None else rows.store(sample, trees[0])

        if self.options.fused is not None:
            return FusedRows(self.options.dataset, len(indices), self._collator, store)
        return store

    def _plans_rows(self, indices: Any) -> bool:
        """Looking for large leaves costs time, so after finding none it is done seldom."""
        self._recheck_in -= 1
        return (
            self._recheck_in < 0
            and self.by_default
            and self.options.batched
            and not self.reader.whole_batches
            and hasattr(indices, "__len__")
            and self._collator.allocate is not None
            and self._collator.is_usual()
        )

    def _explain(self, error: Exception, samples: Any, indices: Any) -> None:
        kind = "items" if self.options.iterable else "indices"
        shown = indices if self.options.batched or self.options.iterable else indices[0]
        note(error, f"While collating the dataset's {kind} {short(shown)}.")
        if self.options.batched:
            with contextlib.suppress(Exception):  # a failed diagnosis must not hide the error
                if inspect.iscoroutine(samples[0]):
                    note(error, _NOT_AWAITED)
                elif found := mismatch(samples, list(map(self.reader.name, indices))):
                    note(error, found)


def never_stop_iteration(error: BaseException) -> BaseException:
    """The error to raise in place of this one, which must not look like the end of the epoch."""
    if not isinstance(error, StopIteration):
        return error
    where = " ".join(getattr(error, "__notes__", ())) or error
    wrapped = WorkerError(
        f"StopIteration was raised, and would have ended the epoch early. {where} "
        "Look for a next() on an iterator that has run out."
    )
    wrapped.__cause__ = error
    return wrapped
