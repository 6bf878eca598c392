"""Tuning on the CPU: check each candidate against the default, then race them."""

import contextlib
import ctypes
import math
import platform
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pinlane.compute.tunable import cpu_hooks, cpu_kernels, files
from pinlane.compute.tunable.cpu_kernels import Kernel
from pinlane.compute.tunable.files import DEFAULT, KernelChoice, Results
from pinlane.compute.tunable.gemm import BATCHED, DTYPES, SCALED, WITH_BIAS, Gemm, Operand
from pinlane.compute.tunable.tuner import NotTunableError, Outcome
from pinlane.errors import PinlaneError
from pinlane.system.limits import host_memory

CPU_KEY = "CPU_MODEL"

# In a model, a winner runs through Python with cold caches, and sends its operator's other calls
# through Python too. The race sees neither: winners by less than this made whole steps slower.
_CALL_SECONDS = 100e-6
_MARGIN = 1.15
_MIN_ROUNDS = 5
_MAX_ROUNDS = 100
_HOPELESS = 3  # times the leader's time
_TINY_PRODUCT = 16**3  # multiplications; the default does these in less time than a Python call
_MANY_MATRICES = 1000


class CpuTuner:
    """The `Tuner` for the CPU, which times the kernels of `cpu_kernels` itself."""

    def validators(self) -> dict[str, str]:
        onednn = re.search(r"(?:MKL-DNN|oneDNN) (v[\d.]+)", torch.__config__.show())
        return {
            files.FORMAT_KEY: files.FORMAT_VERSION,
            "PT_VERSION": str(torch.__version__),
            "ONEDNN_VERSION": onednn[1] if onednn else "none",
            CPU_KEY: _cpu_model(),
            "CPU_CAPABILITY": torch.backends.cpu.get_cpu_capability(),
            "NUM_THREADS": str(torch.get_num_threads()),
        }

    def free_bytes(self) -> int:
        return host_memory()[0]

    def recording(
        self, on_untuned: Callable[[Gemm], None]
    ) -> contextlib.AbstractContextManager[None]:
        return cpu_hooks.installed(cpu_hooks.Layer(on_untuned=on_untuned))

    def applying(self, results: Results) -> contextlib.AbstractContextManager[None]:
        kernels: dict[Gemm, Kernel | None] = {}
        for gemm, choice in results.choices.items():
            known = {DEFAULT: None, **cpu_kernels.candidates(gemm)}
            if choice.solution not in known:
                problem = f"{choice.solution!r} is none of this GEMM's kernels: {', '.join(known)}"
                raise files.line_error(results.path, choice.line, problem)
            kernels[gemm] = known[choice.solution]
        return cpu_hooks.installed(cpu_hooks.Layer(kernels))

    @contextlib.contextmanager
    def tuning(self) -> Iterator[None]:
        if cpu_hooks.is_active():
            raise PinlaneError(
                "Tuning inside a record or apply block would time the wrong default kernel. "
                "Leave the block first."
            )
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield

    def tune(self, gemm: Gemm, duration_ms: float) -> Outcome:
        if gemm.kind == SCALED or gemm.type_name not in DTYPES:
            raise NotTunableError(f"the CPU has no {gemm.kind} for {gemm.type_name}")
        if gemm.variant:
            raise NotTunableError(f"the CPU has no kernels for {gemm.variant.lstrip('_')}")
        _trim_heap()
        inputs = _inputs(gemm)
        kernels, rejected = _check(_worth_timing(gemm), inputs)
        seconds = _race({DEFAULT: cpu_kernels.default, **kernels}, inputs, duration_ms / 1e3)
        costs = {name: (each + _CALL_SECONDS) * _MARGIN for name, each in seconds.items()}
        costs[DEFAULT] = seconds[DEFAULT]
        winner = min(costs, key=costs.__getitem__)
        return Outcome(
            KernelChoice(seconds[winner] * 1e3, winner), seconds[DEFAULT] * 1e3, rejected
        )


def _worth_timing(gemm: Gemm) -> dict[str, Kernel]:
    """Return the candidates, except one that would take long to lose."""
    kernels = cpu_kernels.candidates(gemm)
    a, b = gemm.operands
    if gemm.batch > _MANY_MATRICES and a.rows * a.columns * b.columns <= _TINY_PRODUCT:
        kernels.pop("Gemm_OneDNN", None)  # it is called once for each matrix
    return kernels


def _trim_heap() -> None:
    """Return freed memory to the system. glibc would keep it, though a larger GEMM needs more."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _cpu_model() -> str:
    """Return the CPU's brand, family and model. A virtual machine's brand alone is too vague."""
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        first = ""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", first, re.MULTILINE))
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    words = [facts.get("model name") or platform.processor() or platform.machine()]
    words += [f"{key.split()[-1]} {facts[key]}" for key in keys if key in facts]
    return " ".join(re.sub(r'[,;|"]', " ", " ".join(words)).split())


class _Inputs(NamedTuple):
    """The arguments of a kernel."""

    a: Tensor
    b: Tensor
    bias: Tensor | None


def _inputs(gemm: Gemm) -> _Inputs:
    """Random operands and bias with the GEMM's sizes and strides."""
    dtype = DTYPES[gemm.type_name]
    generator = torch.Generator().manual_seed(0)  # the caller's random stream stays as it is

    def noise(count: int) -> Tensor:
        return torch.randn(count, dtype=dtype, device="cpu", generator=generator)

    def matrix(operand: Operand) -> Tensor:
        shape = (operand.rows, operand.columns)
        strides = operand.strides
        batch = noise(gemm.batch * operand.elements).as_strided(
            (gemm.batch, *shape), (operand.elements, *strides)
        )
        return batch if gemm.kind == BATCHED else batch[0]

    a, b = gemm.operands
    return _Inputs(matrix(a), matrix(b), noise(b.columns) if gemm.kind == WITH_BIAS else None)


def _check(
    kernels: dict[str, Kernel], inputs: _Inputs
) -> tuple[dict[str, Kernel], tuple[str, ...]]:
    """The kernels that agree with the default on every element, and why the others are out."""
    if not kernels:
        return {}, ()
    expected = cpu_kernels.default(*inputs)
    # Room for rounding the result, and for summing in another order in float32. A kernel that
    # multiplies float32 in tf32 or bf16 is well outside it.
    typical = math.sqrt(inputs.a.shape[-1])
    relative = 2 * torch.finfo(expected.dtype).eps + 4 * typical * torch.finfo(torch.float32).eps
    tolerance = relative * max(float(expected.abs().max()), typical)
    passed = {}
    rejected = []
    for name, kernel in kernels.items():
        try:
            error = float(kernel(*inputs).sub_(expected).abs_().max())
        except RuntimeError as refusal:
            reason = re.split(r"\n|\. ", str(refusal).strip())[0]
            rejected.append(f"{name}: {reason}")
            continue
        if error <= tolerance:
            passed[name] = kernel
        else:
            rejected.append(f"{name}: differs from the default by {error:.2g} > {tolerance:.2g}")
    return passed, tuple(rejected)


def _race(kernels: dict[str, Kernel], inputs: _Inputs, seconds_each: float) -> dict[str, float]:
    """Each kernel's best time. They take turns, so that a busy spell slows them all."""
    samples: dict[str, list[float]] = {name: [] for name in kernels}
    running = list(kernels)
    for rounds in range(1, _MAX_ROUNDS + 1):
        for name in running:
            start = time.perf_counter()
            kernels[name](*inputs)
            samples[name].append(time.perf_counter() - start)
        # Two slow calls of a small GEMM are more likely a hiccup than the truth.
        if rounds >= _MIN_ROUNDS or (rounds >= 2 and sum(map(sum, samples.values())) > 1):
            best = min(min(samples[name]) for name in running)
            running = [name for name in running if min(samples[name]) <= _HOPELESS * best]
        if rounds >= _MIN_ROUNDS and all(sum(samples[name]) >= seconds_each for name in running):
            break
    return {name: min(times) for name, times in samples.items()}
