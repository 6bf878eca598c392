"""Sums and products on a device, through torch's COO kernels: its CSR ones return bad indices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pinlane.compute.sparse.matrix import Matrix


def combine(c: Matrix, factors: Sequence[Matrix], alpha: complex) -> Matrix:
    """`c` plus `alpha` times the product of `factors`: sorted, without zeros, in `c`'s layout."""
    if not c.by_rows:
        flipped = [factor.transposed() for factor in reversed(factors)]
        return combine(c.transposed(), flipped, alpha).transposed()
    terms = [factor.to_coo().coalesce() for factor in factors]
    term = _product(*terms) if len(terms) == 2 else terms[0]
    total = _coalesced(
        torch.cat([torch.stack(c.coordinates()), term.indices()], dim=1),
        torch.cat([c.values, term.values() if alpha == 1 else term.values() * alpha]),
        c.shape,
    )
    kept = total.values() != 0
    return Matrix.of_coalesced(_coalesced(total.indices()[:, kept], total.values()[kept], c.shape))


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point() or a.is_complex():
        product: Tensor = torch.sparse.mm(a, b)
        return product.coalesce()
    # No vendor library multiplies integers: pair each entry of a with its row of b, then sum.
    rows, inner = a.indices()
    columns = b.indices()[1]
    offsets = Matrix.of_coalesced(b).offsets
    counts = offsets.diff()[inner]
    left = torch.repeat_interleave(counts)
    within_row = torch.arange(len(left), device=a.device) - (counts.cumsum(0) - counts)[left]
    right = offsets[inner][left] + within_row
    return _coalesced(
        torch.stack([rows[left], columns[right]]),
        a.values()[left] * b.values()[right],
        (a.shape[0], b.shape[1]),
    )


def _coalesced(indices: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=False
    ).coalesce()
