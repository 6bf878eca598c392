"""Overrides of the CPU kernels of `mm`, `addmm` and `bmm`.

They sit below autograd and autocast, so they see the backward pass and the real dtypes, and they
cost other operators nothing. An operator is overridden only while there is something to do for it.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pinlane.compute.tunable.cpu_kernels import Kernel
from pinlane.compute.tunable.gemm import BATCHED, PLAIN, TYPE_NAMES, WITH_BIAS, Gemm
from pinlane.system import torch_private

_MAX_REMEMBERED_CALLS = 4096
# Nothing lies below a backend's key. Having the dispatcher pass its own set costs 0.2 us a call.
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)

# For the GEMMs that the default lost: the elements in `a`, to the elements in `b`. These integers
# send nearly every untuned call on its way, at a tenth of the cost of shapes and strides.
_Sizes = dict[int, set[int]]


@dataclass(frozen=True, eq=False)
class Layer:
    """What one `apply` or `record` block contributes."""

    kernels: dict[Gemm, Kernel | None] = field(default_factory=dict)
    """Every tuned GEMM, with None where the default won."""
    on_untuned: Callable[[Gemm], None] | None = None


class _KernelChooser:
    """Finds the kernel for a call, and reports the calls that nothing has tuned."""

    def __init__(self, layers: list[Layer]) -> None:
        self.kernels = {gemm: kernel for each in layers for gemm, kernel in each.kernels.items()}
        self.recorders = [each.on_untuned for each in layers if each.on_untuned]
        self._calls: dict[tuple[Any, ...], Kernel | None] = {}

    def sizes(self, *kinds: str) -> _Sizes:
        sizes: _Sizes = {}
        for gemm, kernel in self.kernels.items():
            if kernel and gemm.kind in kinds:
                in_a, in_b = (gemm.batch * each.rows * each.columns for each in gemm.operands)
                sizes.setdefault(in_a, set()).add(in_b)
        return sizes

    def find(self, kind: str, a: Tensor, b: Tensor) -> Kernel | None:
        """The tuned kernel for `a @ b`; None for torch's own."""
        call = (kind, a.shape, b.shape, a.stride(), b.stride(), a.dtype, b.dtype)
        try:
            return self._calls[call]
        except KeyError:
            pass
        kernel = None
        if _is_gemm(3 if kind == BATCHED else 2, a, b):
            gemm = Gemm.of(kind, a, b)
            kernel = self.kernels.get(gemm)
            if gemm not in self.kernels:
                for recorder in self.recorders:
                    recorder(gemm)
        if len(self._calls) >= _MAX_REMEMBERED_CALLS:
            self._calls.clear()
        self._calls[call] = kernel
        return kernel


def _is_gemm(ndim: int, a: Tensor, b: Tensor) -> bool:
    """False for empty and integer products, and for bad arguments, which torch must report."""
    return (
        a.ndim == b.ndim == ndim
        and a.shape[:-2] == b.shape[:-2]
        and a.shape[-1] == b.shape[-2]
        and a.dtype == b.dtype
        and a.dtype in TYPE_NAMES
        and a.numel() > 0
        and b.numel() > 0
    )


class _Override:
    """Stands in for one operator's CPU kernel while some layer has a use for it."""

    def __init__(self, name: str, *kinds: str) -> None:
        self._name = name
        self._kinds = kinds
        self._chooser = _KernelChooser([])
        self._recording = False
        self._sizes: _Sizes = {}
        self._library: torch.library.Library | None = None
        self._original: Callable[..., Tensor]
        # torch frees a kernel when it is removed, even under a thread that has entered it and
        # waits for the GIL. A handle keeps it alive, for a few hundred bytes.
        self._registered: list[object] = []

    def update(self, chooser: _KernelChooser) -> None:
        """Use this chooser, and install or remove the override as it requires."""
        self._chooser = chooser
        self._recording = bool(chooser.recorders)
        self._sizes = chooser.sizes(*self._kinds)
        needed = self._recording or self._sizes
        if needed and self._library is None:
            self._register()
        elif not needed and self._library is not None:
            torch_private.destroy_library(self._library)
            self._library = None

    def _register(self) -> None:
        operator = getattr(torch.ops.aten, self._name).default
        self._original = torch.library.get_kernel(operator, "CPU").call_boxed
        self._library = torch.library.Library("aten", "IMPL")
        override = self._addmm if self._name == "addmm" else self._product
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(self._name, override, "CPU", allow_override=True)
        self._registered.append(torch.library.get_kernel(operator, "CPU"))

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        sizes = self._sizes
        likely = self._recording or ((count := a.numel()) in sizes and b.numel() in sizes[count])
        if likely and (kernel := self._chooser.find(self._kinds[0], a, b)):
            return kernel(a, b, None)
        return self._original(_CPU, a, b)

    def _addmm(self, c: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
        sizes = self._sizes
        likely = self._recording or ((count := a.numel()) in sizes and b.numel() in sizes[count])
        if likely and (result := _tuned_addmm(self._chooser, c, a, b, **scales)) is not None:
            return result
        return self._original(_CPU, c, a, b, **scales) if scales else self._original(_CPU, c, a, b)


def _tuned_addmm(
    chooser: _KernelChooser, c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor | None:
    """`addmm` on a tuned kernel; None where torch's own has to run."""
    if c.dtype != a.dtype:
        return None
    if beta == 1 and alpha == 1 and c.shape == b.shape[1:]:
        kernel = chooser.find(WITH_BIAS, a, b)
        return kernel(a, b, c.contiguous()) if kernel else None
    kernel = chooser.find(PLAIN, a, b)
    # Scaling afterwards would round a half product twice, or let it overflow first. With
    # alpha=0, BLAS does not read a and b, so their NaNs do not spread.
    if not kernel or a.dtype != torch.float32 or alpha == 0:
        return None
    c = c.expand(a.shape[0], b.shape[1])
    result = kernel(a, b, None)
    if alpha != 1:
        result.mul_(alpha)
    return result.add_(c, alpha=beta) if beta != 0 else result


_overrides = (
    _Override("mm", PLAIN),
    _Override("bmm", BATCHED),
    _Override("addmm", PLAIN, WITH_BIAS),
)
_layers: list[Layer] = []
_lock = threading.Lock()


def is_active() -> bool:
    """Whether a `record` or `apply` block is open."""
    return bool(_layers)


@contextlib.contextmanager
def installed(layer: Layer) -> Iterator[None]:
    """Send GEMMs through `layer` until the block ends."""
    try:
        with _lock:
            _layers.append(layer)
            _update()
        yield
    finally:
        with _lock:
            _layers.remove(layer)
            _update()


def _update() -> None:
    chooser = _KernelChooser(_layers)
    for override in _overrides:
        override.update(chooser)
