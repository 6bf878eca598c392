"""Tuning on CUDA and ROCm, by driving `torch.cuda.tunable`.

torch only ever sees scratch files that we wrote or will read. Its own parser takes a BOM or a
carriage return for data, and it appends to whichever results file it has been given.
"""

import contextlib
import math
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from pinlane.compute import precision
from pinlane.compute.tunable import files
from pinlane.compute.tunable.files import KernelChoice, Results
from pinlane.compute.tunable.gemm import DTYPES, Gemm
from pinlane.compute.tunable.tuner import NotTunableError, Outcome
from pinlane.errors import PinlaneError
from pinlane.system.warn import warn

_UNTUNED_VARIABLE = "PYTORCH_TUNABLEOP_UNTUNED_FILENAME"
# torch checks with allclose on uniform operands. Any other type is tf32 or an 8-bit float.
_TOLERANCES = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float32: 1e-4}
_TOLERANCES |= {torch.complex64: 1e-4, torch.float16: 1e-2}
_LOOSEST_TOLERANCE = 5e-2


class CudaTuner:
    """The `Tuner` for one CUDA or ROCm device, which leaves the timing to torch."""

    def __init__(self, index: int | None) -> None:
        self._index = torch.cuda.current_device() if index is None else index
        self._torch: Any = torch.cuda.tunable

    def validators(self) -> dict[str, str]:
        # On NVIDIA hardware, torch's own validators say nothing about the GPU.
        name = re.sub(r'[,;|"]', "", torch.cuda.get_device_name(self._index))
        return {**self._torch_validators(), files.GPU_KEY: name}

    def _torch_validators(self) -> dict[str, str]:
        with torch.cuda.device(self._index):
            return dict(self._torch.get_validators())

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._index)[0]

    @contextlib.contextmanager
    def recording(self, on_untuned: Callable[[Gemm], None]) -> Iterator[None]:
        if self._torch.record_untuned_is_enabled():
            raise PinlaneError(
                "torch is recording GEMMs already, and can write only one file. Leave the other "
                "record block, or unset PYTORCH_TUNABLEOP_RECORD_UNTUNED."
            )
        with self._enabled(tuning=False), _scratch() as folder, contextlib.ExitStack() as undo:
            undo.callback(_report, folder, on_untuned)
            # torch has no call for this name. It reads the variable each time it opens the file.
            undo.callback(_set_variable, os.environ.get(_UNTUNED_VARIABLE))
            _set_variable(str(folder / "untuned.csv"))
            undo.callback(self._torch.record_untuned_enable, False)  # this closes the file
            self._torch.record_untuned_enable(True)
            yield

    @contextlib.contextmanager
    def applying(self, results: Results) -> Iterator[None]:
        with self._enabled(tuning=False):
            # torch keeps the first kernel that it learns for a GEMM, and cannot forget it.
            for gemm, held in self._loaded().items():
                choice = results.choices.get(gemm, held)
                if choice.solution != held.solution:
                    raise PinlaneError(
                        f"{results.path}, line {choice.line}: torch already holds {held.solution} "
                        f"for this GEMM and cannot change to {choice.solution}. "
                        "Apply these results in a new process."
                    )
            with _scratch() as folder:
                lines = files.validator_lines(self._torch_validators())
                lines += [files.result_line(*entry) for entry in results.choices.items()]
                files.append(folder / "results.csv", lines)
                if not self._torch.read_file(str(folder / "results.csv")):
                    raise PinlaneError(
                        f"torch refused {results.path}. PYTORCH_TUNABLEOP_VERBOSE=1 shows why."
                    )
            yield

    @contextlib.contextmanager
    def tuning(self) -> Iterator[None]:
        is_rocm = "GCN_ARCH_NAME" in self._torch_validators()
        if not is_rocm and not hasattr(self._torch, "set_cublaslt_requested_algo_count"):
            warn(
                f"torch {torch.__version__} has nothing to tune on NVIDIA GPUs: its only candidate "
                "is the default kernel. Tuning needs torch 2.14 or later there."
            )
        with (
            torch.cuda.device(self._index),
            self._enabled(tuning=True),
            # torch's tuner draws random operands and sets allow_tf32, and restores neither.
            torch.random.fork_rng(devices=[self._index]),
            precision.scope({"cuda.matmul": "ieee"}),
            torch.autocast("cuda", enabled=False),
            contextlib.ExitStack() as undo,
        ):
            duration = self._torch.get_max_tuning_duration()
            undo.callback(self._torch.set_max_tuning_duration, duration)
            # This setting cannot be read, so it goes back to torch's default.
            undo.callback(self._torch.set_numerical_check_tolerances, False)
            yield

    def tune(self, gemm: Gemm, duration_ms: float) -> Outcome:
        dtype = DTYPES.get(gemm.type_name)
        tolerance = _TOLERANCES.get(dtype, _LOOSEST_TOLERANCE) if dtype else _LOOSEST_TOLERANCE
        self._torch.set_numerical_check_tolerances(True, tolerance, tolerance)
        self._torch.set_max_tuning_duration(math.ceil(duration_ms))
        with _scratch() as folder, warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            files.append(folder / "untuned.csv", [str(gemm)])
            try:
                self._torch.tune_gemm_in_file(str(folder / "untuned.csv"))
            except (torch.OutOfMemoryError, AssertionError, TypeError) as error:
                # The last two are how torch turns down a layout or a type.
                raise NotTunableError(f"torch could not tune it: {error}") from error
            finally:
                torch.cuda.empty_cache()
        if choice := self._loaded().get(gemm):
            return Outcome(choice)
        raise NotTunableError(
            str(complaints[-1].message) if complaints else "torch ran it as another GEMM"
        )

    def _loaded(self) -> dict[Gemm, KernelChoice]:
        """The results that torch holds in this process."""
        return {
            Gemm(op, params): KernelChoice(time_ms, solution)
            for op, params, solution, time_ms in self._torch.get_results()
        }

    @contextlib.contextmanager
    def _enabled(self, tuning: bool) -> Iterator[None]:
        """Switch TunableOp on for a block, and restore its settings afterwards."""
        with contextlib.ExitStack() as undo:
            undo.callback(self._restore_filename, self._torch.get_filename())
            undo.callback(self._torch.enable, self._torch.is_enabled())
            undo.callback(self._torch.tuning_enable, self._torch.tuning_is_enabled())
            # Otherwise torch loads, and appends to, tunableop_results0.csv in the working folder.
            self._torch.set_filename(os.devnull)
            self._torch.enable(True)
            self._torch.tuning_enable(tuning)
            if tuning and not self._torch.tuning_is_enabled():
                raise PinlaneError("PYTORCH_TUNABLEOP_TUNING=0 forbids tuning. Unset it.")
            yield

    def _restore_filename(self, name: str) -> None:
        if name:
            self._torch.set_filename(name)
        else:
            # torch picks its default name once only, and our block has used up that chance.
            default = os.environ.get("PYTORCH_TUNABLEOP_FILENAME", "tunableop_results.csv")
            self._torch.set_filename(default, True)


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="pinlane-") as folder:
        yield Path(folder)


def _set_variable(value: str | None) -> None:
    if value is None:
        os.environ.pop(_UNTUNED_VARIABLE, None)
    else:
        os.environ[_UNTUNED_VARIABLE] = value


def _report(folder: Path, on_untuned: Callable[[Gemm], None]) -> None:
    """Pass on each GEMM that torch has recorded in the folder."""
    # torch puts the device's number into the file's name.
    for path in sorted(folder.iterdir()):
        for gemm in files.read_untuned(path):
            on_untuned(gemm)
