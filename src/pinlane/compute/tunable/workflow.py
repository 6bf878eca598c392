"""Record, tune and apply GEMM kernels, in the same way on every device."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from pinlane.compute.tunable import files
from pinlane.compute.tunable.cpu import CPU_KEY, CpuTuner
from pinlane.compute.tunable.cuda import CudaTuner
from pinlane.compute.tunable.files import KernelChoice
from pinlane.compute.tunable.gemm import Gemm
from pinlane.compute.tunable.tuner import NotTunableError, Tuner
from pinlane.errors import AcceleratorUnavailableError, PinlaneError
from pinlane.system.sizes import format_size, parse_limit

_Path = str | os.PathLike[str]
_Device = torch.device | str | int | None


@dataclass(frozen=True)
class TunedGemm:
    """What became of one GEMM of an untuned file."""

    op: str
    params: str
    solution: str | None = None
    """The winning kernel; None if the GEMM was skipped."""
    time_ms: float | None = None
    default_ms: float | None = None
    """The default kernel's time, where this run measured it. torch does not report it."""
    reused: bool = False
    """The results file had this GEMM already."""
    skipped: str | None = None
    """Why it was not tuned."""
    rejected: tuple[str, ...] = ()
    """The candidates that failed to run or failed the numerical check, with the reasons."""


@contextlib.contextmanager
def record(path: _Path, *, device: _Device = None) -> Iterator[None]:
    """Add each distinct GEMM that the block runs, and that is not tuned, to the file `path`.

    Nothing is tuned and no result changes.

    Args:
        path: The untuned file. It is created if it is missing.
        device: "cpu" or a CUDA or ROCm device. The default is the GPU where torch has one.

    Returns:
        A context manager.

    Raises:
        PinlaneError: The file is damaged or cannot be written, or the device is missing.
        ValueError: `device` is of another type.

    Example:
        >>> with tunable.record("untuned.csv"):
        ...     model(batch).sum().backward()
    """
    tuner = _tuner(device)
    file = Path(path).absolute()
    files.append(file, [])
    seen = set(files.read_untuned(file))

    def note(gemm: Gemm) -> None:
        if gemm not in seen:
            files.append(file, [str(gemm)])
            seen.add(gemm)

    with tuner.recording(note):
        yield


def tune_gemm_in_file(
    path: _Path,
    results: _Path,
    *,
    device: _Device = None,
    max_memory: int | str | None = None,
    duration_ms: float = 30,
    progress: Callable[[int, int], None] | None = None,
) -> list[TunedGemm]:
    """Time the kernels for each GEMM in the untuned file `path`; add the winners to `results`.

    Each winner is written as soon as it is known, and GEMMs that `results` has are not timed
    again, so an interrupted run resumes. It warns where torch has only one kernel to choose from.

    Args:
        path: The untuned file that `record` wrote.
        results: The results file. It is created if it is missing.
        device: "cpu" or a CUDA or ROCm device. The default is the GPU where torch has one.
        max_memory: A GEMM that needs more is skipped. Bytes, or a text such as "4GiB"; half of
            the free memory by default.
        duration_ms: About how long each candidate is timed.
        progress: Called with the number of GEMMs done and their total.

    Returns:
        One TunedGemm for each GEMM of the file.

    Raises:
        PinlaneError: A file is damaged, or `results` comes from other hardware or versions.
        ValueError: `device`, `max_memory` or `duration_ms` is not valid.

    Example:
        >>> for gemm in tunable.tune_gemm_in_file("untuned.csv", "results.csv"):
        ...     print(gemm.params, gemm.solution)
    """
    if not 0 < duration_ms < math.inf:
        raise ValueError(f"duration_ms must be a positive number, not {duration_ms}.")
    tuner = _tuner(device)
    budget = parse_limit(
        tuner.free_bytes() // 2 if max_memory is None else max_memory, "max_memory"
    )
    gemms = files.read_untuned(Path(path))
    output = Path(results).absolute()
    if output.exists() and output.samefile(path):
        raise PinlaneError(f"{path} is the untuned file. Name another file for the results.")
    report: list[TunedGemm] = []
    with tuner.tuning():
        known = _open_results(output, tuner.validators())
        for gemm in gemms:
            if progress:
                progress(len(report), len(gemms))
            if old := known.get(gemm):
                entry = TunedGemm(gemm.op, gemm.params, old.solution, old.time_ms, reused=True)
            else:
                entry = _tune_one(tuner, gemm, output, budget, duration_ms)
            report.append(entry)
    if progress:
        progress(len(report), len(gemms))
    return report


@contextlib.contextmanager
def apply(results: _Path) -> Iterator[None]:
    """Run the block's GEMMs, in every thread, on the kernels that the file `results` names.

    Args:
        results: The file that `tune_gemm_in_file` wrote.

    Returns:
        A context manager.

    Raises:
        PinlaneError: The file is damaged, or comes from other hardware or versions.

    Example:
        >>> with tunable.apply("results.csv"):
        ...     output = model(batch)
    """
    loaded = files.read_results(Path(results), _tuner_for)
    with _tuner_for(loaded).applying(loaded):
        yield


def _tuner_for(results: files.Results) -> Tuner:
    """Return the tuner that can apply the results, or raise if they are from another setup."""
    tuner = _tuner("cpu" if CPU_KEY in results.validators else None)
    results.check(tuner.validators())
    return tuner


def _open_results(path: Path, validators: dict[str, str]) -> dict[Gemm, KernelChoice]:
    """Return the results that `path` has already. A new file is given its validator lines."""
    files.append(path, [])
    loaded = files.read_results(path, lambda found: found.check(validators))
    if loaded.validators or loaded.choices:
        loaded.check(validators)
    else:
        files.append(path, files.validator_lines(validators))
    return loaded.choices


def _tune_one(
    tuner: Tuner, gemm: Gemm, output: Path, budget: int | None, duration_ms: float
) -> TunedGemm:
    """Tune one GEMM and add its winner to the results, or say why it was skipped."""
    try:
        if gemm.is_dynamic:
            raise NotTunableError("it has a dynamic size (*), so there are no operands to time")
        if budget is not None and gemm.tuning_bytes > budget:
            raise NotTunableError(
                f"it needs {format_size(gemm.tuning_bytes)}, "
                f"over the memory limit of {format_size(budget)}"
            )
        outcome = tuner.tune(gemm, duration_ms)
    except NotTunableError as reason:
        return TunedGemm(gemm.op, gemm.params, skipped=str(reason))
    choice = outcome.choice
    files.append(output, [files.result_line(gemm, choice)])
    return TunedGemm(
        gemm.op,
        gemm.params,
        choice.solution,
        choice.time_ms,
        outcome.default_ms,
        rejected=outcome.rejected,
    )


def _tuner(device: _Device) -> Tuner:
    """The tuner for a device; for the GPU by default, if torch has one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"GEMMs are tuned on 'cpu' or 'cuda' (ROCm too), not on {device!r}.")
    if parsed.type == "cpu":
        return CpuTuner()
    if (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise AcceleratorUnavailableError(
            f"Cannot tune on {parsed}: torch sees {count} CUDA or ROCm devices. "
            "Use the device 'cpu' to tune the CPU's kernels."
        )
    return CudaTuner(parsed.index)
