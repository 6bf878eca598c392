"""Takes back what a sampler drew from its own generators for batches that were never delivered.

How far an adaptive window has read depends on timing. After a `break`, the next epoch's order
must not.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from pinlane.loader.contents.generators import as_plain, get_state, set_state
from pinlane.loader.sampling.order import IndexBatch


class ReadAhead:
    """The states of a sampler's generators after each pull, since the latest delivered batch."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self._generators = generators
        self._pulls: deque[tuple[int | None, list[Any]]] = deque()

    def note(self, batch: IndexBatch | None, delivered: int) -> None:
        """Call this after each pull. `batch` is None if the sampler had no more."""
        position = None if batch is None else batch.sampler.position
        pulls = self._pulls
        if position is None and pulls and pulls[-1][0] is None:
            return
        pulls.append((position, [get_state(generator) for generator in self._generators]))
        while (oldest := pulls[0][0]) is not None and oldest < delivered:
            pulls.popleft()

    def take_back(self, delivered: int) -> None:
        """Put the generators back to the latest delivered batch, unless others have used them."""
        pulls = [states for at, states in self._pulls if at is not None and at >= delivered]
        if len(pulls) > 1:
            latest = self._pulls[-1][1]
            for generator, wanted, left in zip(self._generators, pulls[0], latest, strict=True):
                if as_plain(get_state(generator)) == as_plain(left):
                    set_state(generator, wanted)
        self._pulls.clear()
