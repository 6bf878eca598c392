"""Run code under a backend that this machine has no hardware for, in a process of its own.

| rig | what the backend runs on |
|---|---|
| cuda | the real cuda-bindings over a stand-in driver in C |
| rocm | a stand-in HIP runtime in C |
| mps | real torch, with fakes of `torch.mps` and IOKit |
| xpu | real torch with the fake device of lazydev.cpp, under a fake of torch 2.16's `torch.xpu` |
| torch | real torch with the out-of-tree accelerator of benchmarks/lockdev.py |
"""

import ctypes
import functools
import hashlib
import inspect
import os
import subprocess
import sys
import tempfile
import textwrap
from importlib import metadata
from pathlib import Path

import pytest

from tests.support import run_python

RIGS = ("cuda", "rocm", "mps", "torch")
VIOLATION = "stand-in violation"

APART = str(Path(sys.prefix, "apart"))
"""Where `make test-all` puts packages that must stay off the path: see requirements/apart.txt."""

_HERE = Path(__file__).parent
_LIBRARIES = {  # soname: its source, and the package and the path of its real header
    "cuda": {
        "libcuda.so.1": ("cuda.c", "nvidia-cuda-runtime", "cuda.h"),
        "libnvidia-ml.so.1": ("nvml.c", "nvidia-nvml-dev", "nvml.h"),
    },
    "rocm": {"libamdhip64.so.7": ("hip.c", "triton", "hip/hip_runtime_api.h")},
}


def run_on(name, code, *, check=True, **env):
    """Run a snippet with `name` as the accelerator, and `rig` as its device. Warnings are errors.

    With `check`, the snippet must succeed and the stand-in must have had nothing to refuse.
    Pass `PINLANE_ACCELERATOR=""` to leave the choice to detection.
    """
    prelude = f"from tests.backends.rigs import install\nrig = install({name!r})\n"
    result = run_python(prelude + textwrap.dedent(code), env=environment(name) | env, check=check)
    assert not (check and VIOLATION in result.stderr), result.stderr
    return result


def under(*names, **env):
    """Make `def test(rig, ...)` run by `run_on`, once for each rig. Parameters must be literals."""

    def decorate(body):
        def test(rig, **parameters):
            call = f"{body.__name__}.body(rig, **{parameters!r})"
            run_on(rig, f"from {body.__module__} import {body.__name__}\n{call}", **env)

        test.body, test.__signature__ = body, inspect.signature(body)
        full = {name: () if name == "mps" else pytest.mark.full for name in names}
        return pytest.mark.parametrize("rig", [pytest.param(n, marks=full[n]) for n in names])(test)

    return decorate


def environment(name):
    """The variables that put a process, such as the command line's, on a stand-in."""
    env = {"PINLANE_ACCELERATOR": name, "PYTHONWARNINGS": _WARNINGS}
    if name in _LIBRARIES:
        folders = [str(_build(soname, *how).parent) for soname, how in _LIBRARIES[name].items()]
        env["LD_LIBRARY_PATH"] = os.pathsep.join([*folders, os.getenv("LD_LIBRARY_PATH", "")])
    return env


_WARNINGS = "error,ignore:This DataLoader will create,ignore:This process"


def install(name):
    """Inside the rig's process: set it up, and return what stands for the user's device code."""
    if name == "mps":
        from tests.backends.rigs.fake_apple import FakeApple

        return FakeApple()
    if name == "xpu":
        from tests.backends.rigs.fake_xpu import FakeXpu

        return FakeXpu()
    if name == "torch":
        from tests.backends.rigs.lockdev import Lockdev

        return Lockdev()
    from tests.backends.rigs.standins import CudaStandIn, HipStandIn

    library = ctypes.CDLL(next(iter(_LIBRARIES[name])))
    return (CudaStandIn if name == "cuda" else HipStandIn)(library)


@functools.cache
def _build(soname, source, package, header):
    files = next(iter(metadata.distributions(name=package, path=[*sys.path, APART]))).files
    found = next(f for f in files if f.match(f"include/{header}")).locate()
    include = str(found).removesuffix(header)
    parts = (_HERE / source, _HERE / "standin.h", found)
    key = hashlib.sha256(b"".join(Path(part).read_bytes() for part in parts)).hexdigest()[:12]
    library = Path(tempfile.gettempdir(), f"pinlane-standin-{os.getuid()}-{key}", soname)
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Werror", "-isystem", include]
        links = [f"-Wl,-soname,{soname}", "-Wl,-Bsymbolic", "-ldl"]
        subprocess.run(["gcc", *flags, _HERE / source, "-o", partial, *links], check=True)
        partial.rename(library)
    return library
