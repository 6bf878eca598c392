"""The loop of a worker that shares batches: take a ticket, fetch, and post or collate."""

import contextlib
import functools
import os
import pickle
import select
from collections.abc import Callable
from dataclasses import dataclass
from time import thread_time
from typing import Any, NamedTuple

from pinlane.loader.fetch.concurrency import ConcurrentReader, Reading
from pinlane.loader.fetch.samples import Fetched
from pinlane.loader.sampling.seeds import Seeds, fingerprint
from pinlane.loader.sharing import pieces
from pinlane.loader.sharing.files import Board, Entry, Ticket, take_ticket
from pinlane.loader.sharing.messages import (
    LEAVING,
    READY,
    AddFile,
    KeepFiles,
    Report,
    Request,
    Resize,
)
from pinlane.loader.sharing.pieces import Piece
from pinlane.loader.worker import messages
from pinlane.loader.worker.main import BatchMaker, WorkerJob, WorkerStart
from pinlane.loader.worker.messages import Reply
from pinlane.processes.channel import WorkerEnd
from pinlane.processes.exceptions import Failure


@dataclass(frozen=True)
class SharingJob(WorkerJob):
    """What workers that share batches are started with."""

    watches_draws: bool = False
    """Whether to report concurrent draws from the global generators."""

    def __call__(self, channel: WorkerEnd, start: WorkerStart) -> None:
        SharingWorker(self, channel, start).run()


class _Batch(NamedTuple):
    """A worker's copy of what a board asks for."""

    serial: int
    board: Board
    request: Request
    indices: Any
    """Always a sequence, which with `batch_size=None` has one index."""
    seeds: Seeds
    failure: Failure | None
    """Why the indices could not be unpickled."""

    def piece(self, number: int) -> tuple[Any, Seeds]:
        """The indices and seeds of one piece."""
        if self.request.pieces == 1:
            return self.indices, self.seeds
        first = number * self.request.piece_size
        end = None if number == self.request.pieces - 1 else first + self.request.piece_size
        return self.indices[first:end], self.seeds.from_place(first)


class SharingWorker:
    """One worker process of a pool that shares batches."""

    def __init__(self, job: SharingJob, channel: WorkerEnd, start: WorkerStart) -> None:
        self._job, self._channel, self._id = job, channel, start.id
        self._maker = BatchMaker(job, start)
        self._fetcher = self._maker.fetcher
        self._notice = self._tickets = -1
        self._boards: dict[int, Board] = {}
        self._batches: dict[int, _Batch] = {}  # the latest of each board
        self._leaving = self._drew_globally = False
        self._overhead = 0.0
        self._generators = fingerprint()
        self._in_flight: dict[Reading, tuple[Ticket, _Batch]] = {}
        self._woken, waker = os.pipe()
        os.set_blocking(waker, False)
        self._concurrent: ConcurrentReader | None = None
        if job.fetch.concurrency > 1:
            wake = functools.partial(_wake, waker)
            self._concurrent = ConcurrentReader(self._fetcher.reader, job.fetch.concurrency, wake)

    def run(self) -> None:
        self._send(Report(READY))
        self._read_notices(until=0)
        busy, hungry = select.poll(), select.poll()
        for descriptor in (self._channel.fileno(), self._woken):
            busy.register(descriptor, select.POLLIN)
            hungry.register(descriptor, select.POLLIN)
        hungry.register(self._tickets, select.POLLIN)
        while self._in_flight or not self._leaving:
            has_room = not self._leaving and (not self._concurrent or self._concurrent.has_room())
            if has_room and (ticket := take_ticket(self._tickets)):
                self._read_notices(until=ticket.notice)
                self._begin(ticket)
            elif done := next((reading for reading in self._in_flight if not reading.left), None):
                self._finish(*self._in_flight.pop(done), done.result)
            elif self._channel.has_message():
                self._read_notice()
            else:
                for descriptor, _ in (hungry if has_room else busy).poll():
                    if descriptor == self._woken:
                        os.read(descriptor, 4096)
                    elif descriptor != self._tickets:
                        self._read_notice()
        self._send(Report(LEAVING))

    def _send(self, report: Report) -> None:
        self._channel.send(pickle.dumps(tuple(report), 5))

    def _read_notices(self, until: int) -> None:
        while self._notice < until:
            self._read_notice()

    def _read_notice(self) -> None:
        self._notice, notice = pickle.loads(self._channel.receive())
        if isinstance(notice, AddFile):
            descriptor = self._channel.descriptor()
            if notice.kind == "tickets":
                self._tickets = descriptor
            elif notice.kind == "board":
                self._boards[notice.id] = Board(descriptor)
            else:
                self._maker.writer.learn(notice.id, descriptor)
        elif isinstance(notice, KeepFiles):
            self._maker.writer.keep_only(notice.slots)
            self._boards = {n: board for n, board in self._boards.items() if n in notice.boards}
            self._batches = {n: batch for n, batch in self._batches.items() if n in notice.boards}
            for reading, (ticket, _) in list(self._in_flight.items()):
                if ticket.board not in notice.boards:
                    reading.cancelled = True
                    del self._in_flight[reading]
        elif isinstance(notice, Resize):
            self._leaving |= self._id >= notice.count
        else:
            self._maker.begin_epoch(notice)
            self._generators = fingerprint()

    def _begin(self, ticket: Ticket) -> None:
        """Fetch the ticket's piece, or with concurrency start to."""
        board, batch = self._boards[ticket.board], self._batches.get(ticket.board)
        if batch is None or batch.serial != ticket.serial:
            request = Request._make(pickle.loads(board.read_request()))
            indices = failure = None
            try:
                indices = messages.unpack_indices(request.indices)
                if not self._job.fetch.batched:
                    indices = (indices,)
                elif request.pieces > 1:
                    indices = list(indices)
            except Exception as error:
                failure = Failure.of(error, self._id)
            batch = _Batch(ticket.serial, board, request, indices, Seeds(*request.seeds), failure)
            self._batches[ticket.board] = batch
        board.set_entry(ticket.piece, Entry(self._id))
        if failure := self._maker.broken or batch.failure:
            self._post(ticket, batch, Piece(failure=failure))
        elif self._concurrent is not None:
            self._in_flight[self._concurrent.start(*batch.piece(ticket.piece))] = ticket, batch
        elif batch.request.pieces > 1:
            read = functools.partial(self._fetcher.reader.read, *batch.piece(ticket.piece))
            self._finish(ticket, batch, read)
        else:  # large samples can then go straight to their rows
            self._reply(batch, functools.partial(self._fetcher.fetch_and_collate, *batch.piece(0)))

    def _finish(self, ticket: Ticket, batch: _Batch, fetch: Callable[[], Fetched]) -> None:
        self._post(ticket, batch, self._piece(fetch))

    def _piece(self, fetch: Callable[[], Fetched]) -> Piece:
        try:
            fetched = fetch()
        except Exception as error:
            return Piece(failure=Failure.of(error, self._id))
        if fetched.failures:
            fetched.failures = [(at, Failure.of(error, self._id)) for at, error in fetched.failures]
        return Piece(fetched)

    def _post(self, ticket: Ticket, batch: _Batch, piece: Piece) -> None:
        """Put the piece on its board. If it is the last, collate the batch."""
        board, count, began = batch.board, batch.request.pieces, thread_time()
        if count == 1 or board.posted() == count - 1:
            self._gather(batch, {ticket.piece: piece})
            return
        parts = pieces.dump(piece, may_be_changed=not self._fetcher.by_default)
        is_last = board.post(ticket.piece, self._id, parts) == count
        # Twice, since the collating worker spends about as much on taking it in.
        self._overhead = 2 * (thread_time() - began) / batch.request.piece_size
        if is_last:
            self._gather(batch, {})

    def _gather(self, batch: _Batch, found: dict[int, Piece]) -> None:
        """Collate the batch from the pieces in hand and those on its board."""
        count, fetched_again = batch.request.pieces, False
        if missing := [number for number in range(count) if number not in found]:
            entries = batch.board.entries(count)
            # A collate_fn of the user's may keep samples, so it gets copies.
            posted = batch.board.parts([entries[n] for n in missing], not self._fetcher.by_default)
            for number, piece in zip(missing, map(pieces.load, posted), strict=True):
                if piece.fetched is None and piece.failure is None:
                    read = functools.partial(self._fetcher.reader.read, *batch.piece(number))
                    piece, fetched_again = self._piece(read), True
                found[number] = piece
        ordered = [found[number] for number in range(count)]
        failure = next((piece.failure for piece in ordered if piece.failure), None)
        if failure is None:
            fetched = Fetched.join([piece.fetched for piece in ordered if piece.fetched])
            if fetched.failures and len(fetched.failures) == len(batch.indices):
                failure = fetched.failures[0][1]
        if failure is not None:
            self._send(Report(batch.serial, messages.encode_reply(Reply(failure=failure))))
            return
        collate = functools.partial(self._fetcher.collate, fetched, batch.indices, batch.seeds)
        self._reply(batch, collate, fetched_again)

    def _reply(self, batch: _Batch, make: Callable[[], Any], fetched_again: bool = False) -> None:
        watches = self._job.watches_draws and not self._drew_globally
        self._drew_globally |= watches and fingerprint() != self._generators
        reply = self._maker.fill(batch.request.slot, batch.request.slot_bytes, batch.indices, make)
        if watches and not self._fetcher.by_default:
            self._generators = fingerprint()
        encoded = messages.encode_reply(reply)
        self._send(
            Report(batch.serial, encoded, self._overhead, fetched_again, self._drew_globally)
        )
        self._overhead = 0.0


def _wake(descriptor: int) -> None:
    with contextlib.suppress(BlockingIOError):  # a full pipe wakes the loop as well
        os.write(descriptor, b"!")
