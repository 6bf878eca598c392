"""The CPU's candidates. Each returns a new contiguous `a @ b + bias`, as the default does.

Their names are stored in results files: add new ones, but never rename or drop one.

NumPy's BLAS is left out on purpose. It wins some timings, but its threads spin after each call
and slow down whatever torch runs next.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pinlane.compute.tunable.gemm import BATCHED, Gemm
from pinlane.system import torch_private

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def default(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """The kernel that torch chooses itself."""
    if a.ndim == 3:
        return torch.bmm(a, b)
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)


def _onednn(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    weight = b.t()
    # oneDNN is fast on dense weights of either order, and only on those.
    if not b.is_contiguous():
        weight = weight.contiguous()
    result: Tensor = torch_private.onednn_linear(a, weight, bias, "none", [], "")
    return result


def _onednn_swapped(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """Compute the transposed product, so that oneDNN copies the result instead of `a`."""
    result = _onednn(b.t(), a.t(), None).t().clone(memory_format=torch.contiguous_format)
    return result if bias is None else result.add_(bias)


def _onednn_each(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply a batch one matrix at a time. Unbinding it whole can cost more than its data."""
    result = a.new_empty(len(a), a.shape[1], b.shape[2])
    for index in range(len(a)):
        result[index] = _onednn(a[index], b[index], None)
    return result


def _in_float32(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply in float32. On a CPU without half instructions, torch's half kernels are slow."""
    return default(a.float(), b.float(), None if bias is None else bias.float()).to(a.dtype)


def candidates(gemm: Gemm) -> dict[str, Kernel]:
    """The alternatives to the default that may suit `gemm`. Tuning finds out which really do."""
    found: dict[str, Kernel] = {}
    if gemm.is_dynamic or gemm.variant:
        return found
    is_half = gemm.type_name in ("Half", "BFloat16")
    if is_half:
        found["Gemm_Float32"] = _in_float32
    if (is_half or gemm.type_name == "float") and torch.backends.mkldnn.is_available():
        found["Gemm_OneDNN"] = _onednn_each if gemm.kind == BATCHED else _onednn
        # A half result would be rounded twice, before and after its bias.
        if gemm.kind != BATCHED and not is_half:
            found["Gemm_OneDNN_Swapped"] = _onednn_swapped
    return found
