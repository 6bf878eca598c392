"""A compressed matrix as three plain tensors, which every dtype and device can handle."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Matrix:
    """A CSR or CSC matrix as its three arrays."""

    by_rows: bool
    """True for CSR, false for CSC."""
    shape: tuple[int, int]
    offsets: Tensor
    indices: Tensor
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "Matrix":
        tensor = tensor.detach()
        shape = (tensor.shape[0], tensor.shape[1])
        if tensor.layout == torch.sparse_csr:
            return cls(True, shape, tensor.crow_indices(), tensor.col_indices(), tensor.values())
        return cls(False, shape, tensor.ccol_indices(), tensor.row_indices(), tensor.values())

    @classmethod
    def of_coalesced(cls, coo: Tensor) -> "Matrix":
        """The CSR form of a coalesced COO matrix."""
        rows, columns = coo.indices()
        steps = torch.arange(coo.shape[0] + 1, device=rows.device)
        offsets = torch.searchsorted(rows.contiguous(), steps)
        return cls(True, (coo.shape[0], coo.shape[1]), offsets, columns.contiguous(), coo.values())

    def to_tensor(self) -> Tensor:
        return torch.sparse_compressed_tensor(
            self.offsets,
            self.indices,
            self.values,
            self.shape,
            layout=torch.sparse_csr if self.by_rows else torch.sparse_csc,
            device=self.values.device,
            check_invariants=False,
        )

    def to_coo(self) -> Tensor:
        return torch.sparse_coo_tensor(
            torch.stack(self.coordinates()),
            self.values,
            self.shape,
            device=self.values.device,
            check_invariants=False,
        )

    def with_values(self, values: Tensor) -> "Matrix":
        return replace(self, values=values)

    def transposed(self) -> "Matrix":
        return replace(self, by_rows=not self.by_rows, shape=self.shape[::-1])

    def adjoint(self) -> "Matrix":
        return self.transposed().with_values(self.values.conj_physical())

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each stored entry."""
        major = torch.repeat_interleave(self.offsets.diff().long(), output_size=len(self.indices))
        minor = self.indices.long()
        return (major, minor) if self.by_rows else (minor, major)

    def at(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The values at these places, zero where none is stored. Our indices must be sorted."""
        if not len(self.values):
            return self.values.new_zeros(len(rows))
        row_step, column_step = (self.shape[1], 1) if self.by_rows else (1, self.shape[0])
        own_rows, own_columns = self.coordinates()
        stored = own_rows * row_step + own_columns * column_step
        wanted = rows * row_step + columns * column_step
        places = torch.searchsorted(stored, wanted).clamp_(max=len(stored) - 1)
        return self.values[places].masked_fill_(stored[places] != wanted, 0)

    def fault(self) -> str | None:
        """Describe any defect that would make a kernel read out of bounds, or return None."""
        major, minor = self.shape if self.by_rows else self.shape[::-1]
        count = self.indices.numel()
        if self.offsets.shape != (major + 1,):
            return f"it has {self.offsets.numel()} offsets where its shape needs {major + 1}"
        if self.indices.shape != self.values.shape:
            return f"it has {count} indices for {self.values.numel()} values"
        # Waking torch's threads for scans this short can take longer than the whole sum.
        offsets, indices = (x.numpy() if x.is_cpu else x for x in (self.offsets, self.indices))
        if offsets[0] != 0 or offsets[-1] != count or (offsets[1:] < offsets[:-1]).any():
            return f"its offsets do not rise from 0 to its {count} entries"
        if count and not _all_below(indices, minor):
            worst = int(indices.min() if indices.min() < 0 else indices.max())
            return f"it has the index {worst}, outside 0 to {minor - 1}"
        return None


def _all_below(indices: Any, limit: int) -> bool:
    """Whether all lie in `range(limit)`."""
    if isinstance(indices, Tensor) or limit > 2**31:
        return int(indices.min()) >= 0 and int(indices.max()) < limit
    # One pass: read as unsigned, a negative index is 2**31 or more.
    return int(indices.view(f"u{indices.itemsize}").max()) < limit
