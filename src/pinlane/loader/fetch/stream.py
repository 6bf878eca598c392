"""One pass over an iterable dataset."""

import contextlib
from collections.abc import Callable
from typing import Any

from pinlane.loader.sampling.seeds import Seeds


class SampleStream:
    """An iterable dataset that is read like a map-style one. Any index gives the next item."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.items: Any = None
        """The dataset's iterator."""
        self.seeds = Seeds()
        self.count = 0
        """How many items have been put in batches."""
        self.taken = 0
        """How many items have been asked for. It counts only until `watch_at` is passed."""
        self.ended = False
        self.may_be_spent = False
        """Whether its state from the end of the last epoch may mean "nothing left", once."""
        self.watcher: Callable[[SampleStream], Any] = SampleStream.next_item
        """Reads the item with the number `watch_at`, and may set that again."""
        self.watch_at = 0
        self.on_batch: Callable[[list[Any]], None] | None = None
        """Called with the items of each batch, before they are collated."""
        self.after_read: Callable[[bool], None] | None = None
        """Called with `ended` after the items of each batch have been read."""

    def __getitem__(self, index: int) -> Any:
        self.taken += 1
        if self.taken == self.watch_at:
            return self.watcher(self)
        return next(self.items)

    def next_item(self) -> Any:
        """What a watcher reads its item with. The first item of a pass always has a watcher."""
        if self.may_be_spent:
            self.may_be_spent = False
            with contextlib.suppress(StopIteration):
                return next(self.items)
            self.items = iter(self._dataset)
        return next(self.items)
