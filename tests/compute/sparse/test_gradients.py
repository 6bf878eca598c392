import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pinlane.compute import sparse

from .helpers import BETA_NOTICE, CSC, CSR, assert_valid, compressed, parts
from .test_ops import examples, matrix, scale, sizes

pytestmark = BETA_NOTICE
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.float16, torch.bfloat16]
DENSE = torch.tensor([[1.0, 0, 2], [0, 3, 0], [-1, 0, 0]])


def stored(tensor):
    *indices, values = parts(tensor.detach())
    ones = torch.ones(len(values))
    return torch.sparse_compressed_tensor(
        *indices, ones, tensor.shape, layout=tensor.layout, check_invariants=False
    ).to_dense()


@settings(examples, max_examples=80)
@given(data=st.data(), m=sizes, k=sizes, n=sizes, dtype=st.sampled_from(DTYPES))
@pytest.mark.parametrize("function", [sparse.add, sparse.addmm])
def test_gradients_equal_dense_ones_at_the_stored_entries(kernels, function, data, m, k, n, dtype):
    is_add = function is sparse.add
    shapes = [(m, n)] * 2 if is_add else [(m, n), (m, k), (k, n)]
    operands, dense = zip(*(matrix(data.draw, shape, dtype) for shape in shapes), strict=True)
    for tensor in operands + dense:
        tensor.requires_grad_()
    scales = {name: scale(data.draw, dtype) for name in ("alpha", "beta")[: len(shapes) - 1]}
    term = dense[1] if is_add else dense[1] @ dense[2]
    expected = scales.get("beta", 1) * dense[0] + scales["alpha"] * term
    result = function(*operands, **scales)
    assert_valid(result, operands[0].layout)
    torch.testing.assert_close(result.detach().to_dense(), expected.detach(), rtol=0, atol=0)

    _, dense_incoming = matrix(data.draw, (m, n), dtype)
    unsorted = compressed(dense_incoming, result.layout, reverse=True)
    incoming = data.draw(st.sampled_from([dense_incoming, dense_incoming.to_sparse(), unsorted]))
    ours = torch.autograd.grad(result, operands, incoming)
    theirs = torch.autograd.grad(expected, dense, dense_incoming)
    for operand, got, wanted in zip(operands, ours, theirs, strict=True):
        torch.testing.assert_close(got.to_dense(), wanted * stored(operand).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
def test_gradients_accumulate_through_chains_transposes_and_steps(kernels, layout, dtype):
    dense = DENSE.to(dtype, copy=True).requires_grad_()
    a = compressed(dense.detach(), layout).requires_grad_()
    for _ in range(2):
        sparse.addmm(a, sparse.add(a, a.t()), a).to_dense().sum().backward()
        (dense + (dense + dense.t()) @ dense).sum().backward()
    torch.testing.assert_close(a.grad.to_dense(), dense.grad * (DENSE != 0))


@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
def test_an_optimizer_trains_the_values_of_a_matrix(layout):
    target = compressed(DENSE, layout)
    *indices, values = parts(target)
    learned = torch.zeros_like(values, requires_grad=True)
    optimizer = torch.optim.SGD([learned], lr=0.5)
    a = torch.sparse_compressed_tensor(
        *indices, learned, (3, 3), layout=layout, check_invariants=True
    )
    sparse.add(a, target, alpha=-1).values().square().sum().backward()
    optimizer.step()
    torch.testing.assert_close(learned.detach(), values)


def test_a_result_that_cancels_still_passes_its_gradient():
    a = compressed(DENSE, CSR).requires_grad_()
    sparse.add(a, a.detach(), alpha=-1).to_dense().sum().backward()
    torch.testing.assert_close(a.grad.to_dense(), (DENSE != 0).float())


def test_a_real_operand_of_a_complex_sum_gets_a_real_gradient():
    a = compressed(DENSE, CSR).requires_grad_()
    sparse.add(compressed(DENSE * 1j, CSC), a, alpha=2 + 1j).to_dense().real.sum().backward()
    torch.testing.assert_close(a.grad.to_dense(), (DENSE != 0) * 2.0)


@pytest.mark.parametrize(("has_mkl", "layout"), [(True, CSR), (False, torch.sparse_coo)])
def test_gradients_are_csr_only_where_torch_can_add_them(monkeypatch, has_mkl, layout):
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: has_mkl)
    a = compressed(DENSE, CSR).requires_grad_()
    sparse.add(a, a.detach()).to_dense().sum().backward()
    assert a.grad.layout == layout
