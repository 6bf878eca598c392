"""tests/gpu itself, run on what stands in for a device here. This says nothing of real GPUs."""

import os
import subprocess
import sys

import pytest

from tests.backends.rigs import environment
from tests.support import ROOT

pytestmark = pytest.mark.full

FAKE_DEVICE = "tests.backends.rigs.fake_graphs"
FAKE_VENDOR = "tests.backends.rigs.fake_vendor"


def run_suite(*options, status=0, **env):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "tests/gpu", "-m", "gpu", "-sq", *options],
        env=os.environ | env,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def test_it_says_when_there_is_no_device():
    output = run_suite(PINLANE_ACCELERATOR="host")
    assert "NO DEVICE, so nothing was tested" in output
    assert "passed" not in output


def test_all_of_it_runs_on_a_fake_torch_device():
    output = run_suite("-p", FAKE_DEVICE, "-k", "not test_driver")  # torch hides the driver
    assert "Ran on the torch accelerator" in output
    assert "skipped" not in output


@pytest.mark.parametrize(("name", "passed"), [("opencl", 2), ("cuda", 4), ("rocm", 2)])
def test_what_needs_no_torch_device_runs_without_one(name, passed):
    output = run_suite(**environment(name))
    assert f"Ran on the {name} accelerator" in output
    assert f"{passed} passed" in output


@pytest.mark.parametrize(
    ("options", "accelerator", "reason"),
    [
        (["-k", "conforms or lent"], "host", "no test ran on a device"),
        (["-k", "lent", "-p", FAKE_DEVICE], "", "the torch backend ran, not a vendor's"),
        (["-k", "compile", "-p", FAKE_VENDOR], "mps", "no test saw the loader lend a slot"),
    ],
)
def test_make_test_gpu_fails_when_it_proved_nothing(options, accelerator, reason):
    output = run_suite("--require-gpu", *options, status=1, PINLANE_ACCELERATOR=accelerator)
    assert f"FAILED --require-gpu: {reason}" in output
    assert " failed" not in output.splitlines()[-1], "only the missing proof fails this run"


def test_the_tests_of_lending_run_on_a_fake_vendors_backend():
    options = "--require-gpu", "-p", FAKE_VENDOR, "-k", "test_lending"
    output = run_suite(*options, PINLANE_ACCELERATOR="mps")
    assert "skipped" not in output
