"""Real augmentation libraries, which keep generators of their own, follow the seed."""

import numpy as np
import pytest
import torch

import pinlane

pytestmark = [
    pytest.mark.vision,
    pytest.mark.usefixtures("host"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*"),
]
IMAGE = np.random.default_rng(0).integers(0, 255, (48, 48, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def no_update_check(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")


class Augmenting(torch.utils.data.Dataset):
    def __init__(self, *transforms):
        self.transforms = transforms

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return [transform(image=IMAGE)["image"] for transform in self.transforms]


def with_albumentations(seed=None):
    import albumentations as a

    one_of = a.OneOf([a.GaussNoise(), a.RandomBrightnessContrast()], p=1)
    steps = [a.RandomCrop(16, 16), a.HorizontalFlip(), one_of, a.GaussNoise(p=1)]
    return a.Compose(steps, seed=seed)


def with_monai():
    from monai import data, transforms

    steps = [
        transforms.RandSpatialCropd(["image", "label"], (16, 16)),
        transforms.RandFlipd(["image", "label"], 0.5),
        transforms.OneOf([transforms.RandGaussianNoised("image", 1.0, std=s) for s in (1, 2)]),
        lambda sample: [sample[key].as_tensor() for key in ("image", "label")],
    ]
    image = IMAGE.transpose(2, 0, 1).astype(np.float32)
    return data.Dataset([{"image": image, "label": image}] * 12, transforms.Compose(steps))


def two_epochs(dataset, **options):
    with pinlane.DataLoader(dataset, 4, shuffle=True, **options) as loader:
        batches = [batch for _ in range(2) for batch in loader]
    return [torch.cat(column) for column in zip(*batches, strict=True)]


def albumentations_dataset():
    return Augmenting(with_albumentations())


@pytest.mark.parametrize(
    ("make", "seed"),
    [(albumentations_dataset, 0), (albumentations_dataset, "auto"), (with_monai, 0)],
)
def test_batches_are_equal_for_any_workers_and_no_sample_repeats(make, seed):
    runs = []
    for workers, threads in [(0, 1), (1, 1), (3, 1), (0, 3), (2, 3)]:
        dataset = make()  # the library seeds itself from the system
        torch.manual_seed(0)
        runs.append(two_epochs(dataset, seed=seed, num_workers=workers, concurrency=threads)[0])
    assert [torch.equal(runs[0], run) for run in runs] == [True] * 5
    assert len(runs[0].unique(dim=0)) == 24


def test_the_steps_of_a_seeded_pipeline_are_not_all_applied_together():
    import albumentations as a

    steps = [a.HorizontalFlip(), a.VerticalFlip(), a.InvertImg()]
    (images,) = two_epochs(Augmenting(a.Compose(steps, seed=1)), seed=0)
    assert len(images.unique(dim=0)) > 4


def test_two_pipelines_with_one_seed_stay_in_step():
    dataset = Augmenting(*map(with_albumentations, (1, 1, 2)))
    image, mask, other = two_epochs(dataset, seed=0, num_workers=2)
    assert torch.equal(image, mask)
    assert len(torch.cat([image, other]).unique(dim=0)) == 48
