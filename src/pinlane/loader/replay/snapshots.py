"""When a dataset's own state is taken. A resume fetches the batches since then again."""

import copy
import io
import pickle
from collections.abc import Callable
from time import perf_counter
from typing import Any

from pinlane.loader.replay import randomness
from pinlane.loader.replay.worker_position import DatasetState, WorkerPosition
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.stateful import unsaved

Capture = Callable[[], randomness.RngState]

# A state within both limits is taken at every batch.
_SMALL_BYTES = 8192
_QUICK_SECONDS = 200e-6


class Snapshots:
    """Takes the state of one copy of a dataset, as often as was asked or can be afforded."""

    def __init__(self, every: int | None, num_workers: int) -> None:
        self._every = every
        # The trainer unpickles the states of all workers, each at about twice the worker's cost.
        self._rest = 15 * (1 + 2 * max(num_workers, 1))
        """How many times its own cost must pass after a snapshot."""
        self._batches_left = 0
        self._due_at = 0.0
        self._last_cost = 0.0
        self.leaves_gap = False
        """Whether batches may follow the latest snapshot before the next one is taken."""

    def is_due(self) -> bool:
        """Call this once for each batch."""
        self._batches_left -= 1
        return self._batches_left <= 0 and perf_counter() >= self._due_at

    def take(
        self, ask: Callable[[], DatasetState], capture: Capture, batches: int, rng: bool
    ) -> bytes:
        """The state after this many batches, for `unpack`. With `rng`, the generators' too."""
        began = perf_counter()
        state = pickled(ask())
        cost = perf_counter() - began
        if self._every is not None:
            self._batches_left = self._every
            leaves_gap = self._every > 1
        else:
            # One slow call may only mean that the process had to wait for a core.
            is_quick = min(cost, self._last_cost) < _QUICK_SECONDS
            leaves_gap = not (is_quick and len(state) <= _SMALL_BYTES)
            self._last_cost = cost
            self._due_at = perf_counter() + cost * self._rest if leaves_gap else 0.0
        self.leaves_gap = leaves_gap
        extra: DatasetState = {"taken_after": batches}
        if leaves_gap:
            extra["since"] = []
        if rng or leaves_gap:
            extra["rng" if rng else "replay_rng"] = capture()
        return state + pickle.dumps(extra, 5)


def note_batch(worker: WorkerPosition, batch: IndexBatch | None, rng: Any = None) -> None:
    """Keep what it takes to fetch the worker's next batch again, if a snapshot will not follow.

    Positions share the list, which only grows. Each reads as much as it is `behind()`.
    """
    if (since := (worker.now or {}).get("since")) is not None:
        fetch = None if batch is None else [copy.copy(batch.indices), list(batch.seeds)]
        since[worker.behind() :] = [[fetch, rng]]


def pickled(state: DatasetState | None) -> bytes:
    try:
        return pickle.dumps(state, 5)
    except Exception as error:
        return pickle.dumps(unsaved("dataset", error))


def unpack(data: bytes) -> DatasetState | None:
    """Return the union of the states that `pickled` and `Snapshots.take` have put in a row."""
    file = io.BytesIO(data)
    state: DatasetState | None = pickle.load(file)
    while file.tell() < len(data):
        state = (state or {}) | pickle.load(file)
    return state
