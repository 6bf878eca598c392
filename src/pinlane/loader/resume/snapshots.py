"""When a dataset's own state is taken. A resume fetches the batches since then again."""

import copy
import io
import pickle
from collections.abc import Callable
from time import perf_counter
from typing import Any

from pinlane.loader.options import Options
from pinlane.loader.resume import randomness
from pinlane.loader.resume.position import DatasetState, Progress, WorkerPosition
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.stateful import unsaved

_SMALL_BYTES, _QUICK_SECONDS = 8192, 200e-6  # a state within both is taken at every batch
_MOST_KEPT = 1024  # batches whose generators are kept for a replay, at 13 KB each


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

    def is_due(self) -> bool:
        """Call this once for each batch."""
        self._batches_left -= 1
        return self._batches_left <= 0 and perf_counter() >= self._due_at

    def take(self, ask: Callable[[], DatasetState], batches: int, rng: bool) -> bytes:
        """The state after this many batches, for `unpack`. With `rng`, the generators' too."""
        began = perf_counter()
        state = pickled(ask())
        cost = perf_counter() - began
        if self._every is not None:
            self._batches_left, leaves_gap = self._every, self._every > 1
        else:
            # One slow call may only mean that the process had to wait for a core.
            is_quick = min(cost, self._last_cost) < _QUICK_SECONDS
            leaves_gap, self._last_cost = not (is_quick and len(state) <= _SMALL_BYTES), cost
            self._due_at = perf_counter() + cost * self._rest if leaves_gap else 0.0
        extra: DatasetState = {"taken_after": batches}
        if leaves_gap:
            extra["since"] = []
        if rng or leaves_gap:
            extra["rng" if rng else "replay_rng"] = randomness.capture()
        return state + pickle.dumps(extra, 5)


class InlineSnapshots:
    """The state of a dataset in the trainer's own process.

    Between batches the dataset is simply asked. Snapshots serve while a batch is half fetched, as
    a signal handler may find it.
    """

    def __init__(self, options: Options, ask: Callable[[], DatasetState], batches: int) -> None:
        """`batches` is where the dataset stands now."""
        self._snapshots = Snapshots(options.extra.snapshot_every_n_steps, 0)
        self._ask, self._fetch = ask, options.fetch
        self._first = self._begun = batches
        self._shares_generators = self._is_taking = False

    def present_state(self, batches: int | None) -> DatasetState | None:
        """None unless it stands after exactly this many batches; None means at its end."""
        if self._begun == self._first:  # some datasets use a loaded state only when they are read
            return None
        if self._is_taking and self._fetch.seeded and self._fetch.iterable:
            return None  # its private generators are being swapped with the trainer's
        if batches is None:
            return self._ask()
        state = self._ask() if self._begun == batches else None
        return state if self._begun == batches else None  # another thread may be in `next()`

    def before_fetch(self, progress: Progress, batch: IndexBatch) -> None:
        worker = progress.delivered.workers[0]
        is_full = self._shares_generators and worker.behind() >= _MOST_KEPT
        if self._first < self._begun == worker.batches and (self._snapshots.is_due() or is_full):
            try:
                self._is_taking = True
                state = self._snapshots.take(self._ask, self._begun, rng=False)
            finally:
                self._is_taking = False
            worker = worker._replace(now=unpack(state))
            progress.delivered = progress.delivered._replace(workers=(worker,))
        if worker.now and "since" in worker.now:
            note_batch(worker, None if self._fetch.iterable else batch, self._generators(worker))
        self._begun = worker.batches + 1

    def _generators(self, worker: WorkerPosition) -> randomness.RngState | None:
        """The trainer draws between batches, so a replay needs the generators before each.

        Reading them takes time, so until somebody is seen to draw they are read ever more seldom.
        """
        behind, then = worker.behind(), (worker.now or {}).get("replay_rng")
        if self._fetch.seeded or not (self._shares_generators or behind.bit_count() == 1):
            return None
        now = randomness.capture()
        self._shares_generators |= now != then
        return now if self._shares_generators else None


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
    """What `pickled` or `Snapshots.take` was given."""
    file = io.BytesIO(data)
    state: DatasetState | None = pickle.load(file)
    return state if file.tell() == len(data) else (state or {}) | pickle.load(file)
