import pytest
import torch

from pinlane.compute.sparse import on_scipy, on_torch


@pytest.fixture(params=["scipy", "torch"])
def kernels(request, monkeypatch):
    """Runs a test twice: the second time, CPU tensors take the path of a device's."""
    if request.param == "torch":
        monkeypatch.setattr(on_scipy, "combine", on_torch.combine)
    return request.param


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """On a busy machine, torch's threads spend milliseconds of each call waiting for each other."""
    threads = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
