"""torchvision's datasets and transforms give the same batches under both loaders."""

import pytest
import torch

import pinlane
from tests.support import assert_same

pytestmark = pytest.mark.vision


@pytest.mark.parametrize("workers", [0, 2])
def test_random_transforms_draw_the_same_numbers(workers):
    from torchvision import datasets
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(24), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    dataset = datasets.FakeData(16, (3, 32, 32), transform=v2.Compose(steps))

    def epoch(loader_class):
        torch.manual_seed(0)
        return list(loader_class(dataset, 4, shuffle=True, num_workers=workers))

    assert_same(epoch(pinlane.DataLoader), epoch(torch.utils.data.DataLoader))
