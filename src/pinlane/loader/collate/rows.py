"""Large samples go to their row of the batch as each is fetched, while still in cache.

torch copies the samples only after the last is fetched, and a dataset that reuses a buffer has
changed the earlier ones by then. So a sample whose memory lives on is copied at collation.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from pinlane.arrays import ndarrays, tensors
from pinlane.arrays.layout import Form
from pinlane.loader.collate.default import ARRAY_TYPES, LARGE_BYTES, Collator, StackedRows
from pinlane.memory.lease import address_of

Tree = dict[Any, "Tree | _Column"]
"""The keys and positions in a sample that lead to large leaves."""


class _Copied(NamedTuple):
    """A row that is filled, and where to find its sample again if that memory is still alive."""

    row: Any
    owner: weakref.ref[Any]
    offset: int
    strides: tuple[int, ...]


class _Column:
    """One large leaf of a batch, filled row by row."""

    def __init__(self, first: Any, count: int, collator: Collator) -> None:
        assert collator.allocate is not None
        self._is_array = type(first) in ARRAY_TYPES
        dtype = tensors.TORCH_DTYPES[first.dtype] if self._is_array else first.dtype
        self._batch = collator.allocate((count, *first.shape), dtype)
        self._views = iter(self._batch.numpy() if self._is_array else self._batch.unbind())
        self._signature = (type(first), first.dtype, first.shape)
        self._rows: list[Any] = []
        self._collator = collator
        self._copied: list[_Copied] = []
        self._waiting: list[tuple[Any, Any]] = []  # rows and their samples

    def store(self, leaf: Any) -> Any:
        """Return the leaf's row of the batch.

        A leaf unlike the first is returned as it is. Collation then stacks the rows and leaves
        anew, and promotes or fails as it always would.
        """
        kind, dtype, shape = self._signature
        if type(leaf) is not kind or not self._collator.fits(leaf):
            return leaf
        if leaf.dtype != dtype or leaf.shape != shape:
            return leaf
        row: Any = next(self._views)
        # If the dataset has kept the last sample, it probably keeps them all.
        if (self._copied and self._copied[-1].owner() is not None) or not self._watch(row, leaf):
            self._waiting.append((row, leaf))
        else:
            _fill(row, leaf)
        if not self._rows:
            self._collator.stacked[id(row)] = StackedRows(self._rows, self._batch, self._finish)
        self._rows.append(row)
        return row

    def _watch(self, row: Any, leaf: Any) -> bool:
        """Note what owns the leaf's memory. Returns False if that cannot be known."""
        if self._is_array:
            owner = ndarrays.storage_of(leaf)
            if type(owner) is bytes:  # it cannot change
                return True
            if not (isinstance(owner, np.ndarray) and owner.flags.owndata):
                return False
            offset = 0 if owner is leaf else address_of(leaf) - address_of(owner)
            self._copied.append(_Copied(row, weakref.ref(owner), offset, leaf.strides))
            return True
        storage = leaf.untyped_storage()
        if not storage.resizable() or leaf.is_conj() or leaf.is_neg():  # as after `from_numpy`
            return False
        offset = leaf.storage_offset() * leaf.itemsize
        self._copied.append(_Copied(row, weakref.ref(storage), offset, leaf.stride()))
        return True

    def _finish(self) -> None:
        """Fill each row whose sample may have changed since it was fetched."""
        for row, reference, offset, strides in self._copied:
            if (owner := reference()) is not None:
                form = Form(not self._is_array, row.dtype, tuple(row.shape), strides)
                if self._is_array:
                    _fill(row, ndarrays.view(owner.ravel("K"), offset, form))
                else:
                    _fill(row, tensors.view_of_storage(owner, offset, form))
        for row, leaf in self._waiting:
            _fill(row, leaf)
        self._copied.clear()
        self._waiting.clear()


def _fill(row: Any, leaf: Any) -> None:
    if isinstance(row, np.ndarray):
        np.copyto(row, leaf)
    elif tensors.is_plain(leaf):
        tensors.copy_plain(row, leaf)
    else:
        row.copy_(leaf)


def plan(sample: Any, count: int, collator: Collator) -> Tree | _Column | None:
    """Set aside a batch for each large leaf of the first sample."""
    kind = type(sample)
    if kind is torch.Tensor or kind in ARRAY_TYPES:
        large = (
            kind is not torch.Tensor or sample.layout is torch.strided
        ) and sample.nbytes >= LARGE_BYTES
        return _Column(sample, count, collator) if large and collator.fits(sample) else None
    if kind is not dict and kind is not tuple and kind is not list:
        return None
    children = sample.items() if kind is dict else enumerate(sample)
    tree = {key: node for key, child in children if (node := plan(child, count, collator))}
    return tree or None


def store(sample: Any, tree: Tree | _Column) -> Any:
    """A shallow copy of the sample, with its large leaves replaced by their rows."""
    if isinstance(tree, _Column):
        return tree.store(sample)
    kind = type(sample)
    if kind is dict:
        return sample | {key: store(sample[key], tree[key]) for key in tree if key in sample}
    if kind is tuple or kind is list:
        return kind(store(part, tree[at]) if at in tree else part for at, part in enumerate(sample))
    return sample
