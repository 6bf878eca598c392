"""The tests here run on whatever real accelerator is present, and are skipped without one."""

import pytest
import torch

import pinlane
from tests.gpu.support import NAMED, LongKernel

_verdict = pytest.StashKey[str]()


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
def device(hooks):
    if hooks.torch_device_type is None:
        pytest.skip(f"the installed torch does not drive {hooks.name}")
    yield torch.device(hooks.torch_device_type, torch.accelerator.current_device_index())
    pinlane.synchronize()


@pytest.fixture
def long_kernel(device):
    return LongKernel(device)


def pytest_terminal_summary(terminalreporter, config):
    if _verdict in config.stash:
        terminalreporter.write_line(config.stash[_verdict], bold=True)
