import pytest
import torch

from pinlane.compute.precision import scopes, state
from pinlane.compute.precision.layers import CUDNN, KEYS

START = state.State(
    {key: "tf32" if key in CUDNN else "none" for key in KEYS}, True, "highest", False
)


@pytest.fixture(autouse=True)
def known_state(monkeypatch):
    """Start as a process does after one export, and leave no setting behind."""
    monkeypatch.setattr(scopes, "_warned_of_emulation", True)
    before = state.read()
    torch.backends.cudnn.allow_tf32 = True
    state.write(START)
    yield
    state.write(before)
