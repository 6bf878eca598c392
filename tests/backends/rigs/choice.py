"""The `rig` fixture: one test, run on every accelerator that can copy.

SYCL and the fake torch device need a process of their own. `rerun` starts one, in which the fixture
gives that rig alone.
"""

import os
import subprocess
import sys

import pytest

import pinlane
from tests.backends.rigs import gated
from tests.support import ROOT

CHOSEN = os.environ.get("TEST_RIG")
_HERE = ["sim", pytest.param("opencl", marks=pytest.mark.full)]


def _make(name):
    if name == "lazydev":
        from tests.backends.rigs.lazydev import Lazydev

        return Lazydev()
    return {"sim": gated.Sim, "opencl": gated.OpenCL, "xpu": gated.Sycl}[name]()


@pytest.fixture(params=[CHOSEN] if CHOSEN else _HERE)
def rig(request):
    made = _make(request.param)
    with pinlane.use_accelerator(made.name) as made.hooks:
        yield made
        pinlane.synchronize()


def rerun(name, *paths):
    """Run the tests of these files that use `rig` on the rig called `name`."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", name, *paths],
        env=os.environ | {"TEST_RIG": name} | (gated.SYCL_ON_THE_CPU if name == "xpu" else {}),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
