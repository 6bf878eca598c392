"""The trainer's side of workers that share batches."""

import dataclasses
import itertools
import pickle
from typing import Any, NamedTuple

from pinlane.loader.collate.errors import short
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.options import Options
from pinlane.loader.pending import PendingBatch
from pinlane.loader.resume.position import WorkerPosition
from pinlane.loader.sharing.files import Board, TicketQueue
from pinlane.loader.sharing.messages import (
    LEAVING,
    READY,
    AddFile,
    KeepFiles,
    Notice,
    Report,
    Request,
    Resize,
)
from pinlane.loader.sharing.splitting import Splitter
from pinlane.loader.stats import Recorder
from pinlane.loader.worker import messages
from pinlane.loader.worker.messages import BeginEpoch
from pinlane.loader.worker.pool import Worker, WorkerPool
from pinlane.processes.process import GRACE_SECONDS
from pinlane.system import forks

_FLUSH_SECONDS = 0.005


class _Asked(NamedTuple):
    """A batch whose tickets are out."""

    pending: PendingBatch
    board: Board
    pieces: int
    piece_size: int


class SharingPool(WorkerPool):
    """Workers that take tickets from one queue, so that all of them fill the oldest batch first."""

    def __init__(self, options: Options, delivery: Delivery, recorder: Recorder) -> None:
        super().__init__(options, delivery, recorder)
        self.splitter = Splitter(options.fetch)
        self.drew_globally = False
        self.count = 0
        """How many workers there are to be. Any others are leaving."""
        self._tickets: TicketQueue | None = None
        self._asked: dict[int, _Asked] = {}
        self._serials = itertools.count()
        self._free_boards: list[Board] = []
        self._slots: set[int] = set()  # those that the workers have open
        self._slots_version = self._notice = 0
        self._starting: set[Worker] = set()
        self._unsent_files: dict[Worker, list[object]] = {}

    def stop(self, grace: float = GRACE_SECONDS) -> None:
        if self._generation == forks.generation and self._tickets is not None:
            self._tickets.clear()
        super().stop(grace)
        for asked in self._asked.values():
            asked.pending.grant = None  # only now may its slot be reused
        self._tickets, self._asked, self._free_boards, self._unsent_files = None, {}, [], {}

    def is_idle(self) -> bool:
        """Always, since nothing is worth waiting for before another epoch."""
        return True

    def is_settled(self) -> bool:
        """Whether no worker is still starting or leaving."""
        return not self._starting and len(self.workers) == self.count

    def has_no_tickets(self) -> bool:
        return self._queue().is_empty()

    def begin_epoch(self, request: BeginEpoch) -> None:
        self._changing = True
        self._take_back()
        self._job = dataclasses.replace(self._job, epoch=request)
        self._tell_all(request)
        self.splitter.begin_epoch()
        self._changing = False

    def resize(self, count: int) -> None:
        """Start more workers, or let the last ones leave. The pool must be settled."""
        was_changing, self._changing = self._changing, True
        if count < self.count:
            self.count = count
            self._tell_all(Resize(count))
        else:
            self._job = dataclasses.replace(self._job, num_workers=count)
            self._launch(
                [Worker(n, self._job.fetch, WorkerPosition()) for n in range(self.count, count)]
            )
        self._changing = was_changing

    def submit(self, pending: PendingBatch) -> None:
        was_changing, self._changing = self._changing, True
        grant = pending.grant = self._grant()
        slots, slot, draw = self._delivery.pool, grant.slot, pending.draw
        if self._slots_version != slots.version:
            self._slots_version = slots.version
            self._keep_files()
        if slot.id not in self._slots:
            self._slots.add(slot.id)
            self._tell_all(AddFile("slot", slot.id), slot.descriptor, slots.reusable[slot.id])
        if self._free_boards:
            board = self._free_boards.pop()
        else:
            board = Board()
            self._tell_all(AddFile("board", board.id), board.descriptor, board)
        pieces, size = self.splitter.split(draw.samples, self.count)
        indices = messages.pack_indices(draw.indices)
        request = Request(indices, tuple(draw.seeds), slot.id, slot.nbytes, pieces, size)
        board.write_request(pickle.dumps(tuple(request), 5), pieces)
        serial = next(self._serials)
        self._asked[serial] = _Asked(pending, board, pieces, size)
        self._queue().put(serial, self._notice, board.id, pieces)
        self._changing = was_changing

    def poll(self, seconds: float) -> list[tuple[int, int]]:
        if self._tickets is not None:
            was_changing, self._changing = self._changing, True
            if self._tickets.flush():
                seconds = min(seconds, _FLUSH_SECONDS)
            self._changing = was_changing
        return super().poll(seconds)

    def holding_up(self, pending: PendingBatch | None) -> Worker:
        """Any worker, if the batch has no piece in anybody's hands."""
        held = (worker for worker in self.workers if self._indices_held(worker, pending))
        return next(held, None) or next(iter(self._starting), self.workers[0])

    def _doing(self, worker: Worker) -> str:
        if held := self._indices_held(worker, None):
            return f"was on the dataset's indices {short(held)}"
        return "was starting" if worker in self._starting else "was collating, or idle"

    def _indices_held(self, worker: Worker, only: PendingBatch | None) -> list[Any]:
        """The indices whose tickets the worker has taken and not posted, in one batch or all."""
        held = []
        for pending, board, pieces, size in self._asked.values():
            if only in (None, pending):
                draw = pending.draw
                indices = list(draw.indices) if self._job.fetch.batched else [draw.indices]
                for number, entry in enumerate(board.entries(pieces)):
                    if entry.worker == worker.id and not entry.nbytes:
                        held += indices[number * size : (number + 1) * size]
        return held

    def _queue(self) -> TicketQueue:
        if self._tickets is None:
            self._tickets = TicketQueue()
        return self._tickets

    def _launch(self, workers: list[Worker]) -> None:
        super()._launch(workers)
        self.count = max(self.count, *(worker.id + 1 for worker in workers))
        self._starting.update(workers)
        read_end, reusable = self._queue().read_end, self._delivery.pool.reusable
        for worker in workers:
            self._tell(worker, -1, AddFile("tickets", 0), read_end.descriptor, read_end)
            for board in self._boards():
                self._tell(worker, -1, AddFile("board", board.id), board.descriptor, board)
            for number in self._slots:
                if file := reusable.get(number):
                    self._tell(worker, -1, AddFile("slot", number), file.slot.descriptor, file)
            self._tell(worker, self._notice, Resize(self.count))

    def _take_over(self, worker: Worker) -> None:
        """Nobody knows which tickets the dead worker held, so all batches are asked for anew."""
        abandoned = self._take_back()
        count = self.count
        self._launch([worker])
        if self.count != count:  # it was leaving
            self.count = count
            self._tell_all(Resize(count))
        for pending in abandoned:
            self.submit(pending)

    def _take_back(self) -> list[PendingBatch]:
        """Give up all unanswered batches, with their boards and slots: workers may be writing."""
        if not self._asked:
            return []
        self._queue().clear()
        abandoned, self._asked = [asked.pending for asked in self._asked.values()], {}
        for pending in abandoned:
            assert pending.grant is not None
            pending.grant.discard()
            self._slots.discard(pending.grant.slot.id)
            pending.grant = None
        self._keep_files()
        return abandoned

    def _boards(self) -> list[Board]:
        return [*self._free_boards, *(asked.board for asked in self._asked.values())]

    def _keep_files(self) -> None:
        self._slots &= self._delivery.pool.reusable.keys()
        self._tell_all(KeepFiles({board.id for board in self._boards()}, self._slots))

    def _tell_all(self, notice: Notice, descriptor: int | None = None, file: object = None) -> None:
        self._notice += 1
        for worker in self._by_descriptor.values():
            self._tell(worker, self._notice, notice, descriptor, file)

    def _tell(
        self,
        worker: Worker,
        number: int,
        notice: Notice,
        descriptor: int | None = None,
        file: object = None,
    ) -> None:
        """`file` keeps the descriptor open, for as long as the message waits to be sent."""
        self._send(worker, pickle.dumps((number, notice), 5), descriptor)
        if worker.process.channel.outbox:
            self._unsent_files.setdefault(worker, []).append(file)
        else:
            self._unsent_files.pop(worker, None)

    def _take_message(self, worker: Worker, message: bytearray) -> PendingBatch | None:
        report = Report._make(pickle.loads(message))
        if report.serial == READY:
            self._starting.discard(worker)
            return None
        if report.serial == LEAVING:
            self._unsent_files.pop(worker, None)
            worker.has_left = True
            return None
        reply = messages.decode_reply(report.reply)
        worker.note_layout(reply)  # also of a batch that was given up
        self.drew_globally |= report.drew_globally
        if (asked := self._asked.pop(report.serial, None)) is None:
            return None
        self._free_boards.append(asked.board)
        if reply.batch is not None:
            self.splitter.observe(reply.timing.fetch, max(asked.pending.draw.samples, 1), report)
        asked.pending.take_reply(reply, worker.layout)
        return asked.pending
