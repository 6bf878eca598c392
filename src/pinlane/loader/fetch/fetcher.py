"""Fetching and collating one batch, in a worker or in the trainer's own process."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate

from pinlane.errors import WorkerError
from pinlane.loader.collate import rows
from pinlane.loader.collate.default import Collator
from pinlane.loader.collate.errors import mismatch, note, short
from pinlane.loader.options import FetchOptions
from pinlane.loader.resume import randomness
from pinlane.loader.resume.frameworks import is_hugging_face_stream
from pinlane.loader.resume.position import DatasetState, WorkerPosition, is_stateful, unsaved
from pinlane.loader.stats import Timing

END: Any = object()
"""An iterable dataset has run out."""


class Fetcher:
    """Reads one copy of the dataset, batch by batch."""

    def __init__(self, options: FetchOptions, collator: Collator) -> None:
        self.timing = Timing()
        """Of the last batch."""
        self._options = options
        self._dataset = options.dataset
        self._collator = collator
        self._by_default = options.collate_fn is default_collate
        self._items: Any = None  # an iterable dataset's iterator
        self._count = 0  # items drawn from an iterable dataset
        self._ended = self._may_be_spent = False
        self._recheck_in = 0

    def begin(self, position: WorkerPosition) -> None:
        """Start an epoch, or go back to where `position` says that one had got to."""
        start, now = position.start or {}, position.now or {}
        saved = now if position.batches else start
        sticky = is_hugging_face_stream(self._dataset)  # its state says only where a pass stands
        if "dataset" in saved and not (sticky and (position.exhausted() or not position.batches)):
            self._dataset.load_state_dict(saved["dataset"])
        if "rng" in start:
            randomness.restore(start["rng"])
        self._count, self._ended = 0, position.exhausted()
        if self._options.iterable and not self._ended:
            self._items = iter(self._dataset)
            self._may_be_spent = "dataset" in start and not position.batches
            if sticky and "dataset" in now:
                self._items = _then_unloaded(self._dataset, self._items)
            if "iterator" in now:
                self._items.load_state_dict(now["iterator"])
            elif "dataset" not in now:
                self._skip(position.batches)
        if "rng" in now:
            randomness.restore(now["rng"])

    def close(self) -> None:
        """Drop the dataset's iterator, so that a generator's `finally` and `with` blocks end."""
        self._items = None

    def is_stateful(self) -> bool:
        return is_stateful(self._dataset) or is_stateful(self._items)

    def dataset_state(self, rng: bool) -> DatasetState:
        """The state of the dataset and its iterator, and with `rng` of the global generators."""
        parts = {"dataset": self._dataset, "iterator": self._items}
        try:
            state = {name: part.state_dict() for name, part in parts.items() if is_stateful(part)}
        except Exception as error:
            state = unsaved("dataset", error)
        if self._ended:
            state["exhausted"] = True
        return state | {"rng": randomness.capture()} if rng else state

    def batch(self, indices: Any) -> Any:
        """The batch, or END. An exception leaves with a note of where it arose."""
        if self._ended:
            return END
        began, first_item = perf_counter(), self._count
        try:
            samples, worst, slowest = self._fetch(indices)
            if samples is END:
                self._ended = True
                return END
            fetched = perf_counter()
            try:
                batch = (
                    self._collator.collate(samples)
                    if self._by_default
                    else self._options.collate_fn(samples)
                )
            except Exception as error:
                self._explain(error, samples, indices, first_item)
                raise
        except StopIteration as error:
            where = " ".join(getattr(error, "__notes__", ()))
            raise WorkerError(
                f"StopIteration was raised, and would have ended the epoch early. {where} "
                "Look for a next() on an iterator that has run out."
            ) from error
        finally:
            self._collator.stacked.clear()
        self.timing = Timing(fetched - began, perf_counter() - fetched, worst, slowest)
        return batch

    def _skip(self, batches: int) -> None:
        """Fetch and drop batches. A custom `collate_fn` runs too, since it may draw numbers."""
        size = self._options.batch_size
        for _ in range(batches):
            with contextlib.suppress(Exception):  # it was reported when it first happened
                samples = self._fetch(None if size is None else [None] * size, to_rows=False)[0]
                if samples is not END and not self._by_default:
                    self._options.collate_fn(samples)

    def _fetch(self, indices: Any, to_rows: bool = True) -> tuple[Any, float, int]:
        """The samples or END, then the seconds and the place of the slowest."""
        options = self._options
        if options.batched and not options.iterable:
            fetch_all = getattr(self._dataset, "__getitems__", None)
            if fetch_all:
                try:
                    return fetch_all(indices), 0.0, 0
                except Exception as error:
                    note(error, f"While fetching the dataset's indices {short(indices)}.")
                    raise
        wanted = indices if options.batched else (indices,)
        if options.iterable:
            wanted = range(self._count, self._count + len(wanted))
        samples, worst, slowest = self._fetch_each(wanted, to_rows)
        if options.iterable:
            slowest += self._count
            self._count += len(samples)
            if not samples or (options.drop_last and self._ended):
                return END, worst, slowest
        return (samples if options.batched else samples[0]), worst, slowest

    def _fetch_each(self, indices: Any, to_rows: bool) -> tuple[list[Any], float, int]:
        dataset = _Items(self._next_item) if self._options.iterable else self._dataset
        samples: list[Any] = []
        tree, plan_rows = None, to_rows and self._plans_rows(indices)
        index, slowest = None, 0
        worst, last = 0.0, perf_counter()
        try:
            for index in indices:
                sample = dataset[index]
                now = perf_counter()
                if now - last > worst:
                    worst, slowest = now - last, len(samples)
                last = now
                if plan_rows:
                    tree, plan_rows = rows.plan(sample, len(indices), self._collator), False
                    self._recheck_in = 0 if tree else 64
                if tree is not None:
                    sample = rows.store(sample, tree)
                    last = perf_counter()
                samples.append(sample)
        except Exception as error:
            if self._options.iterable and isinstance(error, StopIteration):
                self._ended = True
            else:
                note(error, f"While fetching the dataset's {self._name(index)}.")
                raise
        return samples, worst, slowest

    def _plans_rows(self, indices: Any) -> bool:
        """Looking for large leaves costs time, so after finding none it is done seldom."""
        self._recheck_in -= 1
        return (
            self._recheck_in < 0
            and self._by_default
            and self._options.batched
            and hasattr(indices, "__len__")
            and self._collator.allocate is not None
            and self._collator.is_usual()
        )

    def _next_item(self) -> Any:
        if self._may_be_spent:
            # Its state from the end of the last epoch may mean "nothing left", once.
            self._may_be_spent = False
            with contextlib.suppress(StopIteration):
                return next(self._items)
            self._items = iter(self._dataset)
        return next(self._items)

    def _name(self, index: Any) -> str:
        return f"item {index}" if self._options.iterable else f"index {short(index)}"

    def _explain(self, error: Exception, samples: Any, indices: Any, first_item: int) -> None:
        if self._options.iterable:
            indices = list(range(first_item, self._count))
        kind = "items" if self._options.iterable else "indices"
        note(error, f"While collating the dataset's {kind} {short(indices)}.")
        if self._options.batched:
            with contextlib.suppress(Exception):  # a failed diagnosis must not hide the error
                if found := mismatch(samples, list(map(self._name, indices))):
                    note(error, found)


def _then_unloaded(dataset: Any, items: Iterator[Any]) -> Iterator[Any]:
    """Once this pass has read the loaded state, later ones must not start from it too."""
    try:
        first = list(itertools.islice(items, 1))
    finally:
        dataset.load_state_dict({})
    yield from first
    yield from items


class _Items:
    """A stream that is fetched from like a map-style dataset."""

    def __init__(self, next_item: Callable[[], Any]) -> None:
        self._next_item = next_item

    def __getitem__(self, index: int) -> Any:
        return self._next_item()
