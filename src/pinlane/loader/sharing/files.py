"""What the trainer and all workers have open together: a queue of tickets, and a board per batch.

A batch is cut into pieces of consecutive samples, with one ticket for each. Whoever takes a ticket
fetches the piece and posts it on the batch's board, and whoever posts the last one collates.
A killed worker leaves nothing locked: pipes need no lock, and the kernel drops those of files.
"""

import contextlib
import itertools
import os
import select
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pinlane.memory.lease import Bytes
from pinlane.system import descriptors, forks
from pinlane.system.finalizers import Finalizer
from pinlane.system.mappings import PAGE_BYTES, Mapping, shared_file
from pinlane.system.sizes import round_up
from pinlane.system.weak_set import ThreadSafeWeakSet

_TICKET = struct.Struct("<QQII8x")  # a power of two in size, so that no write to a pipe cuts one
_HEADER = struct.Struct("<QII")  # the first free byte, pieces posted, the request's size
_ENTRY = struct.Struct("<qQQ")
_ALIGNMENT = 64
_board_ids = itertools.count()


class Ticket(NamedTuple):
    """The right to fetch one piece."""

    serial: int
    """The batch's number, which is never used again."""
    notice: int
    """The last message to all workers that its taker must have read."""
    board: int
    piece: int


class Entry(NamedTuple):
    """A board's record of one piece."""

    worker: int = -1
    """Who has taken its ticket."""
    offset: int = 0
    nbytes: int = 0
    """Zero until it has been posted."""


class OpenFile(Finalizer):
    """A descriptor that is closed when this object dies, and in every forked child."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(os.close, descriptor)
        self.descriptor = descriptor
        _open_files.add(self)


class TicketQueue:
    """The trainer's ends of the pipe that all workers read tickets from."""

    def __init__(self) -> None:
        descriptors.reserve_standard()
        self.read_end, self._write_end = map(OpenFile, os.pipe())
        os.set_blocking(self.read_end.descriptor, False)
        os.set_blocking(self._write_end.descriptor, False)
        self._backlog = bytearray()
        self._poll = select.poll()
        self._poll.register(self.read_end.descriptor, select.POLLIN)

    def put(self, serial: int, notice: int, board: int, pieces: int) -> None:
        """Queue a ticket for each piece of a batch."""
        self._backlog += b"".join([_TICKET.pack(serial, notice, board, n) for n in range(pieces)])
        self.flush()

    def flush(self) -> bool:
        """Write as much as the pipe takes. Returns whether any ticket is left over."""
        while self._backlog:
            try:
                written = os.write(self._write_end.descriptor, self._backlog[: select.PIPE_BUF])
            except BlockingIOError:
                return True
            del self._backlog[:written]
        return False

    def is_empty(self) -> bool:
        return not (self._backlog or self._poll.poll(0))

    def clear(self) -> None:
        """Take back every ticket that no worker has taken."""
        self._backlog.clear()
        with contextlib.suppress(BlockingIOError):
            while os.read(self.read_end.descriptor, 1 << 16):
                pass


def take_ticket(descriptor: int) -> Ticket | None:
    """In a worker: the oldest ticket, if there is one. Raises EOFError if none will ever come."""
    try:
        data = os.read(descriptor, _TICKET.size)
    except BlockingIOError:
        return None
    if not data:
        raise EOFError
    return Ticket._make(_TICKET.unpack(data))


class Board(OpenFile):
    """A shared file: a header, the batch's request, an entry for each piece, and posted pieces."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Without a descriptor, the trainer makes a new board."""
        super().__init__(shared_file() if descriptor is None else descriptor)
        self.id = next(_board_ids)
        self._entries_at = 0
        self._mapping: Mapping | None = None

    def write_request(self, request: bytes, pieces: int) -> None:
        """In the trainer: begin another batch."""
        self._entries_at = _HEADER.size + len(request)
        entries = _ENTRY.pack(*Entry()) * pieces
        header = _HEADER.pack(
            round_up(self._entries_at + len(entries), _ALIGNMENT), 0, len(request)
        )
        self._write(header + request + entries, 0)

    def read_request(self) -> bytes:
        data = os.pread(self.descriptor, PAGE_BYTES, 0)
        self._entries_at = _HEADER.size + _HEADER.unpack_from(data)[2]
        if self._entries_at > len(data):
            data = self._read(self._entries_at, 0).tobytes()
        return data[_HEADER.size : self._entries_at]

    def entries(self, pieces: int) -> list[Entry]:
        data = os.pread(self.descriptor, pieces * _ENTRY.size, self._entries_at)
        return list(map(Entry._make, _ENTRY.iter_unpack(data)))

    def set_entry(self, piece: int, entry: Entry) -> None:
        self._write(_ENTRY.pack(*entry), self._entries_at + piece * _ENTRY.size)

    def posted(self) -> int:
        """How many pieces have been posted."""
        count: int = _HEADER.unpack(os.pread(self.descriptor, _HEADER.size, 0))[1]
        return count

    def post(self, piece: int, worker: int, parts: Sequence[Any]) -> int:
        """Store a piece's parts, which are flat bytes. Returns how many pieces are now posted."""
        sizes = struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
        first = sizes.ljust(round_up(len(sizes), _ALIGNMENT), b"\0") + parts[0]
        os.lockf(self.descriptor, os.F_LOCK, 0)
        try:
            start, posted, size = _HEADER.unpack(os.pread(self.descriptor, _HEADER.size, 0))
            end = start
            for part in (first, *parts[1:]):
                end = round_up(end, _ALIGNMENT)
                self._write(part, end)
                end += len(part)
            self.set_entry(piece, Entry(worker, start, end - start))
            self._write(_HEADER.pack(round_up(end, _ALIGNMENT), posted + 1, size), 0)
        finally:
            os.lockf(self.descriptor, os.F_ULOCK, 0)
        return int(posted) + 1

    def parts(self, entries: Sequence[Entry], copy: bool) -> list[list[Bytes]]:
        """The parts of these pieces. Without `copy`, they change when the board is used again."""
        if copy:
            return [_split(self._read(entry.nbytes, entry.offset)) for entry in entries]
        end = max((entry.offset + entry.nbytes for entry in entries), default=1)
        if self._mapping is None or self._mapping.nbytes < end:
            self._mapping = Mapping(round_up(end, PAGE_BYTES), self.descriptor)
        data = np.asarray(self._mapping)
        return [_split(data[entry.offset : entry.offset + entry.nbytes]) for entry in entries]

    def _write(self, data: Any, offset: int) -> None:
        written = os.pwrite(self.descriptor, data, offset)
        if written < len(data):  # as at 2 GiB
            self._write(memoryview(data)[written:], offset + written)

    def _read(self, nbytes: int, offset: int) -> Bytes:
        data, at = np.empty(nbytes, np.uint8), 0
        while at < nbytes:
            if not (count := os.preadv(self.descriptor, [data[at:].data], offset + at)):
                raise OSError("A shared batch's file is shorter than its own record says.")
            at += count
        return data


def _split(data: Bytes) -> list[Bytes]:
    """The parts that `post` was given."""
    (count,) = struct.unpack_from("<Q", data.data)
    parts, start = [], round_up(8 * (count + 1), _ALIGNMENT)
    for size in struct.unpack_from(f"<{count}Q", data.data, 8):
        parts.append(data[start : start + size])
        start += round_up(size, _ALIGNMENT)
    return parts


_open_files = ThreadSafeWeakSet[OpenFile]()


@forks.in_child
def _abandon() -> None:
    """A child that kept these open would keep their memory alive."""
    for file in _open_files:
        os.close(file.descriptor)
        del file.__del__
    _open_files.clear()
