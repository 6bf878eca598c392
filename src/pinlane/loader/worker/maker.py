"""Setting a worker up as torch would, and putting its batches in their slots."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate
from torch.utils.data.graph_settings import apply_sharding

from pinlane.loader.collate.custom import CustomCollate
from pinlane.loader.collate.default import Collator
from pinlane.loader.collate.errors import note, short
from pinlane.loader.delivery.batch_format import PackedBatch
from pinlane.loader.delivery.packing import Packer
from pinlane.loader.fetch.fetcher import END, Fetcher
from pinlane.loader.options import FetchOptions, Options
from pinlane.loader.replay.worker_position import WorkerPosition
from pinlane.loader.resume.epoch import WorkerEpoch, World, world
from pinlane.loader.resume.in_worker import Reporter, ReportOptions
from pinlane.loader.worker.messages import EPOCH_BEGUN, FetchBatch, Reply
from pinlane.processes.exceptions import Failure
from pinlane.system import torch_private
from pinlane.system.mappings import keep_freed_memory
from pinlane.transport.writer import SlotWriter


class WorkerStart(NamedTuple):
    """What differs between the workers of a pool."""

    id: int
    position: WorkerPosition
    epoch: WorkerEpoch


@dataclass(frozen=True)
class WorkerJob:
    """What all workers of a pool are started with."""

    fetch: FetchOptions
    init_fn: Callable[[int], None] | None
    num_workers: int
    world: World
    reports: ReportOptions
    watches_draws: bool
    """Whether to report concurrent draws from the global generators."""
    on_trainers_host: bool = True
    """Whether the trainer can open the shared memory that the worker has."""

    @classmethod
    def of(cls, options: Options, num_workers: int) -> "WorkerJob":
        watches = options.wants_repeatable and options.fetch.concurrency > 1
        reports = ReportOptions.of(options)
        return cls(options.fetch, options.worker_init_fn, num_workers, world(), reports, watches)


class BatchMaker:
    """One worker's copy of the dataset, and the writer of its slots."""

    def __init__(self, job: WorkerJob, start: WorkerStart) -> None:
        self._job = job
        self.id = start.id
        self.writer = SlotWriter()
        self._packer = Packer(self.writer, job.fetch.pinned, job.on_trainers_host)
        self._custom = CustomCollate(job.fetch.collate_fn, self.writer)
        if job.fetch.collate_fn is default_collate:
            self._collator = Collator(self._custom.in_slot, self._packer.sink, in_worker=True)
            self.fetcher = Fetcher(job.fetch, self._collator)
        else:
            fetch = dataclasses.replace(job.fetch, collate_fn=self._custom)
            self._collator = Collator(None, None, in_worker=True)
            self.fetcher = Fetcher(fetch, self._collator)
        self._reporter = Reporter(self.fetcher, start.id, job.reports)
        self.broken: Failure | None = None
        """Set when the worker or its epoch could not start. Every batch then gets this error."""
        self._set_up(start)
        self._has_started = self.broken is None

    def _set_up(self, start: WorkerStart) -> None:
        keep_freed_memory()
        torch.set_num_threads(1)
        try:
            self._set_worker_info(start.epoch)
            self._reporter.start(start.epoch, start.position, self._init)
        except Exception as error:
            note(error, "While starting the worker, before any index was fetched.")
            self.broken = Failure.of(error, self.id)

    def _init(self) -> None:
        job = self._job
        dataset = job.fetch.dataset
        if isinstance(dataset, IterDataPipe | MapDataPipe):
            size, rank = job.world
            apply_sharding(dataset, job.num_workers * size, self.id * size + rank)
        if job.init_fn is not None:
            job.init_fn(self.id)

    def _set_worker_info(self, epoch: WorkerEpoch) -> None:
        torch_private.set_worker_info(
            id=self.id,
            num_workers=self._job.num_workers,
            seed=epoch.base_seed + self.id,
            dataset=self._job.fetch.dataset,
        )

    def begin_epoch(self, epoch: WorkerEpoch) -> Reply:
        """Begin another epoch. The reply has the state that the dataset takes into it."""
        if self._has_started:
            self.broken = None  # the last epoch's, which may only have been a guess
            try:
                self._set_worker_info(epoch)
                return Reply(EPOCH_BEGUN, report=self._reporter.begin_again(epoch))
            except Exception as error:
                note(error, "While starting an epoch, before any index was fetched.")
                self.broken = Failure.of(error, self.id)
        return Reply(EPOCH_BEGUN)

    def fill(self, request: FetchBatch, indices: Any, make: Callable[[], Any]) -> Reply:
        """Put the batch that `make` gives for these indices in the request's slot."""
        self.writer.begin(request.slot, request.slot_bytes)
        packed = failure = skipped = None
        try:
            packed = self._pack(make(), indices)
            if self.fetcher.skipped:
                skipped = [(at, Failure.of(error, self.id)) for at, error in self.fetcher.skipped]
                self.fetcher.skipped.clear()  # the errors refer to this very list
        except Exception as error:
            failure = Failure.of(error, self.id)
        self._packer.clear(sent=packed is not None)
        kept = self.writer.end()
        if packed is not None:
            self._custom.adapt(self._packer.copied_bytes, self._packer.placed_bytes, kept)
        ended = packed is None and failure is None
        report = self._reporter.after_batch(ended)
        batch = packed and tuple(packed)
        return Reply(request.serial, batch, tuple(self.fetcher.timing), failure, report, skipped)

    def _pack(self, batch: Any, indices: Any) -> PackedBatch | None:
        """None when an iterable dataset has run out."""
        try:
            return None if batch is END else self._packer.pack(batch, self._collator.all_sunk)
        except Exception as error:
            if not self._job.fetch.iterable:
                note(error, f"While sending the dataset's indices {short(indices)}.")
            raise
