"""Batches made in the trainer's own process, for `num_workers=0`."""

import contextlib
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from pinlane.errors import PinlaneError
from pinlane.loader.delivery.local import LocalBatches
from pinlane.loader.fetch.fetcher import END, Fetcher
from pinlane.loader.iterator import INTERRUPTED, Producer, Result
from pinlane.loader.resume.epoch import world
from pinlane.loader.resume.in_trainer import InlineLog
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.sampling.seeds import PrivateGenerators, Seeds
from pinlane.system import forks


class InlineProducer(Producer):
    """Fetches nothing ahead, since the dataset shares the trainer's random generators."""

    profiler_name = "InlineIterator"

    def _begin(self) -> None:
        fetch = self.options.fetch
        if isinstance(fetch.dataset, IterDataPipe | MapDataPipe):
            apply_sharding(fetch.dataset, *world())
        self._local = LocalBatches(self.delivery, fetch, self.recorder)
        self._fetcher = Fetcher(fetch, self._local.collator)
        self._generators = PrivateGenerators() if fetch.seeded else contextlib.nullcontext()
        self._log = InlineLog(
            self.options, self.epochs, self.position, self._fetcher, self._generators
        )

    def next(self) -> Result | None:
        self._check_usable()
        self._wait_for_device()
        self._log.before_next()
        if (draw := self.epochs.order.pull()) is not None:
            try:
                self._log.before_fetch(draw)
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

    def _make_batch(self, draw: IndexBatch) -> Any:
        self._local.begin()
        with self._generators:
            box = [self._fetcher.batch(draw.indices, Seeds(*draw.seeds))]
        if box[0] is END:
            return END
        self.recorder.add_batch(self._fetcher.timing, self.options.fetch, draw.indices)
        batch = self._local.finish(box)
        return batch if self._uploader is None else self._uploader.start(batch).finish()

    def _result(self, draw: IndexBatch, batch: Any, error: BaseException | None) -> Result:
        worker = self._log.after_fetch()
        return Result(batch, error, self.position.delivered.after(draw, 0, worker, error is None))
