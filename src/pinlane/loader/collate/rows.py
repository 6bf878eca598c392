"""Large samples go to their row of the batch as each is fetched, while still in cache."""

import ctypes
from typing import Any

import numpy as np
import torch

from pinlane.arrays import tensors
from pinlane.loader.collate.default import ARRAY_TYPES, LARGE_BYTES, Collator

Tree = dict[Any, "Tree | _Column"]
"""The keys and positions in a sample that lead to large leaves."""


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

    def store(self, leaf: Any) -> Any:
        """The leaf's row, filled. A leaf unlike the first stays as it is: collation then stacks
        rows and leaves anew, and promotes or fails as it always would.
        """
        kind, dtype, shape = self._signature
        if type(leaf) is not kind or not self._collator.fits(leaf):
            return leaf
        if leaf.dtype != dtype or leaf.shape != shape:
            return leaf
        row: Any = next(self._views)
        if self._is_array:
            np.copyto(row, leaf)
        elif leaf.is_contiguous() and not (leaf.is_conj() or leaf.is_neg()) and leaf.data_ptr():
            ctypes.memmove(row.data_ptr(), leaf.data_ptr(), row.nbytes)
        else:
            row.copy_(leaf)
        if not self._rows:
            self._collator.stacked[id(row)] = self._rows, self._batch
        self._rows.append(row)
        return row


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
