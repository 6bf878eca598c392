import pytest
import torch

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


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """On a busy machine, torch's threads spend milliseconds of each call waiting for each other."""
    threads = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
