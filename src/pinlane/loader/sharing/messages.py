"""What the trainer and workers that share batches say to each other."""

from typing import Literal, NamedTuple

from pinlane.loader.worker.messages import BeginEpoch


class AddFile(NamedTuple):
    """A notice that brings a descriptor."""

    kind: Literal["tickets", "board", "slot"]
    id: int


class KeepFiles(NamedTuple):
    """A notice: close all other boards and slots, and drop any work on their batches."""

    boards: set[int]
    slots: set[int]


class Resize(NamedTuple):
    """A notice: workers with an id from `count` up are to finish their pieces and leave."""

    count: int  # type: ignore[assignment]


Notice = AddFile | KeepFiles | Resize | BeginEpoch
"""A message to all workers. Each travels with its number, which tickets refer to."""


class Request(NamedTuple):
    """What a board asks for."""

    indices: list[int] | bytes
    """From `pack_indices`."""
    seeds: tuple[int, ...]
    """The fields of `Seeds`."""
    slot: int
    slot_bytes: int
    pieces: int
    piece_size: int


READY, LEAVING = -1, -2


class Report(NamedTuple):
    """A worker's message: a batch is finished, or else the worker is `READY` or `LEAVING`."""

    serial: int
    reply: bytes = b""
    """From `encode_reply`."""
    overhead: float = 0.0
    """CPU seconds per sample that this worker has lately spent on passing pieces on."""
    fetched_again: bool = False
    """Whether a piece could not be passed on, so that batches should no longer be split."""
    drew_globally: bool = False
    """Whether concurrent fetches have drawn from a global generator."""
