"""One pass over an iterable dataset."""

import contextlib
from collections.abc import Callable
from typing import Any

from pinlane.loader.sampling.seeds import Seeds


class SampleStream:
    """An iterable dataset that is read like a map-style one. Any index gives the next item."""

    def __init__(self, dataset: Any) -> None:
        self.items: Any = None
        """The dataset's iterator."""
        self.seeds = Seeds()
        self.count = 0
        """How many items have been put in batches."""
        self.ended = False
        self.may_be_spent = False
        self.after_read: Callable[[], None] | None = None
        """Called after the items of each batch have been read."""
        self._dataset = dataset

    def __getitem__(self, index: int) -> Any:
        if self.may_be_spent:
            # Its state from the end of the last epoch may mean "nothing left", once.
            self.may_be_spent = False
            with contextlib.suppress(StopIteration):
                return next(self.items)
            self.items = iter(self._dataset)
        return next(self.items)
