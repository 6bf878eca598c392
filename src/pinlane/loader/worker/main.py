"""The worker's loop: take a task, fill its slot, reply."""

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate
from torch.utils.data.graph_settings import apply_sharding

from pinlane.arrays import tensors
from pinlane.loader.collate.default import Collator, on_heap
from pinlane.loader.collate.errors import note, short
from pinlane.loader.collate.redirect import Joins
from pinlane.loader.delivery.packing import Packer
from pinlane.loader.fetch.fetcher import END, Recipe, Source
from pinlane.loader.resume import randomness
from pinlane.loader.resume.epoch import carried, seed_datapipe
from pinlane.loader.resume.position import Snapshot, Stream, unsaved
from pinlane.memory.lease import Bytes
from pinlane.pinning import pin
from pinlane.processes.channel import WorkerEnd
from pinlane.processes.exceptions import Failure
from pinlane.system import torch_private
from pinlane.system.mappings import keep_freed_memory
from pinlane.system.sizes import KIB
from pinlane.transport.writer import SlotWriter

# A request is (BEGIN, shared seed), or (FETCH, indices, slot id, slot size, whether the slot's
# descriptor comes with it, the slots still in use or None).
FETCH, BEGIN = range(2)
# A reply is (kind, body, snapshot or None, timing, whether the worker kept a view of the slot).
BATCH, FAILURE, ENDED, BEGUN = range(4)

_BYTES_PER_CALL = 32 * KIB  # watching a torch call costs as much as copying this


@dataclass(frozen=True)
class Assignment:
    """All that a worker is started with."""

    recipe: Recipe
    init_fn: Callable[[int], None] | None
    workers: int
    world: tuple[int, int]
    track_rng: bool
    base_seed: int
    shared_seed: int | None
    id: int = 0
    stream: Stream = Stream()  # noqa: RUF009

    def __call__(self, channel: WorkerEnd, _: None) -> None:
        worker = _Worker(self)
        try:
            while True:
                channel.send(worker.answer(channel))
        finally:
            worker.close()


class _Worker:
    def __init__(self, job: Assignment) -> None:
        self._job = job
        self._writer = SlotWriter()
        self._thread = get_ident()  # the only one that may use the writer
        self._packer = Packer(self._writer)
        self._collator = Collator(self._allocate, self._packer.sink, in_worker=True)
        self._source = Source(job.recipe, self._collator)
        self._custom = job.recipe.collate_fn is not default_collate
        self._joins: Joins | None = None
        self._in_slot = True  # whether a custom collate_fn may allocate in the slot
        self._watch = True  # whether its joins are worth redirecting
        self._collating = self._ended = False
        self._broken: Failure | None = None
        if self._custom:
            self._collator.allocate = None
            self._source.collate_fn = self._collate
        self._set_up()

    def _set_up(self) -> None:
        job, dataset = self._job, self._job.recipe.dataset
        keep_freed_memory()
        torch.set_num_threads(1)
        randomness.seed_worker(job.base_seed, job.id)
        torch_private.worker_module._worker_info = torch_private.WorkerInfo(
            id=job.id, num_workers=job.workers, seed=job.base_seed + job.id, dataset=dataset
        )
        pin.slot_bytes.set(self._bytes)
        # What a data set or `worker_init_fn` collates is no part of the batch.
        self._collator.take_over(self._collator if self._custom else Collator(None, None, True))
        try:
            if job.shared_seed is not None:
                seed_datapipe(dataset, job.shared_seed)
            if isinstance(dataset, IterDataPipe | MapDataPipe):
                size, rank = job.world
                apply_sharding(dataset, job.workers * size, job.id * size + rank)
            if job.init_fn is not None:
                job.init_fn(job.id)
            self._source.begin(job.stream)
        except Exception as error:
            note(error, "While starting the worker, before any index was fetched.")
            self._broken = Failure.of(error, job.id)

    def close(self) -> None:
        self._source.close()

    def answer(self, channel: WorkerEnd) -> bytes:
        request = pickle.loads(channel.receive())
        if request[0] == BEGIN:
            return pickle.dumps((BEGUN, None, self._begin(request[1]), None, False))
        _, indices, slot, nbytes, is_new, reusable = request
        if reusable is not None:
            self._writer.keep_only(reusable)
        if is_new:
            self._writer.learn(slot, channel.descriptor())
        self._writer.begin(slot, nbytes)
        kind, body, snapshot = self._fetch(indices)
        self._packer.clear(sent=kind == BATCH)
        kept = self._writer.end()
        if kind == BATCH and self._custom:
            self._adapt(kept)
        timing = self._source.timing
        if type(timing[3]) is dict:  # a data set may have filled its index with the sample
            timing = (*timing[:3], short(timing[3]))
        return pickle.dumps((kind, body, snapshot, timing, kept), 5)

    def _begin(self, shared_seed: int | None) -> bytes | None:
        if self._broken is not None:
            return None
        try:
            snapshot = self._source.snapshot(rng=True)
            if self._job.recipe.iterable and not self._ended:
                snapshot.pop("dataset", None)  # from the middle of an abandoned epoch
            start = _pickled(carried(Stream(now=snapshot)))
            if shared_seed is not None:
                seed_datapipe(self._job.recipe.dataset, shared_seed)
            self._ended = False
            self._source.begin(Stream())
        except Exception as error:
            note(error, "While starting an epoch, before any index was fetched.")
            self._broken = Failure.of(error, self._job.id)
            return None
        return start

    def _fetch(self, indices: Any) -> tuple[int, Any, bytes | None]:
        if self._broken is not None:
            return FAILURE, self._broken, None
        body: Any
        try:
            batch = self._source.batch(indices)
            self._ended = batch is END
            kind, body = (ENDED, None) if batch is END else (BATCH, self._pack(batch, indices))
        except Exception as error:
            kind, body = FAILURE, Failure.of(error, self._job.id)
        rng = self._job.track_rng or kind == ENDED
        if not (rng or self._source.is_stateful()):
            return kind, body, None
        return kind, body, _pickled(self._source.snapshot(rng))

    def _pack(self, batch: Any, indices: Any) -> tuple[Any, ...]:
        try:
            return self._packer.pack(batch)
        except Exception as error:
            if not self._job.recipe.iterable:
                note(error, f"While sending the data set's indices {short(indices)}.")
            raise

    def _collate(self, samples: Any) -> Any:
        """Only while the user's collate_fn runs: what a data set allocates, it may keep."""
        collate_fn = self._job.recipe.collate_fn
        if not self._in_slot or not self._writer.is_open:
            return collate_fn(samples)
        self._collating, self._collator.allocate = True, self._allocate
        try:
            if self._joins is None:
                return collate_fn(samples)
            self._joins.calls = 0
            with self._joins:
                return collate_fn(samples)
        finally:
            self._collating, self._collator.allocate = False, None

    def _adapt(self, kept: bool) -> None:
        """Allocate in the slot for as long as that saves copies."""
        copied, placed = self._packer.copied_bytes, self._packer.placed_bytes
        wasted = self._writer.used - copied - placed
        if self._joins is not None:
            if wasted > placed or placed < self._joins.calls * _BYTES_PER_CALL:
                self._joins, self._watch = None, False
        elif wasted > placed + copied // 4 + 256 * KIB:
            self._in_slot = False
        elif self._watch and copied >= 256 * KIB:
            self._joins = Joins(self._allocate)
        if kept:
            self._in_slot = False

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if get_ident() != self._thread:
            return on_heap(shape, dtype)
        buffer, offset, _ = self._writer.reserve(math.prod(shape) * dtype.itemsize)
        return tensors.contiguous(buffer, offset, shape, dtype)

    def _bytes(self, nbytes: int) -> Bytes:
        if not self._collating or get_ident() != self._thread:
            return np.empty(nbytes, np.uint8)
        buffer, offset, _ = self._writer.reserve(nbytes)
        return buffer[offset : offset + nbytes]


def _pickled(snapshot: Snapshot | None) -> bytes:
    try:
        return pickle.dumps(snapshot, 5)
    except Exception as error:
        return pickle.dumps(unsaved("data set", error))
