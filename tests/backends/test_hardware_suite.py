"""tests/gpu itself, run on what stands in for a device here. This says nothing of real GPUs."""

import os
import subprocess
import sys

import pytest

from tests.backends.rigs import environment
from tests.support import ROOT

pytestmark = pytest.mark.full


def run_suite(*options, **env):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "tests/gpu", "-m", "gpu", "-sq", *options],
        env=os.environ | env,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_it_says_when_there_is_no_device():
    output = run_suite(PINLANE_ACCELERATOR="host")
    assert "NO DEVICE, so nothing was tested" in output
    assert "passed" not in output


def test_all_of_it_runs_on_a_fake_torch_device():
    output = run_suite("-p", "tests.backends.rigs.fake_graphs")
    assert "Ran on the torch accelerator" in output
    assert "skipped" not in output


@pytest.mark.parametrize(("name", "passed"), [("opencl", 2), ("cuda", 1)])
def test_what_needs_no_torch_device_runs_without_one(name, passed):
    output = run_suite(**environment(name))
    assert f"Ran on the {name} accelerator" in output
    assert f"{passed} passed" in output
