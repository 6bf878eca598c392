import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """On a busy machine, torch's threads spend milliseconds of each call waiting for each other."""
    threads = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _needs_a_device(request):
    if request.node.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("there is no device")
