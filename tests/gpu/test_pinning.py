"""The driver keeps the contract, and torch agrees on what is pinned."""

import pytest
import torch

import pinlane
from pinlane.testing import check_accelerator
from tests.gpu.support import BATCHES, load

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch_can_tell(device):
    if device.type == "mps":
        pytest.skip("torch calls no host memory pinned on mps")


def test_the_backend_conforms(hooks):
    check_accelerator(hooks)


def test_its_fences_cover_torchs_copies(hooks, device, long_kernel):
    def start_copy(array, side_stream):
        with torch.Stream(device) if side_stream else torch.accelerator.current_stream():
            long_kernel()
            moved = torch.from_numpy(array).to(device, non_blocking=True)
        return lambda: (torch.accelerator.synchronize(), moved.cpu().numpy())[1]

    check_accelerator(hooks, start_copy=start_copy)


@pytest.mark.usefixtures("torch_can_tell")
@pytest.mark.parametrize("options", [{}, {"num_workers": 0}, {"fence": "current_stream"}], ids=str)
def test_torch_calls_our_batches_pinned(options):
    with load(**options) as loader:
        answers = [leaf.is_pinned() for batch in loader for leaf in batch]
        assert answers == [True] * 2 * BATCHES
        assert loader.stats().unpinned_batches == 0


@pytest.mark.usefixtures("torch_can_tell")
def test_torch_and_pinlane_know_each_others_memory():
    assert pinlane.pin_memory(torch.ones(1 << 20))[1000:].is_pinned()
    assert pinlane.is_pinned(torch.ones(8).pin_memory())
    assert not pinlane.is_pinned(torch.ones(8))
