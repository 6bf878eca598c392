"""`pinlane.check` on libraries that keep generators of their own."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import pinlane
from tests.checking.datasets import Rows

pytestmark = [pytest.mark.vision, pytest.mark.filterwarnings("ignore:.*torch.jit.*")]


def found(loader):
    torch.manual_seed(0)
    report = pinlane.check(loader, timeout=600)
    assert report.passed or report.findings, report
    return [(finding.kind, finding.attribute) for finding in report.findings]


def test_albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations

    image = np.arange(24 * 24, dtype=np.float32).reshape(24, 24)

    def loader(step, workers):
        transform = albumentations.Compose([step])
        rows = Rows(lambda self, index: self.transform(image=image)["image"], transform=transform)
        return DataLoader(rows, 4, num_workers=workers)

    crop = albumentations.RandomCrop(8, 8)
    path = "dataset.transform.transforms[0].py_random"
    assert found(loader(crop, 2)) == [("repeated_draws", path)]
    assert found(loader(crop, 0)) == [("not_repeatable", path)]
    with pinlane.install(seed="auto"):
        assert found(loader(crop, 2)) == []
    assert found(loader(albumentations.Resize(8, 8), 2)) == []  # it draws, to no effect


def test_monai_needs_its_own_loader():
    from monai import data, transforms

    crop = transforms.RandSpatialCrop(4).set_random_state(0)
    dataset = data.Dataset([torch.arange(4096.0).reshape(1, 64, 64)] * 32, crop)
    assert found(data.DataLoader(dataset, batch_size=4, num_workers=2)) == []
    expected = [("repeated_draws", "dataset.transform.transforms[0].R")]
    assert found(DataLoader(dataset, 4, num_workers=2)) == expected
