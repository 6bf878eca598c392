import functools
from collections import namedtuple

import pytest
import scipy.sparse
import torch
from torch.utils.data import default_collate

import pinlane
from pinlane.compute import sparse

from .helpers import BETA_NOTICE, CSC, CSR, assert_valid, compressed, parts

pytestmark = BETA_NOTICE
COO = torch.sparse_coo
Pair = namedtuple("Pair", "features label")
FORMS = {
    "coo": lambda dense: dense.to_sparse_coo(),
    "uncoalesced": lambda dense: (dense / 2).to_sparse_coo() + (dense / 2).T.to_sparse_coo().t(),
    "csr": lambda dense: compressed(dense, CSR, index_dtype=torch.int32),
    "unsorted csr": lambda dense: compressed(dense, CSR, reverse=True),
    "csc": lambda dense: compressed(dense, CSC),
    "scipy array": lambda dense: scipy.sparse.csc_array(dense.numpy()),
    "scipy matrix": lambda dense: scipy.sparse.csr_matrix(dense.numpy()),
}


def samples(*shape):
    """Dense samples with different numbers of entries; the second has none."""
    generator = torch.Generator().manual_seed(0)
    dense = torch.randn(shape, generator=generator) * (torch.rand(shape, generator=generator) < 0.4)
    dense[1] = 0
    return dense


@pytest.mark.parametrize("form", FORMS)
def test_matrices_stack_into_a_sorted_coo_batch(form):
    dense = samples(5, 3, 4)
    batch = sparse.collate([FORMS[form](sample) for sample in dense])
    assert batch.is_coalesced()
    torch.testing.assert_close(parts(batch), parts(dense.to_sparse_coo()))


@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
@pytest.mark.parametrize("shape", [(5, 7), (5, 1, 7)])
def test_vectors_and_rows_become_the_rows_of_a_matrix(shape, layout):
    dense = samples(*shape)
    batch = sparse.collate([sample.to_sparse_coo() for sample in dense], layout=layout)
    assert_valid(batch, layout)
    torch.testing.assert_close(batch.to_dense(), dense.reshape(5, 7))


def test_rows_of_a_scipy_array_make_a_batch():
    dense = samples(5, 7)
    table = scipy.sparse.csr_array(dense.numpy())
    batch = sparse.collate([table[[i]] for i in range(5)], layout=CSR)
    torch.testing.assert_close(batch.to_dense(), dense)


def test_dense_dimensions_are_kept():
    dense = samples(4, 3, 2)
    batch = sparse.collate([sample.to_sparse(1) for sample in dense])
    assert batch.dense_dim() == 1
    torch.testing.assert_close(batch.to_dense(), dense)


def test_everything_else_is_batched_as_torch_does():
    dense = samples(3, 4)

    def nested(convert):
        return [
            {"pair": Pair(convert(row), i), "name": f"n{i}", "more": [row, row.numpy(), 0.5]}
            for i, row in enumerate(dense)
        ]

    ours, theirs = (
        sparse.collate(nested(torch.Tensor.to_sparse)),
        default_collate(nested(torch.clone)),
    )
    assert ours.pop("name") == theirs.pop("name")
    assert isinstance(ours["pair"], Pair)
    assert ours["pair"].features.is_sparse
    torch.testing.assert_close(ours, theirs, check_layout=False)


def vector(size):
    return torch.ones(size).to_sparse()


def outside():
    return torch.sparse_coo_tensor([[5]], [1.0], (3,), check_invariants=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sparse.collate([]), "at least one"),
        (lambda: sparse.collate([vector(3), vector(4)]), r"\(3,\) and sample 1 is \(4,\)"),
        (lambda: sparse.collate([torch.ones(3), vector(3)]), "1 is sparse where sample 0 is not"),
        (lambda: sparse.collate([vector((2, 3))], layout=CSR), "vectors or single rows"),
        (lambda: sparse.collate([vector(3)], layout=torch.strided), "layout must be"),
        (lambda: sparse.collate([vector(3), outside()]), "not a valid sparse tensor.*index 5"),
    ],
)
def test_bad_samples_get_a_clear_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("layout", [COO, CSR, CSC], ids=str)
def test_batches_reach_the_trainer_pinned(layout, workers):
    dense = samples(21, 300)
    dense[4:8] = 0  # a batch without a single entry
    dataset = [{"x": row.to_sparse(), "y": i} for i, row in enumerate(dense)]
    collate = functools.partial(sparse.collate, layout=layout)
    options = {"num_workers": workers, "collate_fn": collate, "pin_memory": True}
    with pinlane.use_accelerator("host"), pinlane.DataLoader(dataset, 4, **options) as loader:
        batches = list(loader)
        for batch, expected in zip(batches, dense.split(4), strict=True):
            assert pinlane.is_pinned(batch)
            assert all(pinlane.is_pinned(part) for part in parts(batch["x"]) if part.numel())
            torch.testing.assert_close(batch["x"], expected.to_sparse(layout=layout))
    assert torch.cat([batch["y"] for batch in batches]).tolist() == list(range(21))
