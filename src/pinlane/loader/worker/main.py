"""The one loop of every worker: take a request, make the batch in its slot, reply."""

import contextlib
import functools
import os
import pickle
import select
from collections.abc import Callable
from typing import Any

from pinlane.loader.fetch.concurrency import ConcurrentReader, Reading
from pinlane.loader.sampling.seeds import Seeds, fingerprint
from pinlane.loader.worker.maker import BatchMaker, WorkerJob, WorkerStart
from pinlane.loader.worker.messages import STARTED, FetchBatch, Reply, unpack_indices
from pinlane.processes.channel import WorkerEnd
from pinlane.processes.exceptions import Failure


def serve(job: WorkerJob, channel: WorkerEnd, start: WorkerStart) -> None:
    """Run a worker until the trainer closes the channel, which raises EOFError."""
    maker = BatchMaker(job, start)
    try:
        WorkerLoop(job, channel, maker).run()
    finally:
        maker.fetcher.close()


class WorkerLoop:
    """Answers requests in order; with `concurrency`, in the order in which their samples come."""

    def __init__(self, job: WorkerJob, channel: WorkerEnd, maker: BatchMaker) -> None:
        self._job = job
        self._channel = channel
        self._maker = maker
        self._reader: ConcurrentReader | None = None
        self._readings: dict[Reading, tuple[FetchBatch, Any]] = {}
        self._woken = -1
        self._generators = fingerprint() if job.watches_draws else None

    def run(self) -> None:
        channel = self._channel
        maker = self._maker
        self._send(Reply(STARTED, failure=maker.broken))
        while True:
            self._finish_readings(until_request=True)
            request = pickle.loads(channel.receive())
            if type(request) is tuple:
                self._fetch(tuple.__new__(FetchBatch, request))
            else:
                self._finish_readings(until_request=False)  # they belong to the last epoch
                self._send(maker.begin_epoch(request))
                self._generators = self._generators and fingerprint()

    def _send(self, reply: Reply) -> None:
        self._channel.send(pickle.dumps(tuple(reply), 5))

    def _fetch(self, request: FetchBatch) -> None:
        """Make the batch, or with `concurrency` begin to read its samples."""
        maker = self._maker
        if request.live_slots is not None:
            maker.writer.keep_only(request.live_slots)
        if request.brings_descriptor:
            maker.writer.learn(request.slot, self._channel.descriptor())
        if maker.broken is not None:
            self._send(Reply(request.serial, failure=maker.broken))
            return
        seeds = tuple.__new__(Seeds, request.seeds)
        try:
            indices = unpack_indices(request.indices)
            if self._job.fetch.concurrency > 1:
                indices = indices if self._job.fetch.batched else (indices,)
                self._readings[self._concurrent_reader().start(indices, seeds)] = request, indices
                return
        except Exception as error:
            self._send(Reply(request.serial, failure=Failure.of(error, maker.id)))
            return
        make = functools.partial(maker.fetcher.batch, indices, seeds)
        self._send(maker.fill(request, indices, make))

    def _concurrent_reader(self) -> ConcurrentReader:
        if self._reader is None:
            woken, waker = os.pipe()
            os.set_blocking(waker, False)
            self._woken = woken
            self._reader = ConcurrentReader(
                self._maker.fetcher.reader, self._job.fetch.concurrency, _waking(waker)
            )
        return self._reader

    def _finish_readings(self, *, until_request: bool) -> None:
        """Collate batches as their samples come, until none is left or there is a request."""
        while self._readings and not (until_request and self._channel.has_message()):
            if done := next((reading for reading in self._readings if not reading.left), None):
                self._collate(done, *self._readings.pop(done))
            poll = select.poll()
            poll.register(self._woken, select.POLLIN)
            if until_request:
                poll.register(self._channel.fileno(), select.POLLIN)
            for descriptor, _ in poll.poll(0 if done else None):
                if descriptor != self._woken:
                    return
                os.read(descriptor, 4096)

    def _collate(self, reading: Reading, request: FetchBatch, indices: Any) -> None:
        fetcher = self._maker.fetcher
        drew = self._generators is not None and fingerprint() != self._generators
        seeds = Seeds(*request.seeds)
        reply = self._maker.fill(
            request, indices, lambda: fetcher.collate(reading.result(), indices, seeds)
        )
        if drew:
            self._generators = None  # once is enough
        elif self._generators is not None and not fetcher.by_default:
            self._generators = fingerprint()  # a `collate_fn` may draw
        self._send(reply._replace(drew_globally=drew))


def _waking(descriptor: int) -> Callable[[], None]:
    def wake() -> None:
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes the loop as well
            os.write(descriptor, b"!")

    return wake
