"""`add` and `addmm`: argument checks, dtypes and gradients around one kernel, `combine`."""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pinlane.compute.sparse import on_scipy, on_torch
from pinlane.compute.sparse.matrix import Matrix

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FLOATS = (torch.float32, torch.float64, torch.complex64, torch.complex128)
# Half types are computed in float32 and rounded once.
_WORKING_DTYPES = {dtype: dtype for dtype in _INTEGERS + _FLOATS} | {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}


def add(a: Tensor, b: Tensor, *, alpha: complex = 1) -> Tensor:
    """Compute `a + alpha * b` for any mix of CSR and CSC matrices.

    Args:
        a: A sparse matrix.
        b: One of the same shape, on the same device.
        alpha: The factor of `b`.

    Returns:
        The sum, with sorted indices and in `a`'s layout.

    Raises:
        TypeError: An operand is not a CSR or CSC tensor of a supported dtype.
        ValueError: The shapes or devices do not match, or an operand is not a valid matrix.

    Example:
        >>> total = sparse.add(torch.eye(3).to_sparse_csr(), torch.eye(3).to_sparse_csc())
    """
    _check_operands("add", a=a, b=b)
    if a.shape != b.shape:
        raise ValueError(f"add needs equal shapes, but a is {_size(a)} and b is {_size(b)}.")
    return _evaluate((a, b), beta=1, alpha=alpha)


def addmm(c: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
    """Compute `beta * c + alpha * (a @ b)` for any mix of CSR and CSC matrices.

    Args:
        c: A sparse matrix with the shape of `a @ b`.
        a: The left factor.
        b: The right factor.
        beta: The factor of `c`. As in torch, 0 ignores its values, even NaN and infinity.
        alpha: The factor of the product.

    Returns:
        The result, with sorted indices and in `c`'s layout.

    Raises:
        TypeError: An operand is not a CSR or CSC tensor of a supported dtype.
        ValueError: The shapes or devices do not match, or an operand is not a valid matrix.

    Example:
        >>> eye = torch.eye(3).to_sparse_csr()
        >>> twice = sparse.addmm(eye, eye, eye)
    """
    _check_operands("addmm", c=c, a=a, b=b)
    if a.shape[1] != b.shape[0]:
        raise ValueError(
            f"addmm cannot multiply a ({_size(a)}) by b ({_size(b)}): "
            "a needs as many columns as b has rows."
        )
    if c.shape != (a.shape[0], b.shape[1]):
        raise ValueError(
            f"addmm needs c to have the shape of a @ b, {a.shape[0]}x{b.shape[1]}, "
            f"but it is {_size(c)}. Sparse matrices do not broadcast."
        )
    return _evaluate((c, a, b), beta=beta, alpha=alpha)


def _size(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape))


def _check_operands(function: str, **operands: Tensor) -> None:
    for name, tensor in operands.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{function} takes tensors, but {name} is a {type(tensor).__name__}.")
        if tensor.layout not in (torch.sparse_csr, torch.sparse_csc):
            raise TypeError(
                f"{function} takes CSR and CSC matrices, but {name} has the layout "
                f"{tensor.layout}. Convert it with {name}.to_sparse_csr()."
            )
        if tensor.ndim != 2:
            raise ValueError(
                f"{function} takes matrices without batch or dense dimensions, but {name} is "
                f"{_size(tensor)}. Call it once for each matrix."
            )
        if tensor.dtype not in _WORKING_DTYPES:
            raise TypeError(
                f"{function} takes float, complex, half and integer types, but {name} is "
                f"{tensor.dtype}. Convert it with {name}.to(torch.float32)."
            )
    if len({tensor.device for tensor in operands.values()}) > 1:
        places = ", ".join(f"{name} is on {tensor.device}" for name, tensor in operands.items())
        raise ValueError(f"{function} needs its operands on one device, but {places}.")
    for name, tensor in operands.items():
        if fault := Matrix.of(tensor).fault():
            raise ValueError(
                f"{name} is not a valid sparse matrix: {fault}. "
                "Build it with check_invariants=True to find where this began."
            )


def _scalar(name: str, value: Any, dtype: torch.dtype) -> complex:
    """`value` as the Python number that leaves `dtype` as it is."""
    if isinstance(value, numbers.Integral):
        return int(value)
    if dtype in _INTEGERS:
        kind = "an integer"
    elif isinstance(value, numbers.Real):
        return float(value)
    elif not dtype.is_complex:
        kind = "a real number"
    elif isinstance(value, numbers.Complex):
        return complex(value)
    else:
        kind = "a number"
    raise TypeError(f"{name} must be {kind} for {dtype} matrices, but it is {value!r}.")


def _evaluate(tensors: Sequence[Tensor], beta: complex, alpha: complex) -> Tensor:
    """Compute `beta * first + alpha * (product of the rest)`, with autograd if needed."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    beta = _scalar("beta", beta, dtype)
    alpha = _scalar("alpha", alpha, dtype)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        result: Tensor = _Combine.apply(dtype, beta, alpha, *tensors)  # type: ignore[no-untyped-call]
        return result
    c, *factors = _working_matrices(tensors, dtype)
    return _finish(_combine(c, factors, beta, alpha), c, dtype)


def _working_matrices(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Matrix]:
    matrices = map(Matrix.of, tensors)
    return [matrix.with_values(matrix.values.to(_WORKING_DTYPES[dtype])) for matrix in matrices]


def _combine(c: Matrix, factors: Sequence[Matrix], beta: complex, alpha: complex) -> Matrix:
    if beta != 1:
        c = c.with_values(c.values * beta if beta else torch.zeros_like(c.values))
    kernels = on_scipy if c.values.is_cpu else on_torch
    result: Matrix = kernels.combine(c, factors, alpha)
    return result


def _finish(result: Matrix, first: Matrix, dtype: torch.dtype) -> Tensor:
    """`result` with the dtype asked for and, where it is wide enough, `first`'s index type."""
    fits = max(len(result.indices), *result.shape) <= torch.iinfo(first.indices.dtype).max
    index_dtype = first.indices.dtype if fits else torch.int64
    return replace(
        result,
        offsets=result.offsets.to(index_dtype),
        indices=result.indices.to(index_dtype),
        values=result.values.to(dtype),
    ).to_tensor()


class _Combine(torch.autograd.Function):
    """Autograd for `combine`. As in `torch.sparse.addmm`, gradients cover stored entries only."""

    @staticmethod
    def forward(
        ctx: Any, dtype: torch.dtype, beta: complex, alpha: complex, *tensors: Tensor
    ) -> Tensor:
        matrices = _working_matrices(tensors, dtype)
        total = _combine(matrices[0], matrices[1:], beta, alpha)
        # The kernels drop zeros, but a zero has a gradient too and needs a place to receive it.
        # Ones cannot cancel, so they give every place that the operands reach.
        ones = [m.with_values(torch.ones_like(m.values, dtype=torch.float32)) for m in matrices]
        pattern = _combine(ones[0], ones[1:], 1, 1)
        result = _finish(pattern.with_values(total.at(*pattern.coordinates())), matrices[0], dtype)
        ctx.save_for_backward(result, *tensors)
        ctx.scales = (beta, alpha, alpha)
        ctx.compressed = [_takes_compressed_gradient(tensor) for tensor in tensors]
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        result, *tensors = ctx.saved_tensors
        output, *operands = _working_matrices(ctx.saved_tensors, result.dtype)
        grad = output.with_values(_sample(incoming, output))
        grads: list[Tensor | None] = [None] * len(tensors)
        for i, (tensor, operand) in enumerate(zip(tensors, operands, strict=True)):
            if not ctx.needs_input_grad[3 + i]:
                continue
            full = grad
            if len(operands) == 3 and i > 0:
                other = operands[3 - i].adjoint()
                full = _combine(operand, (grad, other) if i == 1 else (other, grad), 0, 1)
            values = full.at(*operand.coordinates()) * ctx.scales[i].conjugate()
            values = values if tensor.is_complex() else values.real
            own = operand.with_values(values.to(tensor.dtype).contiguous())
            grads[i] = own.to_tensor() if ctx.compressed[i] else own.to_coo()
        return None, None, None, *grads


def _sample(gradient: Tensor, pattern: Matrix) -> Tensor:
    """The values of a gradient of any layout at the entries of `pattern`."""
    dtype = pattern.values.dtype
    if gradient.layout == torch.strided:
        return gradient[pattern.coordinates()].to(dtype)
    # torch's conversion would mark the unsorted gradients of its own kernels as coalesced.
    is_compressed = gradient.layout in (torch.sparse_csr, torch.sparse_csc)
    coo = Matrix.of(gradient).to_coo() if is_compressed else gradient.to_sparse_coo()
    coo = coo.to(dtype).coalesce()
    return Matrix.of_coalesced(coo).at(*pattern.coordinates())


def _takes_compressed_gradient(tensor: Tensor) -> bool:
    """Whether a gradient in `tensor`'s own layout is CSR by the time that autograd stores it.

    Autograd can neither store nor add up CSC gradients, and on the CPU it adds CSR ones with MKL,
    which has no half types. All of those go back as COO.
    """
    if tensor.is_cpu and not (tensor.dtype in _FLOATS and torch.backends.mkl.is_available()):
        return False
    by_rows = tensor.layout == torch.sparse_csr
    node = tensor.grad_fn
    while node is not None and node.name() in ("TBackward0", "TransposeBackward0"):
        by_rows = not by_rows
        node = node.next_functions[0][0]
    return by_rows
