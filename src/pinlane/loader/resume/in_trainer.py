"""Resuming without workers, where the dataset lives in the trainer's own process."""

import contextlib
import functools
from collections.abc import Callable

from pinlane.loader.fetch.fetcher import Fetcher
from pinlane.loader.options import Options
from pinlane.loader.replay import randomness
from pinlane.loader.replay.dataset_copy import DatasetCopy
from pinlane.loader.replay.handover import Handover
from pinlane.loader.replay.holdings import GLOBALS, global_states, set_to
from pinlane.loader.replay.snapshots import Snapshots, note_batch, unpack
from pinlane.loader.replay.worker_position import DatasetState, WorkerPosition
from pinlane.loader.resume.epoch import Epochs
from pinlane.loader.resume.position import Loaded, Progress
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.sampling.seeds import seed_globals
from pinlane.loader.stateful import ReplayError

Context = contextlib.AbstractContextManager[None]
_MOST_KEPT = 1024  # batches whose generators are kept for a replay, at 13 KB each


class InlineLog:
    """Begins one epoch in the dataset, and keeps its position.

    Make it inside `Tracker.begin`. In each `next()`, call `before_next`, pull the indices, and
    call `before_fetch` and `after_fetch` around the fetch. Threads that fetch ahead need only
    `before_next`.
    """

    def __init__(
        self,
        options: Options,
        epochs: Epochs,
        progress: Progress,
        fetcher: Fetcher,
        seeded: Context,
    ) -> None:
        """`seeded` is the context that each fetch runs in."""
        self._epochs = epochs
        self._progress = progress
        self._track_rng = options.extra.track_rng
        self._failure: ReplayError | None = None
        self._snapshots = None
        # A stream has no sampler, and notes the generators at its first item by itself.
        self._notes_first_pull = not (progress.start.with_workers or options.fetch.iterable)
        dataset = self._copy = DatasetCopy(
            fetcher, epochs.holdings, self._track_rng, in_worker=False
        )
        worker = progress.delivered.workers[0]
        if (loaded := progress.loaded) is not None:
            progress.handover = _handover(options, loaded, worker.salt)
        try:
            with seeded:
                dataset.begin(
                    worker if loaded else WorkerPosition(),
                    epochs.for_workers(progress).stream_seed(0),
                    progress.handover,
                )
        except ReplayError as error:
            if not progress.is_lenient:
                raise
            self._failure = error.with_traceback(None)
        progress.dataset_generators = dataset.set_globals
        for name in dataset.set_globals:
            progress.handover.states.pop(name, None)
        progress.delivered = progress.delivered._replace(
            workers=(worker.told(dataset.take_news()),)
        )
        if dataset.is_stateful():
            self._snapshots = InlineSnapshots(
                options,
                functools.partial(_state, dataset, seeded, options.fetch.seeded),
                dataset,
                worker.batches,
                asks_at_start=options.fetch.iterable
                and not loaded
                and (dataset.is_own_iterator() or progress.is_first),
            )
            progress.ask_dataset = self._snapshots.present_state

    def before_next(self) -> None:
        """Note the generators, before the sampler and the dataset draw from them."""
        progress = self._progress
        if self._track_rng:
            progress.fetch_began = progress.delivered.workers[0].batches, self._copy.capture()
        if self._notes_first_pull and progress.at_first_pull is None:
            self._epochs.note_first_pull(progress)

    def before_fetch(self, batch: IndexBatch) -> None:
        """An exception from here is the batch's error."""
        if self._failure is not None:
            raise self._failure
        if self._snapshots is not None:
            self._snapshots.before_fetch(self._progress, batch)

    def after_fetch(self) -> WorkerPosition:
        """Return the position for `Delivered.after`, whether the fetch succeeded or failed."""
        worker = self._progress.delivered.workers[0]
        dataset = self._copy
        if dataset.news:
            worker = worker.told(dataset.take_news())
        batches, _, start, now, began, fingerprint, salt = worker
        if dataset.fingerprinter is not None and dataset.fingerprinter.is_new:
            fingerprint = (fingerprint or {}) | dataset.fingerprinter.take()
        fields = (batches + 1, False, start, now, began, fingerprint, salt)
        return tuple.__new__(WorkerPosition, fields)  # saves a Python call


class InlineSnapshots:
    """The state of a dataset in the trainer's own process.

    Between batches the dataset is simply asked. Snapshots serve while a batch is half fetched, as
    a signal handler may find it.
    """

    def __init__(
        self,
        options: Options,
        ask: Callable[[], DatasetState],
        dataset: DatasetCopy,
        batches: int,
        asks_at_start: bool,
    ) -> None:
        """`batches` is where the dataset stands now.

        Unless `asks_at_start`, its state says nothing until it is read: some datasets use a loaded
        state only then, and a generator may only then go back to its start.
        """
        self._snapshots = Snapshots(options.extra.snapshot_every_n_steps, 0)
        self._ask = ask
        self._dataset = dataset
        self._has_position = dataset.has_position()  # else it is read again from its start
        self._fetch = options.fetch
        self._first = self._begun = batches
        self._asks_at_start = asks_at_start
        self._shares_generators = self._is_taking = False

    def present_state(self, batches: int | None) -> DatasetState | None:
        """None unless it stands after exactly this many batches; None means at its end."""
        if self._begun == self._first and not self._asks_at_start:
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
        may_take = self._has_position and self._first < self._begun == worker.batches
        if may_take and (self._snapshots.is_due() or is_full):
            try:
                self._is_taking = True
                state = self._snapshots.take(self._ask, self._dataset.capture, self._begun, False)
            finally:
                self._is_taking = False
            self._dataset.note_snapshot(self._begun, self._snapshots.leaves_gap)
            worker = worker._replace(now=unpack(state))
            progress.delivered = progress.delivered._replace(workers=(worker,))
        if worker.now and "since" in worker.now:
            note_batch(worker, None if self._fetch.iterable else batch, self._generators(worker))
        self._begun = worker.batches + 1

    def _generators(self, worker: WorkerPosition) -> randomness.RngState | None:
        """The trainer draws between batches, so a replay needs the generators before each.

        Reading them takes time, so until somebody is seen to draw they are read ever more seldom.
        """
        behind = worker.behind()
        then = (worker.now or {}).get("replay_rng")
        if self._fetch.seeded or not (self._shares_generators or behind.bit_count() == 1):
            return None
        now = randomness.capture()
        self._shares_generators |= then is None or not randomness.same_globals(now, then)
        return now if self._shares_generators else None


def _handover(options: Options, loaded: Loaded, salt: int) -> Handover:
    """Return what the generators are to go on from, in a dataset that is resumed."""
    fetch = options.fetch
    states = dict(loaded.generators or {})
    if fetch.seeded and not fetch.iterable:
        return Handover()
    if salt and loaded.generators is None:  # from workers, another rank or an older format
        trainers = global_states()
        seed_globals(salt)
        states = global_states()
        for name, generator in GLOBALS.items():
            set_to(generator, trainers[name])
    elif fetch.concurrency > 1:  # each thread draws from a copy of the dataset's generators
        states = {name: state for name, state in states.items() if name in GLOBALS}
    else:
        salt = 0
    if fetch.seeded or loaded.rng is not None:  # the loader has restored them itself
        states = {name: state for name, state in states.items() if name not in GLOBALS}
    return Handover(states, salt)


def _state(dataset: DatasetCopy, seeded: Context, rng: bool) -> DatasetState:
    with seeded:
        return dataset.dataset_state(rng)
