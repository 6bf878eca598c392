"""Batches fetched ahead by threads of the trainer's own process: `concurrency=` without workers."""

import contextlib
import copy
import functools
from collections import deque
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from pinlane.errors import PinlaneError, WorkerError
from pinlane.loader.fetch.concurrency import ConcurrentReader, Reading, warn_of_global_draws
from pinlane.loader.fetch.fetcher import never_stop_iteration
from pinlane.loader.inline import InlineProducer
from pinlane.loader.iterator import Result, profiled
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.sampling.seeds import Seeds, fingerprint
from pinlane.system import forks
from pinlane.system.finalizers import on_death
from pinlane.transfers.upload import Upload

_AHEAD = 4  # samples queued for each thread, so that all stay busy behind a slow one


@dataclass(eq=False, slots=True)
class _Pending:
    """A batch that has been asked for and not yet handed out."""

    draw: IndexBatch
    reading: Reading
    is_collated: bool = False
    batch: Any = None
    upload: Upload | None = None
    skipped: list[tuple[int, Any]] | None = None
    error: BaseException | None = None


class ConcurrentInlineProducer(InlineProducer):
    """Fetches on threads or tasks, and collates inside `next()`."""

    def _begin(self) -> None:
        super()._begin()
        self._pending: deque[_Pending] = deque()
        self._queued_calls = 0
        self._news: SimpleQueue[None] = SimpleQueue()
        wake = functools.partial(self._news.put, None)
        self._reader = ConcurrentReader(self._fetcher.reader, self.options.fetch.concurrency, wake)
        on_death(self, self._reader.close)

    def close(self, reason: str = "it was closed") -> None:
        super().close(reason)
        if hasattr(self, "_reader"):
            self._reader.close()
            self._news.put(None)

    def next(self) -> Result | None:
        self._check_usable()
        if self._generation != forks.generation:
            raise PinlaneError("This iterator's threads are the parent's. Call iter() again.")
        self._wait_for_device()
        self._log.before_next()
        # The trainer draws nothing while it is in here, so any change is the dataset's.
        watches = self.options.wants_repeatable and not self.recorder.warned_of_draws
        before = fingerprint() if watches else None
        self._ask_ahead()
        if not self._pending:
            self._reader.close()
            self.delivery.end_epoch()
            return None
        pending = self._pending[0]
        with profiled("pinlane.wait"):
            self._wait_for(pending.reading)
        if watches and fingerprint() != before:
            self.recorder.warned_of_draws = True
            warn_of_global_draws()
        self.handing_out = True
        self._collate(pending)
        self._pending.popleft()
        self._queued_calls -= len(pending.reading.calls)
        batch = pending.batch if pending.upload is None else pending.upload.finish()
        if self._uploader is not None and self._pending and not self._pending[0].reading.left:
            self._collate(self._pending[0])  # so that its copy runs while the trainer computes
        result = self._result(pending.draw, batch, pending.error)
        if pending.skipped:
            return self._count_skipped(result, pending.draw, pending.skipped)
        return result

    def _ask_ahead(self) -> None:
        """Keep enough batches queued behind the oldest for every thread."""
        pending, wanted = self._pending, _AHEAD * self.options.fetch.concurrency
        self.handing_out = True
        while len(pending) < 3 or self._queued_calls - len(pending[0].reading.calls) < wanted:
            if (draw := self.epochs.order.pull()) is None:
                break
            draw = draw._replace(indices=copy.copy(draw.indices))  # a sampler may refill its list
            pending.append(
                _Pending(draw, self._reader.start(self._wanted(draw), Seeds(*draw.seeds)))
            )
            self._queued_calls += len(pending[-1].reading.calls)
        self.handing_out = False

    def _wanted(self, draw: IndexBatch) -> Any:
        return draw.indices if self.options.fetch.batched else (draw.indices,)

    def _wait_for(self, reading: Reading) -> None:
        timeout, began = self.options.timeout, monotonic()
        while reading.left:
            self._check_usable()
            if timeout and monotonic() - began > timeout:
                raise WorkerError(
                    f"DataLoader timed out after {timeout} seconds. "
                    f"{self._reader.explain_timeout()}"
                )
            with contextlib.suppress(Empty):
                self._news.get(timeout=min(timeout or 1.0, 1.0))
        while not self._news.empty():
            self._news.get()

    def _collate(self, pending: _Pending) -> None:
        """Make the batch, pin it and start its upload, unless that has been done."""
        if pending.is_collated:
            return
        draw, fetcher = pending.draw, self._fetcher
        pending.is_collated = True
        self._local.begin()
        try:
            fetched = pending.reading.result()
            with contextlib.nullcontext() if fetcher.by_default else self._generators:
                box = [fetcher.collate(fetched, self._wanted(draw), Seeds(*draw.seeds))]
            del fetched
            self.recorder.add_batch(fetcher.timing, self.options.fetch, draw.indices)
            pending.skipped, batch = fetcher.skipped, self._local.finish(box)
            if self._uploader is None:
                pending.batch = batch
            else:
                pending.upload = self._uploader.start(batch)
        except Exception as error:
            pending.error = never_stop_iteration(error)
