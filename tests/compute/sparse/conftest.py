import pytest

from pinlane.compute.sparse import on_scipy, on_torch


@pytest.fixture(params=["scipy", "torch"])
def kernels(request, monkeypatch):
    """Runs a test twice: the second time, CPU tensors take the path of a device's."""
    if request.param == "torch":
        monkeypatch.setattr(on_scipy, "combine", on_torch.combine)
    return request.param
