"""Fetching and collating one batch, in a worker or in the trainer's own process."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate

from pinlane.errors import WorkerError
from pinlane.loader.collate import rows
from pinlane.loader.collate.default import Collator
from pinlane.loader.collate.errors import mismatch, note, short
from pinlane.loader.frameworks import is_hugging_face_stream
from pinlane.loader.resume import randomness
from pinlane.loader.resume.position import Snapshot, Stream, is_stateful, unsaved

END: Any = object()
"""An iterable data set has run out."""

Timing = tuple[float, float, float, Any]
"""Seconds of fetching, of collating and of the slowest sample, and that sample's index."""


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    iterable: bool
    batched: bool
    drop_last: bool
    batch_size: int | None


class Source:
    def __init__(self, recipe: Recipe, collator: Collator) -> None:
        self.timing: Timing = (0.0, 0.0, 0.0, None)
        self.collate_fn = recipe.collate_fn
        self._recipe = recipe
        self._dataset = recipe.dataset
        self._collator = collator
        self._by_default = recipe.collate_fn is default_collate
        self._items: Any = None  # an iterable data set's iterator
        self._count = 0  # items drawn from an iterable data set
        self._ended = self._may_be_spent = False
        self._recheck_in = 0

    def begin(self, stream: Stream) -> None:
        """Start an epoch, or go back to where `stream` says that one had got to."""
        start, now = stream.start or {}, stream.now or {}
        saved = now if stream.batches else start
        sticky = is_hugging_face_stream(self._dataset)  # its state says only where a pass stands
        if "dataset" in saved and not (sticky and (stream.exhausted() or not stream.batches)):
            self._dataset.load_state_dict(saved["dataset"])
        if "rng" in start:
            randomness.restore(start["rng"])
        self._count, self._ended = 0, stream.exhausted()
        if self._recipe.iterable and not self._ended:
            self._items = iter(self._dataset)
            self._may_be_spent = "dataset" in start and not stream.batches
            if sticky and "dataset" in now:
                self._items = _then_unloaded(self._dataset, self._items)
            if "iterator" in now:
                self._items.load_state_dict(now["iterator"])
            elif "dataset" not in now:
                self._skip(stream.batches)
        if "rng" in now:
            randomness.restore(now["rng"])

    def close(self) -> None:
        """Drop the data set's iterator, so that a generator's `finally` and `with` blocks end."""
        self._items = None

    def is_stateful(self) -> bool:
        return is_stateful(self._dataset) or is_stateful(self._items)

    def snapshot(self, rng: bool) -> Snapshot:
        parts = {"dataset": self._dataset, "iterator": self._items}
        try:
            state = {name: part.state_dict() for name, part in parts.items() if is_stateful(part)}
        except Exception as error:
            state = unsaved("data set", error)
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
                    else self.collate_fn(samples)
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
        self.timing = (fetched - began, perf_counter() - fetched, worst, slowest)
        return batch

    def _skip(self, batches: int) -> None:
        size = self._recipe.batch_size
        collator = self._collator
        places, collator.allocate, collator.sink = (collator.allocate, collator.sink), None, None
        for _ in range(batches):
            with contextlib.suppress(Exception):  # it was reported when it first happened
                self.batch(None if size is None else [None] * size)
        collator.allocate, collator.sink = places

    def _fetch(self, indices: Any) -> tuple[Any, float, Any]:
        recipe = self._recipe
        if recipe.batched and not recipe.iterable:
            fetch_all = getattr(self._dataset, "__getitems__", None)
            if fetch_all:
                try:
                    return fetch_all(indices), 0.0, None
                except Exception as error:
                    note(error, f"While fetching the data set's indices {short(indices)}.")
                    raise
        wanted = indices if recipe.batched else (indices,)
        if recipe.iterable:
            wanted = range(self._count, self._count + len(wanted))
        samples, worst, slowest = self._fetch_each(wanted)
        if recipe.iterable:
            self._count += len(samples)
            if not samples or (recipe.drop_last and self._ended):
                return END, worst, slowest
        return (samples if recipe.batched else samples[0]), worst, slowest

    def _fetch_each(self, indices: Any) -> tuple[list[Any], float, Any]:
        dataset = _Items(self._next_item) if self._recipe.iterable else self._dataset
        samples: list[Any] = []
        tree, plan_rows = None, self._plans_rows(indices)
        index = slowest = None
        worst, last = 0.0, perf_counter()
        try:
            for index in indices:
                sample = dataset[index]
                now = perf_counter()
                if now - last > worst:
                    worst, slowest = now - last, index
                last = now
                if plan_rows:
                    tree, plan_rows = rows.plan(sample, len(indices), self._collator), False
                    self._recheck_in = 0 if tree else 64
                if tree is not None:
                    sample = rows.store(sample, tree)
                    last = perf_counter()
                samples.append(sample)
        except Exception as error:
            if self._recipe.iterable and isinstance(error, StopIteration):
                self._ended = True
            else:
                note(error, f"While fetching the data set's {self._name(index)}.")
                raise
        return samples, worst, slowest

    def _plans_rows(self, indices: Any) -> bool:
        """Looking for large leaves costs time, so after finding none it is done seldom."""
        self._recheck_in -= 1
        return (
            self._recheck_in < 0
            and self._by_default
            and self._recipe.batched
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
        return f"item {index}" if self._recipe.iterable else f"index {short(index)}"

    def _explain(self, error: Exception, samples: Any, indices: Any, first_item: int) -> None:
        if self._recipe.iterable:
            indices = list(range(first_item, self._count))
        kind = "items" if self._recipe.iterable else "indices"
        note(error, f"While collating the data set's {kind} {short(indices)}.")
        if self._recipe.batched:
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
    """A stream that is fetched from like a map-style data set."""

    def __init__(self, next_item: Callable[[], Any]) -> None:
        self._next_item = next_item

    def __getitem__(self, index: int) -> Any:
        return self._next_item()
