import pytest
import torch

CSR, CSC = torch.sparse_csr, torch.sparse_csc
BETA_NOTICE = pytest.mark.filterwarnings("ignore:Sparse CS. tensor support is in beta:UserWarning")


def compressed(dense, layout, stored=None, index_dtype=torch.int64, reverse=False):
    """`dense` with entries wherever `stored` says. `reverse` unsorts them, like torch's addmm."""
    stored = dense != 0 if stored is None else stored
    source, stored = (dense, stored) if layout == CSR else (dense.T, stored.T)
    major, minor = (stored.flip(1) if reverse else stored).nonzero().T
    minor = stored.shape[1] - 1 - minor if reverse else minor
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), stored.sum(1).cumsum(0)])
    indices = (
        part.to(index_dtype).clone(memory_format=torch.contiguous_format)
        for part in (offsets, minor)
    )
    return torch.sparse_compressed_tensor(
        *indices, source[major, minor], dense.shape, layout=layout, check_invariants=not reverse
    )


def parts(tensor):
    if tensor.layout == torch.sparse_coo:
        return tensor.indices(), tensor.values()
    if tensor.layout == CSR:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def assert_valid(tensor, layout):
    """torch's own check covers bounds, order, repeats, contiguity and index types."""
    assert tensor.layout == layout
    own = parts(tensor.detach())
    torch.sparse_compressed_tensor(*own, tensor.shape, layout=layout, check_invariants=True)
