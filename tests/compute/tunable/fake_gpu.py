"""A strict fake of the C++ half of `torch.cuda.tunable`, with the behaviour of its source.

torch's own Python half runs on top of it. No kernel runs: `gemm` stands for a product on the GPU.
"""

import contextlib
import os
import warnings
from pathlib import Path

import torch

VALIDATORS = {"PT_VERSION": "2.13.0", "GCN_ARCH_NAME": "gfx942:sramecc+:xnack-"}


class FakeGpu:
    def __init__(self):
        self.name = "AMD Instinct MI300X"
        self.enabled, self.tuning, self.recording = False, True, False
        self.filename, self.duration, self.check = "", 30, (False, 1e-5, 1e-5)
        self.results, self.untuned, self.untuned_file = {}, set(), None
        self.started = False
        self.tuned_with = []

    def settings(self):
        return self.enabled, self.tuning, self.recording, self.duration, self.check

    def gemm(self, line):
        """The kernel that runs the GEMM `op,params`."""
        if not self.enabled:
            return "Default"
        key = tuple(line.split(","))
        if key not in self._results():
            if self.tuning:
                self.tuned_with.append((self.duration, self.check))
                self.results[key] = ("Gemm_Hipblaslt_7", 0.5)
                with open(self.filename, "a") as file:
                    file.write(f"{line},Gemm_Hipblaslt_7,0.5\n")
            elif self.recording and key not in self.untuned:
                self.untuned.add(key)
                self._untuned_file().write(f"{line}\n")
        return self.results.get(key, ("Default",))[0]

    def _results(self):
        if not self.started:
            self.started = True
            if not self.filename:
                self.set_filename("tunableop_results.csv", True)
            if not self.recording:
                self.read_file(self.filename)
        return self.results

    def _untuned_file(self):
        if self.untuned_file is None:
            name = os.environ.get("PYTORCH_TUNABLEOP_UNTUNED_FILENAME", "tunableop_untuned.csv")
            self.untuned_file = open("0.".join(name.rsplit(".", 1)), "a")  # noqa: SIM115
        return self.untuned_file

    def record_untuned_enable(self, value):
        self.recording = value
        if not value and self.untuned_file:
            self.untuned_file.close()
            self.untuned_file = None

    def set_filename(self, name, insert_device):
        self.filename = "0.".join(name.rsplit(".", 1)) if insert_device else name

    def set_duration(self, milliseconds):
        assert type(milliseconds) is int
        self.duration = milliseconds

    def set_check(self, *check):
        assert min(check[1:]) > 0
        self.check = check

    def read_file(self, name):
        """Splits at newlines and commas only, and wants exactly its own validators."""
        if not os.path.exists(name):
            return False
        rows = [line.split(",") for line in Path(name).read_bytes().decode().split("\n")]
        rows = [row for row in rows if len(row) >= 3]
        if {row[1]: row[2] for row in rows if row[0] == "Validator"} != VALIDATORS:
            return False
        for op, params, kernel, *time in rows:
            if op != "Validator":
                self.results.setdefault((op, params), (kernel, float(*time)))
        return True

    def run_offline(self, line, device):
        """torch's reader sets a precision flag, draws operands, and gives up on some lines."""
        torch.backends.cuda.matmul.allow_tf32 = "tf32" in line
        torch.rand(1)
        if "_1_" in line:
            warnings.warn("Offline tuning is not supported for this GEMM.", stacklevel=1)
        elif "_999_" in line:
            raise torch.OutOfMemoryError("HIP out of memory")
        else:
            self.gemm(line.strip())

    def install(self, monkeypatch):
        bindings = {
            "tunableop_enable": lambda value: setattr(self, "enabled", value),
            "tunableop_is_enabled": lambda: self.enabled,
            "tunableop_tuning_enable": lambda value: setattr(self, "tuning", value),
            "tunableop_tuning_is_enabled": lambda: self.tuning,
            "record_untuned_enable": self.record_untuned_enable,
            "record_untuned_is_enabled": lambda: self.recording,
            "tunableop_set_max_tuning_duration": self.set_duration,
            "tunableop_get_max_tuning_duration": lambda: self.duration,
            "tunableop_set_filename": self.set_filename,
            "tunableop_get_filename": lambda: self.filename,
            "tunableop_get_results": lambda: [(*k, *v) for k, v in self._results().items()],
            "tunableop_get_validators": lambda: tuple(VALIDATORS.items()),
            "tunableop_read_file": self.read_file,
            "tunableop_set_numerical_check_tolerances": self.set_check,
        }
        for name, function in bindings.items():
            monkeypatch.setattr(torch._C, f"_cuda_{name}", function, raising=False)
        device = {
            "is_available": lambda: True,
            "is_bf16_supported": lambda *args, **kwargs: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "device": lambda index: contextlib.nullcontext(),
            "get_device_name": lambda index: self.name,
            "mem_get_info": lambda index: (2**34, 2**35),
            "get_rng_state": lambda index: None,
            "set_rng_state": lambda state, index: None,
        }
        for name, function in device.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch.cuda.tunable, "_process_single_offline_gemm", self.run_offline)
        return self
