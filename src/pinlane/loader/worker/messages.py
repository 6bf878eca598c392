"""What the trainer and a worker say to each other.

Records travel as plain tuples, which pickle several times faster than named ones.
"""

import io
import pickle
from typing import Any, NamedTuple

import torch

from pinlane.loader.delivery.batch_format import PackedBatch
from pinlane.loader.resume.epoch import WorkerEpoch
from pinlane.loader.stats import Timing
from pinlane.processes.exceptions import Failure


class BeginEpoch(WorkerEpoch):
    """A request: begin an epoch in a persistent worker."""


class FetchBatch(NamedTuple):
    """A request: make a batch in a slot."""

    indices: list[int] | bytes
    """From `pack_indices`."""
    seeds: tuple[int, ...]
    """The fields of `Seeds`."""
    slot: int
    slot_bytes: int
    brings_descriptor: bool
    live_slots: set[int] | None
    """The slots that the worker should keep, if some have been retired since the last request."""


Request = BeginEpoch | FetchBatch
_REQUESTS: tuple[type[Request], ...] = (FetchBatch, BeginEpoch)


class Reply(NamedTuple):
    """The answer to a request. That to `FetchBatch` has a batch, has a failure or says `ended`."""

    batch: PackedBatch | None = None
    failure: Failure | None = None
    ended: bool = False
    """Whether the worker's iterable dataset has run out."""
    dataset_state: bytes | None = None
    skipped: list[tuple[int, Failure]] | None = None
    """The place and the error of each sample that the batch left out."""
    timing: Timing = Timing()


def encode_request(request: Request) -> bytes:
    return pickle.dumps((_REQUESTS.index(type(request)), *request), 5)


def decode_request(message: bytearray) -> Request:
    kind, *fields = pickle.loads(message)
    request: Request = _REQUESTS[kind](*fields)
    return request


def encode_reply(reply: Reply) -> bytes:
    return pickle.dumps((reply.batch and tuple(reply.batch), tuple(reply.timing), *reply[1:5]), 5)


def decode_reply(message: bytes | bytearray) -> Reply:
    batch, timing, *rest = pickle.loads(message)
    return Reply._make((batch and PackedBatch._make(batch), *rest, Timing._make(timing)))


def pack_indices(indices: Any) -> list[int] | bytes:
    """Other keys than integers are pickled apart, so that one that fails spoils only its batch."""
    if type(indices) is list and _ONLY_INTEGERS.issuperset(map(type, indices)):
        return indices
    file = io.BytesIO()
    _IndexPickler(file, 5).dump(indices)
    return file.getvalue()


def unpack_indices(packed: list[int] | bytes) -> Any:
    return packed if isinstance(packed, list) else pickle.loads(packed)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """A tensor of indices is often a slice of a whole permutation, which pickle would send."""
    try:
        return torch.from_numpy, (tensor.cpu().numpy().copy(),)
    except (TypeError, RuntimeError):  # NumPy has no such dtype or layout, or gradients
        return tensor.detach().clone().requires_grad_(tensor.requires_grad).__reduce_ex__(5)


class _IndexPickler(pickle.Pickler):
    """Pickles only a tensor's own items."""

    dispatch_table = {torch.Tensor: _reduce_tensor}  # noqa: RUF012


_ONLY_INTEGERS = frozenset({int})
