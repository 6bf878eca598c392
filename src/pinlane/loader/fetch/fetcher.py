"""Fetching and collating one batch, in a worker or in the trainer's own process."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate

from pinlane.errors import WorkerError
from pinlane.loader.collate import rows
from pinlane.loader.collate.default import Collator
from pinlane.loader.collate.errors import mismatch, note, short
from pinlane.loader.fetch.samples import Fetched, SampleReader
from pinlane.loader.fetch.seeding import Seeds, seed_globals
from pinlane.loader.options import FetchOptions
from pinlane.loader.resume import hugging_face, randomness
from pinlane.loader.resume.position import DatasetState, WorkerPosition, is_stateful, unsaved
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
        self._options = options
        self._dataset = options.dataset
        self._collator = collator
        self.by_default = options.collate_fn is default_collate
        self._stream, self._stream_seeds = _Stream(options.dataset), Seeds()
        self.reader = SampleReader(options, self._stream if options.iterable else options.dataset)
        self._count = 0  # items drawn from an iterable dataset
        self._ended = False
        self._recheck_in = 0
        self._loaded_streams: list[Any] = []

    def begin(self, position: WorkerPosition, stream_seed: int) -> frozenset[str]:
        """Start an epoch, or go back to where `position` says that one had got to.

        `stream_seed` is for this worker's pass over an iterable dataset. Returns the names of the
        global generators that are part of the dataset's state.
        """
        start, now, options = position.start or {}, position.now or {}, self._options
        in_mid_epoch = bool(position.batches) and position.resumable()
        hugging_face.unload_abandoned(self._dataset)
        self._stream_seeds, self._ended = Seeds(stream_seed), position.exhausted()
        generators = frozenset[str]()
        ambient = start.get("rng")
        if "dataset" in start and not (in_mid_epoch and "dataset" in now):
            before = randomness.capture()  # newer than any generator in the last epoch's state
            generators = self._load(start, goes_on=False)
            self._replay(start, len(start.get("since", [])))
            ambient = None if ambient and start.get("since") else ambient or before
        if ambient is not None:
            randomness.restore(ambient)
        if options.seeded:
            seed_globals(stream_seed)
        if in_mid_epoch and "dataset" in now:
            generators = self._load(now, goes_on=not self._ended)
        if options.iterable and not self._ended:
            if not (in_mid_epoch and "own_iterator" in now):
                self._stream.items = iter(self._dataset)
            self._stream.may_be_spent = "dataset" in start and not in_mid_epoch
            if in_mid_epoch and "iterator" in now:
                self._stream.items.load_state_dict(now["iterator"])
        self._catch_up(position, in_mid_epoch)
        return generators

    def close(self) -> None:
        """Drop the dataset's iterator, so that a generator's `finally` and `with` blocks end."""
        self._stream.items = None

    def has_run_out(self) -> bool:
        return self._ended

    def is_stateful(self) -> bool:
        return is_stateful(self._dataset) or is_stateful(self._stream.items)

    def dataset_state(self, rng: bool) -> DatasetState:
        """The state of the dataset and its iterator, and with `rng` of the global generators."""
        is_own = self._stream.items is self._dataset
        parts = {"dataset": self._dataset, "iterator": None if is_own else self._stream.items}
        try:
            state = {name: part.state_dict() for name, part in parts.items() if is_stateful(part)}
        except Exception as error:
            state = unsaved("dataset", error)
        if is_own and state:
            state["own_iterator"] = True
        if self._ended:
            state["exhausted"] = True
        return state | {"rng": randomness.capture()} if rng else state

    def batch(self, indices: Any, seeds: Seeds) -> Any:
        """The batch, or END. An exception leaves with a note of where it arose."""
        if not self._options.iterable:
            return self.fetch_and_collate(indices if self._options.batched else (indices,), seeds)
        if self._ended:
            return END
        places = range(self._count, self._count + (self._options.batch_size or 1))
        try:
            if (fetched := self._read_items(places, self._row_store(places))) is None:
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
        options, self.skipped = self._options, fetched.failures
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
                if options.seeded and not options.iterable:
                    seed_globals(seeds.of_collation())
                batch = options.collate_fn(samples)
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
        )
        return batch

    def _read_items(self, places: range, store: Callable[[Any], Any] | None) -> Fetched | None:
        """An iterable dataset's next items, or None if they do not make a batch."""
        fetched = self.reader.read(places, self._stream_seeds.from_place(self._count), store)
        fetched.slowest_at += self._count
        self._count += len(fetched.samples)
        self._ended = len(fetched.samples) < len(places)
        if self._loaded_streams:
            self._loaded_streams = hugging_face.unload(self._loaded_streams, not self._ended)
        return None if not fetched.samples or (self._options.drop_last and self._ended) else fetched

    def _load(self, state: DatasetState, goes_on: bool) -> frozenset[str]:
        """Give the dataset its state, for a pass that `goes_on` or for a new one."""
        if "own_iterator" in state:  # it may open its source only in `__iter__`
            self._stream.items = iter(self._dataset)
        with randomness.finding_those_set() as generators:
            self._dataset.load_state_dict(copy.deepcopy(state["dataset"]))
        streams = hugging_face.streams_in(self._dataset)
        hugging_face.note_loaded(streams)
        self._loaded_streams = streams if goes_on else hugging_face.unload(streams)
        return frozenset(generators)

    def _catch_up(self, position: WorkerPosition, has_snapshot: bool) -> None:
        """Fetch and drop the batches that came after the dataset's latest state."""
        now, iterable = position.now or {}, self._options.iterable
        behind = position.batches if iterable and not has_snapshot else position.behind()
        if not (has_snapshot or iterable) or self._ended:
            behind = 0
        self._count = (position.batches - behind) * (self._options.batch_size or 1)
        self._replay(now if has_snapshot else {}, behind)
        if "rng" in now and not (has_snapshot and behind):
            randomness.restore(now["rng"])

    def _replay(self, state: DatasetState, batches: int) -> None:
        if batches and (rng := state.get("rng") or state.get("replay_rng")):
            randomness.restore(rng)
        since = state.get("since", [])
        for number in range(batches):
            fetch, rng = since[number] if number < len(since) else (None, None)
            if rng is not None:
                randomness.restore(rng)
            with contextlib.suppress(Exception):  # it was reported when it first happened
                self._skip(fetch)

    def _skip(self, fetch: list[Any] | None) -> None:
        """Fetch and drop a batch. A custom `collate_fn` runs too, since it may draw numbers."""
        options = self._options
        if fetch is None:
            places = range(self._count, self._count + (options.batch_size or 1))
            fetched = self._read_items(places, None)
        else:
            indices, seeds = fetch
            fetched = self.reader.read(indices if options.batched else [indices], Seeds(*seeds))
        if fetched and not self.by_default:
            options.collate_fn(fetched.samples if options.batched else fetched.samples[0])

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

        return store

    def _plans_rows(self, indices: Any) -> bool:
        """Looking for large leaves costs time, so after finding none it is done seldom."""
        self._recheck_in -= 1
        return (
            self._recheck_in < 0
            and self.by_default
            and self._options.batched
            and not self.reader.whole_batches
            and hasattr(indices, "__len__")
            and self._collator.allocate is not None
            and self._collator.is_usual()
        )

    def _explain(self, error: Exception, samples: Any, indices: Any) -> None:
        kind = "items" if self._options.iterable else "indices"
        shown = indices if self._options.batched or self._options.iterable else indices[0]
        note(error, f"While collating the dataset's {kind} {short(shown)}.")
        if self._options.batched:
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


class _Stream:
    """An iterable dataset that is read like a map-style one. Any index gives the next item."""

    def __init__(self, dataset: Any) -> None:
        self.items: Any = None
        self.may_be_spent = False
        self._dataset = dataset

    def __getitem__(self, index: int) -> Any:
        if self.may_be_spent:
            # Its state from the end of the last epoch may mean "nothing left", once.
            self.may_be_spent = False
            with contextlib.suppress(StopIteration):
                return next(self.items)
            self.items = iter(self._dataset)
        return next(self.items)
