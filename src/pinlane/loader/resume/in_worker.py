"""A worker's part in resuming: it begins where it is told, and reports where it stands."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from pinlane.loader.fetch.fetcher import Fetcher
from pinlane.loader.options import Options
from pinlane.loader.replay import randomness
from pinlane.loader.replay.dataset_copy import DatasetCopy
from pinlane.loader.replay.handover import Handover
from pinlane.loader.replay.holdings import Holdings, global_states
from pinlane.loader.replay.snapshots import Snapshots, pickled
from pinlane.loader.replay.worker_position import WorkerPosition, carried_over
from pinlane.loader.resume.epoch import WorkerEpoch, seed_datapipe
from pinlane.loader.sampling.parts import set_dataset_epoch
from pinlane.loader.sampling.seeds import derive


class ReportOptions(NamedTuple):
    """The loader's options that decide what its workers report."""

    track_rng: bool
    snapshot_every_n_steps: int | None
    num_workers: int

    @classmethod
    def of(cls, options: Options) -> "ReportOptions":
        track_rng = options.extra.track_rng and not options.any_worker
        return cls(track_rng, options.extra.snapshot_every_n_steps, options.num_workers)


class Reporter:
    """Lives in a worker. Its reports are bytes, which the trainer gives to a `WorkerLog`.

    Set torch's worker info before `start` and before `begin_again`.
    """

    def __init__(self, fetcher: Fetcher, number: int, options: ReportOptions) -> None:
        self._copy = DatasetCopy(
            fetcher, Holdings(fetcher.options.dataset), options.track_rng, in_worker=True
        )
        self._handover = Handover()
        self._fetch = fetcher.options
        self._number = number
        self._options = options
        self._ended = False
        self._count_from(0)

    def start(
        self, epoch: WorkerEpoch, position: WorkerPosition, set_up: Callable[[], None]
    ) -> None:
        """Seed a new worker, call `set_up` for its `worker_init_fn`, and go to `position`."""
        self._count_from(position.batches)
        randomness.seed_worker(epoch.base_seed, self._number)
        stream_seed = self._enter(epoch)
        # Another worker's, for one that had given no batch. `worker_init_fn` may still seed them.
        self._copy.holdings.load((position.began or {}).get("before_set_up", {}))
        before = global_states()
        set_up()
        if not epoch.old_seeds:
            self._copy.left_unseeded = {n for n, s in global_states().items() if s != before[n]}
        if position.salt and not (self._fetch.seeded and not self._fetch.iterable):
            self._handover.salt = derive(stream_seed, position.salt)
        self._copy.begin(position, stream_seed, self._handover)

    def begin_again(self, epoch: WorkerEpoch) -> bytes:
        """Begin a persistent worker's next epoch, and report what the dataset takes into it."""
        state = self._copy.dataset_state(rng=False) | {"rng": self._capture()}
        if self._fetch.iterable:
            state["counters"] = self._copy.holdings.counters()
        if self._fetch.iterable and not self._ended:
            state.pop("dataset", None)  # from the middle of an abandoned epoch
        report = pickled(carried_over(WorkerPosition(now=state)))
        self._ended = False
        self._count_from(0)
        self._copy.begin(WorkerPosition(), self._enter(epoch), self._handover)
        return report

    def after_batch(self, ended: bool) -> bytes | None:
        """Report after each request for a batch, even a failed one. None if nothing is new.

        `ended` says that the iterable dataset had run out, so that there was no batch.
        """
        dataset = self._copy
        self._ended = ended
        self._batches += not ended
        news = None
        if dataset.news or (dataset.fingerprinter is not None and dataset.fingerprinter.is_new):
            news = pickled(dataset.take_news())
        report = self._state(ended)
        return report + news if report and news else report or news

    def _state(self, ended: bool) -> bytes | None:
        dataset = self._copy
        track_rng = self._options.track_rng
        if not dataset.has_position():
            if not (track_rng or ended):
                return None
            state = dataset.dataset_state(rng=False) if dataset.has_run_out() else {}
            return pickled(state | {"rng": self._capture()})
        if not (self._snapshots.is_due() or dataset.has_run_out()):
            return None
        ask = functools.partial(dataset.dataset_state, rng=False)
        rng = track_rng or self._fetch.seeded or dataset.has_run_out()
        report = self._snapshots.take(ask, self._capture, self._batches, rng)
        dataset.note_snapshot(self._batches, self._snapshots.leaves_gap)
        return report

    def _capture(self) -> randomness.RngState:
        """Return the generators, with the states of those that the dataset has yet to make."""
        rng = self._copy.capture()
        if self._handover.states:
            rng["owned"] = rng.get("owned", {}) | self._handover.states
        return rng

    def _enter(self, epoch: WorkerEpoch) -> int:
        """Tell the dataset of the epoch, and return the seed of this worker's stream."""
        if epoch.epoch_was_set:
            set_dataset_epoch(self._fetch.dataset, epoch.epoch)
        if epoch.datapipe_seed is not None:
            seed_datapipe(self._fetch.dataset, epoch.datapipe_seed)
        return epoch.stream_seed(self._number)

    def _count_from(self, batches: int) -> None:
        self._batches = batches
        self._snapshots = Snapshots(self._options.snapshot_every_n_steps, self._options.num_workers)
