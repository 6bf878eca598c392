"""Sums and products on the CPU. SciPy works on the tensors' own memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pinlane.compute.sparse.matrix import Matrix
from pinlane.errors import PinlaneError


def combine(c: Matrix, factors: Sequence[Matrix], alpha: complex) -> Matrix:
    """`c` plus `alpha` times the product of `factors`: sorted, without zeros, in `c`'s layout."""
    term = _as_array(factors[0])
    if len(factors) == 2:
        term = term @ _as_array(factors[1])
        # With both sides sorted, SciPy adds by a plain merge. A change of layout sorts by itself.
        if factors[0].by_rows == c.by_rows:
            term.sort_indices()
    if alpha != 1:
        term.data = (torch.from_numpy(term.data) * alpha).numpy()
    total = _as_array(c) + term
    if not _is_sorted(total.indptr, total.indices):
        total.sort_indices()
    parts = (torch.from_numpy(part) for part in (total.indptr, total.indices, total.data))
    # An empty NumPy array can have stride 0, which torch 2.11 takes for a gap.
    return Matrix(c.by_rows, c.shape, *(p if len(p) else p.new_empty(0) for p in parts))


def _is_sorted(offsets: Any, indices: Any) -> bool:
    """Whether each row's indices are sorted. SciPy's own check takes a tenth of a sum's time."""
    falls = np.zeros(len(indices) + 1, dtype=bool)
    np.less(indices[1:], indices[:-1], out=falls[1:-1])
    falls[offsets] = False  # a new row may start anywhere
    return not falls.any()


def _as_array(matrix: Matrix) -> Any:
    try:
        from scipy.sparse import csc_array, csr_array
    except ModuleNotFoundError as error:
        raise PinlaneError(
            "Sparse sums and products on the CPU need SciPy: pip install scipy"
        ) from error
    parts = (matrix.values, matrix.indices, matrix.offsets)
    arrays = tuple(part.contiguous().numpy(force=True) for part in parts)
    return (csr_array if matrix.by_rows else csc_array)(arrays, shape=matrix.shape)
