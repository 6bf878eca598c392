"""What the trainer and a worker say to each other.

A request is a `WorkerEpoch`, which begins an epoch in a running worker, or the fields of a
`FetchBatch`. Those and the fields of a `Reply` travel as plain tuples, which pickle several times
faster than named ones.
"""

import io
import pickle
from typing import Any, NamedTuple

import torch

from pinlane.processes.exceptions import Failure

STARTED = -1
"""The serial number of a worker's first message."""
EPOCH_BEGUN = -2
"""The serial number of the answer to a `WorkerEpoch`."""


class FetchBatch(NamedTuple):
    """A request: make a batch in a slot."""

    serial: int
    indices: list[int] | bytes
    """From `pack_indices`."""
    seeds: tuple[int, ...]
    """The fields of `Seeds`."""
    slot: int
    slot_bytes: int
    brings_descriptor: bool
    live_slots: set[int] | None
    """The slots that the worker should keep, if some have been retired since the last request."""


class Reply(NamedTuple):
    """The answer to a request. With neither a batch nor a failure, the dataset has run out."""

    serial: int
    batch: tuple[Any, ...] | None = None
    """The fields of a `PackedBatch`."""
    timing: tuple[Any, ...] = ()
    """The fields of a `Timing`."""
    failure: Failure | None = None
    report: bytes | None = None
    """Where the worker stands in the dataset, from its `Reporter`."""
    skipped: list[tuple[int, Failure]] | None = None
    """The place and the error of each sample that the batch left out."""
    drew_globally: bool = False
    """Whether concurrent fetches have drawn from a global random generator."""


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
