import gc
import itertools
import sys

import numpy as np
import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pinlane.compute import sparse
from pinlane.errors import PinlaneError

from .helpers import BETA_NOTICE, CSC, CSR, assert_valid, compressed, parts

pytestmark = BETA_NOTICE
examples = settings(
    max_examples=100, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128, torch.float16]
DTYPES += [torch.bfloat16, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
LAYOUTS = list(itertools.product([CSR, CSC], repeat=3))
sizes = st.integers(0, 6)


def matrix(draw, shape, dtype):
    """Small whole numbers, so that every type computes exactly, and their dense form."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    stored = torch.rand(shape, generator=generator) < draw(st.sampled_from([0, 0.2, 0.6, 1]))
    real, imaginary = torch.randint(-2, 3, (2, *shape), generator=generator) * stored
    dense = (real + 1j * imaginary if dtype.is_complex else real).to(dtype)
    index_dtype = draw(st.sampled_from([torch.int64, torch.int32]))
    layout = draw(st.sampled_from([CSR, CSC]))
    return compressed(dense, layout, stored, index_dtype, draw(st.booleans())), dense


def scale(draw, dtype):
    fractions = [0.5] * (dtype.is_floating_point or dtype.is_complex) + [1 - 2j] * dtype.is_complex
    return draw(st.sampled_from([1, 0, 2, -1, *fractions]))


def check(function, operands, expected, **scales):
    before = [[part.clone() for part in parts(operand)] for operand in operands]
    result = function(*operands, **scales)
    assert_valid(result, operands[0].layout)
    assert parts(result)[0].dtype == parts(operands[0])[0].dtype
    torch.testing.assert_close(result.to_dense(), expected, rtol=0, atol=0)
    for part in parts(result):
        part.fill_(1)  # would show in an operand that shared its memory
    torch.testing.assert_close(
        [list(parts(operand)) for operand in operands], before, equal_nan=True
    )


@examples
@given(data=st.data(), shape=st.tuples(sizes, sizes), dtype=st.sampled_from(DTYPES))
def test_add_equals_dense(kernels, data, shape, dtype):
    operands, (a, b) = zip(*(matrix(data.draw, shape, dtype) for _ in range(2)), strict=True)
    alpha = scale(data.draw, dtype)
    check(sparse.add, operands, a + alpha * b, alpha=alpha)


@examples
@given(data=st.data(), m=sizes, k=sizes, n=sizes, dtype=st.sampled_from(DTYPES))
def test_addmm_equals_dense(kernels, data, m, k, n, dtype):
    pairs = (matrix(data.draw, shape, dtype) for shape in ((m, n), (m, k), (k, n)))
    operands, (c, a, b) = zip(*pairs, strict=True)
    beta, alpha = scale(data.draw, dtype), scale(data.draw, dtype)
    check(sparse.addmm, operands, beta * c + alpha * (a @ b), beta=beta, alpha=alpha)


def random(rows, columns, density=0.1):
    return torch.randn(rows, columns) * (torch.rand(rows, columns) < density)


@pytest.mark.parametrize("layouts", LAYOUTS, ids=str)
def test_a_product_is_fit_for_torchs_next_operator(kernels, layouts):
    c, a, b = dense = random(40, 50), random(40, 60), random(60, 50)
    result = sparse.addmm(*map(compressed, dense, layouts))
    assert_valid(result, layouts[0])
    result = result.to_sparse_csr()
    # torch's unsorted product makes this multiplication silently wrong.
    torch.testing.assert_close((result * c.to_sparse_csr()).to_dense(), (c + a @ b) * c)


def test_mixed_types_promote_as_dense_ones_do(kernels):
    a, b = torch.tensor([[1, 0], [0, 3]]), torch.tensor([[0.5, 0], [2, 0]]).half()
    check(sparse.add, [compressed(a, CSR), compressed(b, CSC)], a + b)


def test_large_integers_are_exact(kernels):
    a = torch.tensor([[2**31 + 1]])
    check(sparse.addmm, [compressed(a, CSR)] * 3, a + a @ a)


def test_half_types_are_rounded_once(kernels):
    a = torch.ones(1, 300, dtype=torch.bfloat16)  # a bfloat16 running sum stops at 256
    c = torch.zeros(1, 1, dtype=torch.bfloat16)
    check(sparse.addmm, [compressed(x, CSR) for x in (c, a, a.T)], c + 300)


def test_beta_zero_ignores_nan(kernels):
    c, eye = torch.full((2, 2), torch.nan), torch.eye(2)
    check(sparse.addmm, [compressed(x, CSR) for x in (c, eye, eye)], eye, beta=0)


def test_entries_that_cancel_are_dropped(kernels):
    eye = compressed(torch.eye(3), CSR)
    assert sparse.add(eye, eye, alpha=-1).values().numel() == 0


def test_numpy_scalars_are_scales():
    eye = torch.eye(2)
    check(sparse.add, [compressed(eye, CSR)] * 2, eye * 1.5, alpha=np.float64(0.5))


@pytest.mark.parametrize("requires_grad", [False, pytest.param(True, marks=pytest.mark.full)])
def test_repeated_calls_leak_nothing(requires_grad):
    a = compressed(random(400, 400, 0.05), CSR).requires_grad_(requires_grad)

    def resident_after(calls):
        for _ in range(calls):
            result = sparse.add(sparse.addmm(a, a, a), a)
        assert result.values().nbytes + result.col_indices().nbytes > 2**20
        return psutil.Process().memory_info().rss

    gc.disable()  # a cycle that waits for the collector counts as a leak
    try:
        warm = resident_after(5)
        assert resident_after(40) - warm < 20 * 2**20
    finally:
        gc.enable()


def eye(size=2, dtype=torch.float32):
    return torch.eye(size, dtype=dtype).to_sparse_csr()


def broken(offsets, indices, dtype=torch.int64):
    offsets, indices = torch.tensor(offsets, dtype=dtype), torch.tensor(indices, dtype=dtype)
    return torch.sparse_csr_tensor(offsets, indices, torch.ones(2), (2, 2), check_invariants=False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sparse.add(eye(), eye(3)), ValueError, "a is 2x2 and b is 3x3"),
        (lambda: sparse.addmm(eye(), eye(), eye(3)), ValueError, r"a \(2x2\) by b \(3x3\)"),
        (lambda: sparse.addmm(eye(3), eye(), eye()), ValueError, "2x2, but it is 3x3"),
        (lambda: sparse.add(eye(), torch.eye(2)), TypeError, r"strided.*b.to_sparse_csr\(\)"),
        (lambda: sparse.add(eye().to_sparse_coo(), eye()), TypeError, "a has the layout .*coo"),
        (lambda: sparse.add(eye().to_sparse_bsr((1, 1)), eye()), TypeError, "layout .*bsr"),
        (lambda: sparse.add(eye(), np.eye(2)), TypeError, "b is a ndarray"),
        (lambda: sparse.add(torch.ones(2, 2, 2).to_sparse_csr(), eye()), ValueError, "batch"),
        (lambda: sparse.add(eye(), eye(2, torch.bool)), TypeError, "b is torch.bool"),
        (lambda: sparse.add(*[eye(2, torch.int32)] * 2, alpha=0.5), TypeError, "an integer"),
        (lambda: sparse.addmm(*[eye()] * 3, beta=1j), TypeError, "beta must be a real number"),
        (lambda: sparse.add(eye(), broken([0, 1, 2], [0, 2])), ValueError, "index 2, outside"),
        (lambda: sparse.add(eye(), broken([0, 1, 2], [-1, 0])), ValueError, "index -1"),
        (lambda: sparse.add(eye(), broken([0, 1, 2], [-1, 0], torch.int32)), ValueError, "-1"),
        (lambda: sparse.add(eye(), broken([0, 3, 2], [0, 1])), ValueError, "do not rise"),
        (lambda: sparse.add(eye(), broken([0, 2], [0, 1])), ValueError, "2 offsets"),
        (lambda: sparse.add(eye(), broken([0, 1, 1], [0])), ValueError, "1 indices for 2"),
        (lambda: sparse.add(eye(), eye().to("meta")), ValueError, "a is on cpu, b is on meta"),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse BSR tensor support is in beta")
def test_bad_arguments_get_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_without_scipy_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    with pytest.raises(PinlaneError, match="pip install scipy"):
        sparse.add(eye(), eye())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layouts", LAYOUTS, ids=str)
def test_addmm_on_a_real_device(layouts, dtype):
    c, a, b = dense = [(random(9, 9, 0.3) != 0).to(dtype) for _ in layouts]
    device = torch.accelerator.current_accelerator()
    result = sparse.addmm(*(matrix.to(device) for matrix in map(compressed, dense, layouts)))
    assert result.device.type == device.type
    assert_valid(result.cpu(), layouts[0])
    torch.testing.assert_close(result.cpu().to_dense(), c + a @ b)
