"""`default_collate` for samples that hold sparse tensors."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pinlane.system import torch_private


def collate(samples: Sequence[Any], *, layout: torch.layout = torch.sparse_coo) -> Any:
    """Batch samples as `default_collate` does, sparse tensors and SciPy arrays included.

    Sparse leaves of any layout are stacked along a new first dimension into a coalesced COO
    tensor, the only layout in which samples may differ in their number of entries.

    Args:
        samples: Samples of one structure.
        layout: With CSR or CSC, vectors and single-row matrices become the rows of one matrix.

    Returns:
        The batch, with the samples' structure.

    Raises:
        ValueError: Sparse samples differ in shape, are invalid, or do not suit `layout`.

    Example:
        >>> loader = pinlane.DataLoader(dataset, 32, collate_fn=sparse.collate)
    """
    if layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise ValueError(
            f"layout must be torch.sparse_coo, torch.sparse_csr or torch.sparse_csc, not {layout}."
        )
    if not len(samples):
        raise ValueError("collate needs at least one sample.")
    stack = functools.partial(_stack, layout=layout)
    functions = {**torch_private.default_collate_fn_map, Tensor: stack}
    # A sample can only hold a SciPy array if something has imported SciPy.
    if scipy_sparse := sys.modules.get("scipy.sparse"):
        functions[scipy_sparse.sparray, scipy_sparse.spmatrix] = stack
    return torch_private.collate(samples, collate_fn_map=functions)


def _is_sparse(leaf: Any) -> bool:
    return leaf.layout != torch.strided if isinstance(leaf, Tensor) else hasattr(leaf, "tocoo")


def _stack(leaves: Sequence[Any], *, collate_fn_map: Any, layout: torch.layout) -> Any:
    """Collate one leaf of each sample, sparse or dense."""
    sparse = [_is_sparse(leaf) for leaf in leaves]
    if not any(sparse):
        return torch_private.default_collate_fn_map[Tensor](leaves, collate_fn_map=collate_fn_map)
    if not all(sparse):
        raise ValueError(
            f"Sample {sparse.index(True)} is sparse where sample {sparse.index(False)} is not. "
            "Make the dataset return one kind, with to_sparse() or to_dense()."
        )
    parts = [_as_coo(leaf) for leaf in leaves]
    first = parts[0]
    for i, part in enumerate(parts):
        if (part.shape, part.dense_dim()) != (first.shape, first.dense_dim()):
            raise ValueError(
                f"Sparse samples need one shape, but sample 0 is {_describe(first)} and sample {i} "
                f"is {_describe(part)}. Give each an explicit size when you build it."
            )
    as_matrix = layout != torch.sparse_coo
    if as_matrix and (first.dense_dim() or not first.ndim or first.shape[:-1] not in ((), (1,))):
        raise ValueError(
            f"A {layout} batch has one row for each sample, so samples must be vectors or single "
            f"rows, not {_describe(first)}. Leave layout out to get a COO batch."
        )
    return _join(parts, as_matrix).to_sparse(layout=layout)


def _join(parts: list[Tensor], as_matrix: bool) -> Tensor:
    """Stack coalesced COO samples into one checked COO tensor."""
    first = parts[0]
    values = [part.values() for part in parts]
    counts = torch.tensor([len(part) for part in values], device=first.device)
    indices = torch.cat([part.indices() for part in parts], dim=1)
    indices = indices[-1:] if as_matrix else indices
    indices = torch.cat([torch.repeat_interleave(counts)[None], indices])
    joined = torch.cat(values)
    shape = (len(parts), *(first.shape[-1:] if as_matrix else first.shape))
    try:
        # A sample with an index outside its shape would otherwise crash whatever uses the batch.
        return torch.sparse_coo_tensor(
            indices, joined, shape, device=first.device, is_coalesced=True, check_invariants=True
        )
    except RuntimeError as error:
        raise ValueError(
            f"A sample is not a valid sparse tensor of shape {tuple(first.shape)}. In the batch, "
            f"{error}. Build the samples with check_invariants=True to find it."
        ) from error


def _as_coo(leaf: Any) -> Tensor:
    """A sparse tensor or SciPy array as a coalesced COO tensor."""
    if isinstance(leaf, Tensor):
        if leaf.is_sparse:
            return leaf.coalesce()
        # Conversion marks its result as coalesced even if the source's indices were unsorted.
        converted = leaf.to_sparse_coo().coalesce()
        indices = converted.indices()
        values = converted.values()
    else:
        coo = leaf.tocoo()
        indices = torch.from_numpy(np.stack(coo.coords).astype(np.int64))
        values = torch.from_numpy(coo.data.copy())
    return torch.sparse_coo_tensor(
        indices, values, leaf.shape, device=values.device, check_invariants=False
    ).coalesce()


def _describe(part: Tensor) -> str:
    dense = f" with {part.dense_dim()} dense dimensions" if part.dense_dim() else ""
    return f"{tuple(part.shape)}{dense}"
