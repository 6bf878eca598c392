"""In the trainer: what a worker's reply says, and copies out of its slot."""

import ctypes
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pinlane.arrays import leaves
from pinlane.arrays.layout import ALIGNMENT_BYTES
from pinlane.arrays.placing import Placed, Request
from pinlane.loader.packing import Piece
from pinlane.memory.lease import address_of
from pinlane.system.sizes import KIB
from pinlane.transport.slots import Grant

_TINY_BATCH_BYTES = 16 * KIB
_SMALL_LEAF_BYTES = 64 * KIB


class Layout:
    """The regions of a batch, split into those viewed in the slot and those copied out of it.

    A label that the user keeps must not hold an image's slot, and a tiny batch is not worth one.
    """

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.arrays = sum(len(piece[3]) for piece in pieces)
        self.nbytes = sum(piece[1] for piece in pieces)
        self.large: list[Piece] = []
        self.small: list[Piece] = []
        allowance = self.nbytes if self.nbytes <= _TINY_BATCH_BYTES else self.nbytes // 16
        for piece in sorted(pieces, key=lambda piece: piece[1]):
            allowance -= piece[1]
            small = allowance >= 0 and piece[1] <= _SMALL_LEAF_BYTES
            (self.small if small else self.large).append(piece)
        # Among many leaves of one size, none is a label.
        while self.small and self.large and self.small[-1][1] * 4 > self.large[-1][1]:
            self.large.insert(0, self.small.pop())


@dataclass(slots=True)
class Parcel:
    """A batch that is still in its slot."""

    grant: Grant
    used: int
    body: bytes | tuple[int, int]
    layout: Layout
    pins_itself: bool

    def payload(self) -> bytes:
        if isinstance(self.body, bytes):
            return self.body
        (offset, nbytes), chunks = self.body, []
        while nbytes and (chunk := os.pread(self.grant.slot.descriptor, nbytes, offset)):
            chunks.append(chunk)
            offset, nbytes = offset + len(chunk), nbytes - len(chunk)
        return b"".join(chunks)


def place_on_heap(requests: Sequence[Request]) -> list[Placed]:
    placed = []
    for nbytes, members in requests:
        buffer = np.empty(nbytes + 2 * ALIGNMENT_BYTES, np.uint8)
        address = address_of(buffer)
        offset = -address % ALIGNMENT_BYTES  # as torch aligns: some kernels' rounding depends on it
        placed.append((address + offset, leaves.views(buffer, offset, nbytes, members)))
    return placed


def copy_out(grant: Grant, pieces: list[Piece], placed: list[Placed]) -> None:
    """Its arguments keep both sides alive, so it may outlast the iterator that began it."""
    base = grant.slot.address
    for (offset, nbytes, _, _), (address, _) in zip(pieces, placed, strict=True):
        ctypes.memmove(address, base + offset, nbytes)


_not_forking = threading.Lock()
os.register_at_fork(
    before=_not_forking.acquire,
    after_in_parent=_not_forking.release,
    after_in_child=_not_forking.release,
)


def copy_out_on_thread(*arguments: Any) -> None:
    with _not_forking:
        copy_out(*arguments)
