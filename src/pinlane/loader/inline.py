"""The iterator for `num_workers=0`."""

import functools
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from pinlane.errors import PinlaneError
from pinlane.loader.collate.default import Collator
from pinlane.loader.fetch.fetcher import END, Source
from pinlane.loader.iterator import LoaderIterator, span
from pinlane.loader.resume import randomness
from pinlane.loader.resume.epoch import world
from pinlane.loader.resume.position import Stream
from pinlane.system import forks


class InlineIterator(LoaderIterator):
    """Fetches nothing ahead, since the data set shares the trainer's random generators."""

    def _begin(self) -> None:
        if isinstance(self.recipe.dataset, IterDataPipe | MapDataPipe):
            apply_sharding(self.recipe.dataset, *world())
        self._host_buffers = host_buffers = self.delivery.host_buffers
        # The uploader packs what is not pinned by itself.
        self._pins = self.delivery.options.pin and self._uploader is None
        self._collator = Collator(
            host_buffers.allocate, host_buffers.sink if self._pins else None, False
        )
        self._source = Source(self.recipe, self._collator)
        self._source.begin(self.progress.streams[0] if self.progress.resumed else Stream())
        if self._source.is_stateful():
            self.progress.ask_source = functools.partial(self._source.snapshot, rng=False)

    def _next(self) -> Any:
        if self.failure is not None:
            raise PinlaneError(f"This iterator cannot go on: {self.failure}. Call iter() again.")
        if self.generation != forks.generation and self.delivery.options.pin:
            raise PinlaneError("This iterator pins for the parent process. Call iter() again.")
        self.delivery.wait_for_device()
        if self._uploader is not None:
            self._uploader.wait_for_room()
        progress, order = self.progress, self.epochs.order
        if progress.at_first_pull is None:
            progress.at_first_pull = randomness.capture(order.generators)
        drawn, batch = order.pull(), END
        counted, host_buffers = self._recorder.bytes, self._host_buffers
        host_buffers.next_batch()
        if drawn is not None:
            try:
                batch = self._source.batch(drawn[0])
            except Exception:
                self._count(drawn[1])
                raise
        if drawn is None or batch is END:
            progress.finished = True
            self.delivery.end_epoch()
            raise StopIteration
        self._recorder.timed(self._source.timing)
        if self._pins and not self._collator.all_sunk:
            with span("pinlane.pin"):
                batch = host_buffers.pin(batch, counted)
        self._recorder.unpinned += host_buffers.refused
        if self._uploader is not None:
            batch = self._uploader.start(batch).finish()
        self._count(drawn[1])
        return batch

    def _count(self, mark: Any) -> None:
        self.progress.reach(mark)
        batches, _, start, now = self.progress.streams[0]
        self.progress.streams[0] = Stream(batches + 1, False, start, now)
