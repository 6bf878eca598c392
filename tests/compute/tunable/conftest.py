import pytest

from pinlane.system import torch_private


@pytest.fixture
def onednn_calls(monkeypatch):
    """The shape of the input of each call that reaches the real oneDNN kernel."""
    real, calls = torch_private.onednn_linear, []

    def counted(a, *rest):
        calls.append(tuple(a.shape))
        return real(a, *rest)

    monkeypatch.setattr(torch_private, "onednn_linear", counted)
    return calls
