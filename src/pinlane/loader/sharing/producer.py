"""Batches made by workers that share them: how many are asked for at once, and of how many."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.fetch.concurrency import warn_of_global_draws
from pinlane.loader.iterator import Result
from pinlane.loader.options import Options
from pinlane.loader.parallel import ParallelProducer
from pinlane.loader.pending import PendingBatch
from pinlane.loader.resume.position import WorkerPosition
from pinlane.loader.sharing.pool import SharingPool
from pinlane.loader.sharing.scaling import Interval, Scaler
from pinlane.loader.sharing.worker import SharingJob
from pinlane.loader.stats import Recorder
from pinlane.processes.schedule import Schedule
from pinlane.system import cores, descriptors, limits

FIRST_WINDOW = 4
LOOK_SECONDS = 0.01  # how often a waiting trainer looks whether the window is too small
INTERVAL_SECONDS = 0.15


class _Totals(NamedTuple):
    """The recorder's totals at one moment, in the order of `Interval`'s fields."""

    at: float
    batches: int
    wait: float
    work: float
    cpu: float


class SharingProducer(ParallelProducer):
    """Keeps a window of batches pending, which grows only while it makes workers idle."""

    _pool: SharingPool

    def __init__(self, options: Options, delivery: Delivery, recorder: Recorder) -> None:
        super().__init__(options, delivery, recorder, SharingPool(options, delivery, recorder))
        self._depth, self._first_pause = 0, LOOK_SECONDS
        self._spare = cores.SpareCores(lambda: recorder.fetch_cpu + recorder.collate)
        self._spare_descriptors = descriptors.spare()
        self._scaler = Scaler(cores.share()) if options.extra.auto_workers else None
        self._since: _Totals | None = None
        self._handed_out = 0
        self._batch_size = 1

    def next(self) -> Result | None:
        if self._pool.drew_globally and not self.recorder.warned_of_draws:
            self.recorder.warned_of_draws = True
            warn_of_global_draws()
        return super().next()

    def _new_schedule(self) -> Schedule[PendingBatch]:
        self._handed_out, self._since = 0, None
        return Schedule([False], 0, sys.maxsize, self.options.in_order)

    def _first_workers(self) -> Sequence[WorkerPosition]:
        count = self.options.num_workers
        if self._scaler is not None:
            count = self.recorder.chosen_workers = self.recorder.chosen_workers or count
        return [self.position.worker_start(number) for number in range(count)]

    def _job(self) -> SharingJob:
        watches = self.options.wants_repeatable and self.options.fetch.concurrency > 1
        job = SharingJob(**vars(super()._job()), watches_draws=watches)
        return dataclasses.replace(job, num_workers=len(self._first_workers()))

    def _begin_again(self) -> None:
        self._pool.begin_epoch(self._epoch())

    def _top_up(self, room: int) -> None:
        pending = self._schedule.pending
        if not self._depth and self._issue():  # the first batch tells the size of batches
            self._batch_size = max(next(iter(pending)).draw.samples, 1)
            self._depth = self._window_bounds()[0]
        while len(pending) < self._depth and self._issue():
            pass

    def _hand_out(self) -> tuple[Result, bool]:
        self._handed_out += 1
        if self._scaler is not None:
            self._scale(self._scaler)
        return super()._hand_out()

    def _on_waiting(self) -> float:
        """If the workers have nothing to take, and cores to run on, ask for more batches."""
        most, recorder = self._window_bounds()[1], self.recorder
        if not len(self._schedule.pending) >= self._depth < most:
            return super()._on_waiting()
        if self._pool.has_no_tickets():
            sleeps = recorder.fetch_cpu + recorder.collate < 0.2 * recorder.fetch
            if sleeps or self._spare.read() > 0.3:
                self._depth = min(self._depth + max(self._depth // 4, 1), most)
                self._top_up(0)
        return LOOK_SECONDS

    def _window_bounds(self) -> tuple[int, int]:
        """How many batches are pending at first, and at most."""
        workers, factor = self._pool.count, self.options.prefetch_factor
        first, most = FIRST_WINDOW, factor * workers
        if (concurrency := self.options.fetch.concurrency) > 1:
            # Reads have a long tail, so every thread needs a few samples to go on with.
            calls = self._batch_size if not self._pool.splitter.whole_batches else 1
            needed = math.ceil(3 * workers * concurrency / calls) + 1
            first, most = max(first, needed), max(most, factor * needed)
        # Each batch has two descriptors, which may be on their way to every worker at once.
        most = min(most, max(self._spare_descriptors // (2 * workers + 2), FIRST_WINDOW))
        return min(first, most), most

    def _scale(self, scaler: Scaler) -> None:
        pool, recorder, since = self._pool, self.recorder, self._since
        # An epoch's first wait says nothing of the number of workers.
        if self._handed_out < 2 or not pool.is_settled():
            self._since = None
            return
        if since is not None and (
            monotonic() - since.at < INTERVAL_SECONDS or recorder.batches - since.batches < 4
        ):
            return
        work = recorder.fetch / self.options.fetch.concurrency + recorder.collate
        cpu = recorder.fetch_cpu + recorder.fetch_queued + recorder.collate
        now = self._since = _Totals(monotonic(), recorder.batches, recorder.wait, work, cpu)
        spare = self._spare.read()
        if since is None:
            return
        measured = [new - old for new, old in zip(now, since, strict=True)]
        count = scaler.choose(pool.count, Interval._make([*measured, spare]))
        if count > pool.count:
            count = min(count, pool.count + self._workers_that_fit())
        if count != pool.count:
            pool.resize(count)
            recorder.chosen_workers, self._since = count, None
            first, most = self._window_bounds()
            self._depth = max(first, min(self._depth, most))

    def _workers_that_fit(self) -> int:
        """How many more workers half of this rank's share of the free memory holds."""
        recorder = self.recorder
        batches = 2 * self.options.prefetch_factor * recorder.bytes // max(recorder.batches, 1)
        each = (self._pool.workers[0].process.private_bytes() or 0) + batches
        return int(limits.host_memory()[0] / cores.local_ranks() / 2 / max(each, 1))
