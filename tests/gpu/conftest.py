"""The tests here run on whatever real accelerator is present, and are skipped without one.

With `--require-gpu`, as in `make test-gpu`, the run fails unless it proved something of a GPU.
"""

import pytest
import torch

import pinlane
from tests.gpu.support import NAMED, VENDORS, LongKernel

_verdict = pytest.StashKey[str]()
_backend = pytest.StashKey[str]()
_lent = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail unless a vendor's backend ran on torch's device and lent the loader's slots",
    )


@pytest.fixture
def hooks(request, monkeypatch):
    if NAMED:
        monkeypatch.setenv("PINLANE_ACCELERATOR", NAMED)
    found = pinlane.current_accelerator()
    if found.name in ("host", "sim"):
        request.config.stash[_verdict] = (
            f"NO DEVICE, so nothing was tested: torch {torch.__version__} finds no accelerator. "
            "Run `pinlane doctor` to see why."
        )
        pytest.skip("there is no device")
    request.config.stash[_verdict] = (
        f"Ran on the {found.name} accelerator ({pinlane.device_info().name or 'unnamed device'}) "
        f"with torch {torch.__version__}."
    )
    return found


@pytest.fixture
def device(request, hooks):
    if hooks.torch_device_type is None:
        pytest.skip(f"the installed torch does not drive {hooks.name}")
    request.config.stash[_backend] = hooks.name
    yield torch.device(hooks.torch_device_type, torch.accelerator.current_device_index())
    pinlane.synchronize()


@pytest.fixture
def long_kernel(device):
    return LongKernel(device)


@pytest.fixture
def note_lent_slots(request):
    """A function for a test to call once it has seen lent slots reach the device intact."""
    return lambda: request.config.stash.__setitem__(_lent, True)


def _missing_proof(config):
    """Why this run does not count as one on a GPU, if it has to."""
    if not config.getoption("--require-gpu"):
        return None
    backend = config.stash.get(_backend, None)
    if backend is None:
        return "no test ran on a device of torch's"
    if backend not in VENDORS:
        return f"the {backend} backend ran, not a vendor's own. `pinlane doctor` says why"
    if backend != "xpu" and _lent not in config.stash:  # xpu cannot register, so it always copies
        return "no test saw the loader lend a slot"
    return None


def pytest_sessionfinish(session):
    if _missing_proof(session.config):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if _verdict in config.stash:
        terminalreporter.write_line(config.stash[_verdict], bold=True)
    if reason := _missing_proof(config):
        terminalreporter.write_line(f"FAILED --require-gpu: {reason}.", red=True, bold=True)
