"""A worker's loop: take a request, fill its slot, reply."""

import dataclasses
import functools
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
from pinlane.loader.options import FetchOptions
from pinlane.loader.resume.epoch import World
from pinlane.loader.resume.in_worker import Reporter, ReportOptions
from pinlane.loader.resume.position import WorkerPosition
from pinlane.loader.sampling.seeds import Seeds
from pinlane.loader.worker import messages
from pinlane.loader.worker.messages import BeginEpoch, FetchBatch, Reply
from pinlane.processes.channel import WorkerEnd
from pinlane.processes.exceptions import Failure
from pinlane.system import torch_private
from pinlane.system.mappings import keep_freed_memory
from pinlane.transport.writer import SlotWriter


class WorkerStart(NamedTuple):
    """What differs between the workers of a pool."""

    id: int
    position: WorkerPosition


@dataclass(frozen=True)
class WorkerJob:
    """What all workers of a pool are started with. Calling it runs one of them."""

    fetch: FetchOptions
    init_fn: Callable[[int], None] | None
    num_workers: int
    world: World
    reports: ReportOptions
    epoch: BeginEpoch
    """The epoch that a new worker joins."""

    def __call__(self, channel: WorkerEnd, start: WorkerStart) -> None:
        maker = BatchMaker(self, start)
        try:
            while True:
                request = messages.decode_request(channel.receive())
                if isinstance(request, BeginEpoch):
                    reply = maker.begin_epoch(request)
                else:
                    maker.learn_slots(request, channel)
                    reply = maker.make_batch(request)
                channel.send(messages.encode_reply(reply))
        finally:
            maker.fetcher.close()


class BatchMaker:
    """Sets a worker up as torch would, and answers its requests."""

    def __init__(self, job: WorkerJob, start: WorkerStart) -> None:
        self._job, self._id = job, start.id
        self.writer = SlotWriter()
        self._packer = Packer(self.writer, job.fetch.pinned)
        self._custom = CustomCollate(job.fetch.collate_fn, self.writer)
        if job.fetch.collate_fn is default_collate:
            collator = Collator(self._custom.in_slot, self._packer.sink, in_worker=True)
            self.fetcher = Fetcher(job.fetch, collator)
        else:
            fetch = dataclasses.replace(job.fetch, collate_fn=self._custom)
            self.fetcher = Fetcher(fetch, Collator(None, None, in_worker=True))
        self._reporter = Reporter(self.fetcher, start.id, job.reports)
        self.broken: Failure | None = None
        """Set when the worker could not start. Every batch then gets this error."""
        self._set_up(start.position)

    def _set_up(self, position: WorkerPosition) -> None:
        keep_freed_memory()
        torch.set_num_threads(1)
        try:
            self._set_worker_info(self._job.epoch)
            self._reporter.start(self._job.epoch, position, self._init)
        except Exception as error:
            note(error, "While starting the worker, before any index was fetched.")
            self.broken = Failure.of(error, self._id)

    def _init(self) -> None:
        job, dataset = self._job, self._job.fetch.dataset
        if isinstance(dataset, IterDataPipe | MapDataPipe):
            size, rank = job.world
            apply_sharding(dataset, job.num_workers * size, self._id * size + rank)
        if job.init_fn is not None:
            job.init_fn(self._id)

    def _set_worker_info(self, epoch: BeginEpoch) -> None:
        job, dataset, number = self._job, self._job.fetch.dataset, self._id
        torch_private.set_worker_info(
            id=number, num_workers=job.num_workers, seed=epoch.base_seed + number, dataset=dataset
        )

    def begin_epoch(self, request: BeginEpoch) -> Reply:
        """The reply has the state that the dataset takes into the new epoch."""
        if self.broken is not None:
            return Reply()
        try:
            self._set_worker_info(request)
            return Reply(dataset_state=self._reporter.begin_again(request))
        except Exception as error:
            note(error, "While starting an epoch, before any index was fetched.")
            self.broken = Failure.of(error, self._id)
            return Reply()

    def learn_slots(self, request: FetchBatch, channel: WorkerEnd) -> None:
        if request.live_slots is not None:
            self.writer.keep_only(request.live_slots)
        if request.brings_descriptor:
            self.writer.learn(request.slot, channel.descriptor())

    def make_batch(self, request: FetchBatch) -> Reply:
        if self.broken is not None:
            return Reply(failure=self.broken)
        try:
            indices = messages.unpack_indices(request.indices)
        except Exception as error:
            return Reply(failure=Failure.of(error, self._id))
        make = functools.partial(self.fetcher.batch, indices, Seeds(*request.seeds))
        return self.fill(request.slot, request.slot_bytes, indices, make)

    def fill(self, slot: int, slot_bytes: int, indices: Any, make: Callable[[], Any]) -> Reply:
        """Put the batch that `make` gives for these indices in a slot."""
        self.writer.begin(slot, slot_bytes)
        packed = failure = skipped = None
        try:
            packed = self._pack(make(), indices)
            if self.fetcher.skipped:
                skipped = [(at, Failure.of(error, self._id)) for at, error in self.fetcher.skipped]
                self.fetcher.skipped.clear()  # the errors refer to this very list
        except Exception as error:
            failure = Failure.of(error, self._id)
        self._packer.clear(sent=packed is not None)
        kept = self.writer.end()
        if packed is not None:
            self._custom.adapt(self._packer.copied_bytes, self._packer.placed_bytes, kept)
        ended = packed is None and failure is None
        report = self._reporter.after_batch(ended)
        return Reply(packed, failure, ended, report, skipped, self.fetcher.timing)

    def _pack(self, batch: Any, indices: Any) -> PackedBatch | None:
        """None when an iterable dataset has run out."""
        try:
            return None if batch is END else self._packer.pack(batch)
        except Exception as error:
            if not self._job.fetch.iterable:
                note(error, f"While sending the dataset's indices {short(indices)}.")
            raise
