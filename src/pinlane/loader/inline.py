"""Batches made in the trainer's own process, for `num_workers=0`."""

import contextlib
import functools
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from pinlane.errors import PinlaneError
from pinlane.loader.collate.default import Collator
from pinlane.loader.fetch.fetcher import END, Fetcher
from pinlane.loader.fetch.seeding import PrivateGenerators, derive
from pinlane.loader.iterator import INTERRUPTED, Producer, Result, profiled
from pinlane.loader.resume.epoch import world
from pinlane.loader.resume.order import Draw
from pinlane.loader.resume.position import DatasetState, WorkerPosition
from pinlane.loader.resume.snapshots import InlineSnapshots
from pinlane.system import forks


class InlineProducer(Producer):
    """Fetches nothing ahead, since the dataset shares the trainer's random generators."""

    profiler_name = "InlineIterator"

    def _begin(self) -> None:
        fetch, buffers = self.options.fetch, self.delivery.host_buffers
        if isinstance(fetch.dataset, IterDataPipe | MapDataPipe):
            apply_sharding(fetch.dataset, *world())
        # With `device=`, the uploader itself packs what is not pinned.
        self._pins = self.delivery.options.pin and self._uploader is None
        self._collator = Collator(buffers.allocate, buffers.sink if self._pins else None)
        self._fetcher = Fetcher(fetch, self._collator)
        position = self.position
        self._generators = PrivateGenerators() if fetch.seeded else contextlib.nullcontext()
        with self._generators:
            position.dataset_generators = self._fetcher.begin(
                position.delivered.workers[0] if position.resumed else WorkerPosition(),
                derive(self.epochs.base_seed, position.epoch, 0),
            )
        self._snapshots = None
        if self._fetcher.is_stateful():
            ask = functools.partial(_state, self._fetcher, self._generators)
            batches = position.delivered.workers[0].batches
            self._snapshots = InlineSnapshots(self.options, ask, batches)
            position.ask_dataset = self._snapshots.present_state

    def next(self) -> Result | None:
        self._check_usable()
        self._wait_for_device()
        self.epochs.before_pull(self.position)
        if (draw := self.epochs.order.pull()) is not None:
            if self._snapshots is not None:
                self._snapshots.before_fetch(self.position, draw)
            try:
                batch = self._make_batch(draw)
            except Exception as error:
                return self._result(draw, None, error)
            if batch is not END:
                result, skipped = self._result(draw, batch, None), self._fetcher.skipped
                return self._count_skipped(result, draw, skipped) if skipped else result
        self.delivery.end_epoch()
        return None

    def _check_usable(self) -> None:
        if self.failure is not None or self.handing_out:
            reason = self.failure or INTERRUPTED
            raise PinlaneError(f"This iterator cannot go on: {reason}. Call iter() again.")
        if self._generation != forks.generation and self.delivery.options.pin:
            raise PinlaneError("This iterator pins for the parent process. Call iter() again.")

    def _make_batch(self, draw: Draw) -> Any:
        counted = self.recorder.bytes
        self.delivery.host_buffers.next_batch()
        with self._generators:
            batch = self._fetcher.batch(draw.indices, draw.seeds)
        if batch is END:
            return END
        batch = self._pinned(batch, draw, counted)
        return batch if self._uploader is None else self._uploader.start(batch).finish()

    def _pinned(self, batch: Any, draw: Draw, counted: int) -> Any:
        """Count a collated batch and pin the rest of it. `counted` is the bytes before it."""
        recorder, buffers = self.recorder, self.delivery.host_buffers
        recorder.add_batch(self._fetcher.timing, self.options.fetch, draw.indices)
        if self._pins and not self._collator.all_sunk:
            with profiled("pinlane.pin"):
                batch = buffers.pin(batch, counted)
        recorder.unpinned += buffers.refused
        return batch

    def _result(self, draw: Draw, batch: Any, error: BaseException | None) -> Result:
        delivered = self.position.delivered
        batches, _, start, now = delivered.workers[0]
        worker = WorkerPosition(batches + 1, False, start, now)
        return Result(batch, error, delivered.after(draw.sampler, 0, worker, error is None))


def _state(fetcher: Fetcher, generators: contextlib.AbstractContextManager[None]) -> DatasetState:
    with generators:
        return fetcher.dataset_state(rng=isinstance(generators, PrivateGenerators))
