"""`fuse_transforms=True` gives torch's batches, wherever the pipeline is and however it is read."""

import copy
import pickle

import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, get_worker_info

import pinlane.vision
from tests.vision.support import NORMALIZE, assert_same, recipes, seed_all

pytestmark = pytest.mark.vision


@pytest.fixture
def folder(image_folder):
    from torchvision.datasets import ImageFolder

    return lambda transform, **more: ImageFolder(image_folder, transform, **more)


def epochs(kind, dataset, count=1, between=None, **options):
    seed_all(0)
    loader = kind(dataset, **{"batch_size": 5} | options)
    batches = []
    for _ in range(count):
        batches += [copy.deepcopy(batch) for batch in loader]
        if between:
            between(dataset)
    if kind is not pinlane.DataLoader:
        return batches, None
    with loader:
        return batches, loader.stats().fused


def compare(make_dataset, **options):
    """Check the batches against torch's, and return `stats().fused`."""
    theirs, _ = epochs(torch.utils.data.DataLoader, make_dataset(), **options)
    state = torch.get_rng_state()
    ours, fused = epochs(pinlane.DataLoader, make_dataset(), fuse_transforms=True, **options)
    assert_same(ours, theirs)
    assert torch.equal(torch.get_rng_state(), state)
    return fused


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["v1", "v2", "v2 pure", "preset", "timm", "timm prefetcher"])
def test_batches_are_torchs(folder, name, workers):
    fused = compare(lambda: folder(recipes(64)[name]), num_workers=workers, shuffle=True)
    assert fused.startswith("Fused: ")
    assert ("ran as written" in fused) == name.startswith("timm")


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_the_kernel_writes_the_rows_of_the_slot(folder, name, monkeypatch):
    def refuse(*arguments, **named):
        raise AssertionError("a sample was copied")

    dataset = ConcatDataset([Subset(folder(recipes(64)[name]), range(3))] * 3)
    theirs, _ = epochs(torch.utils.data.DataLoader, dataset, num_workers=1)
    monkeypatch.setattr("pinlane.loader.collate.rows.plan", refuse)
    monkeypatch.setattr(torch, "stack", refuse)
    assert_same(epochs(pinlane.DataLoader, dataset, num_workers=1, fuse_transforms=True)[0], theirs)


class Keeps(Dataset):
    """Keeps each result for later epochs, and computes with it."""

    def __init__(self, inner):
        self.inner = inner
        self.kept = {}

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        if index not in self.kept:
            self.kept[index] = self.inner[index][0]
        return self.kept[index], self.kept[index].mean()


@pytest.mark.parametrize("name", ["v1", "v2 pure"])
def test_a_dataset_may_keep_its_results(folder, name):
    options = {"num_workers": 1, "persistent_workers": True, "shuffle": True}
    compare(lambda: Keeps(folder(recipes(64)[name])), count=3, **options)


def test_a_batch_of_fused_and_other_samples(folder):
    from PIL import Image

    def load(path):
        with Image.open(path) as image:
            return image.convert("YCbCr" if path.endswith(("0.jpg", "3.jpg")) else "RGB")

    fused = compare(lambda: folder(recipes(64)["v1"], loader=load), num_workers=1)
    assert "Fused: " in fused
    assert "mode is YCbCr" in fused


@pytest.mark.filterwarnings("ignore:The DataLoader left")
def test_a_skipped_sample_leaves_no_row(folder):
    def fails_sometimes(label):
        if torch.rand(1) < 0.25:
            raise ValueError("bad label")
        return label

    dataset = folder(recipes(64)["v1"], target_transform=fails_sometimes)
    options = {"num_workers": 1, "max_skipped_samples": 16, "batch_size": 8}
    theirs, _ = epochs(pinlane.DataLoader, dataset, **options)
    assert sum(len(labels) for _, labels in theirs) < len(dataset)
    assert_same(epochs(pinlane.DataLoader, dataset, fuse_transforms=True, **options)[0], theirs)


class Stream(IterableDataset):
    """Builds its pipeline anew for each epoch, where no attribute leads to it."""

    def __init__(self, images):
        self.images = images

    def __iter__(self):
        pipeline = recipes(64)["v1"]
        return ({"image": pipeline(image)} for image, _ in self.images)


def test_a_pipeline_is_found_wherever_it_is_called(folder):
    pipeline = recipes(64)["v1"]

    def collate(samples):
        return torch.stack([pipeline(image) for image, _ in samples])

    assert "Fused: " in compare(lambda: Stream(folder(None)), num_workers=1)
    assert "Fused: " in compare(lambda: folder(lambda image: (pipeline(image), pipeline(image))))
    assert "Fused: " in compare(lambda: folder(None), collate_fn=collate, num_workers=1)


def test_a_sequential_is_fused_in_workers(folder):
    steps = recipes(64)["v2"].transforms
    assert "Fused: " in compare(lambda: folder(torch.nn.Sequential(*steps)), num_workers=1)


def test_stats_include_a_pipeline_that_fuses_itself(folder):
    dataset = folder(pinlane.vision.fuse(recipes(64)["v1"]))
    assert epochs(pinlane.DataLoader, dataset, fuse_transforms=True)[1].startswith("Fused: ")


def test_stats_say_when_there_is_no_pipeline():
    assert "no Compose" in compare(lambda: range(4))
    assert epochs(pinlane.DataLoader, range(4))[1] == ""


def edit(dataset):
    steps = dataset.transform.transforms
    steps[0].size = (48, 72)
    steps[-1].mean[1] += 0.25
    steps.insert(1, recipes(64)["vertical flip"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 1},
        {"num_workers": 1, "persistent_workers": True},
        {"num_workers": 1, "worker_init_fn": lambda _: edit(get_worker_info().dataset)},
    ],
    ids=["no workers", "new workers", "persistent workers", "in worker_init_fn"],
)
def test_an_edit_between_epochs_does_what_it_does_in_torch(folder, options):
    compare(lambda: folder(recipes(64)["v1"]), count=2, between=edit, **options)


def test_nothing_of_the_users_is_changed(folder):
    from torchvision import transforms
    from torchvision.transforms import v2

    def methods():
        return transforms.Compose.__call__, v2.Compose.forward, torch.nn.Sequential.forward

    dataset = folder(recipes(64)["v1"])
    before = methods(), pickle.dumps(dataset)
    for _ in pinlane.DataLoader(dataset, batch_size=8, fuse_transforms=True):
        assert (methods(), pickle.dumps(dataset)) == before


class Async(Keeps):
    async def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize(
    ("name", "wrap", "options"),
    [
        ("v1", None, {"seed": 3, "num_workers": 2}),
        ("validation", None, {"concurrency": 3}),
        ("validation", None, {"concurrency": 3, "num_workers": 1}),
        ("validation", Async, {"concurrency": 3}),
        ("v1", None, {"num_workers": 1, "multiprocessing_context": "spawn"}),
    ],
    ids=["seed", "threads", "threads in a worker", "tasks", "spawn"],
)
def test_other_options_give_the_same_batches(folder, name, wrap, options):
    dataset = folder(recipes(64)[name])
    dataset = wrap(dataset) if wrap else dataset
    forked = {key: value for key, value in options.items() if key != "multiprocessing_context"}
    theirs, _ = epochs(pinlane.DataLoader, dataset, **forked)
    ours, fused = epochs(pinlane.DataLoader, dataset, fuse_transforms=True, **options)
    assert_same(ours, theirs)
    assert fused.startswith("Fused: ")


def test_images_from_the_cache(folder):
    dataset = folder(recipes(64)["v1"])
    theirs, _ = epochs(torch.utils.data.DataLoader, dataset, count=2, num_workers=1)
    seed_all(0)
    options = {"num_workers": 1, "fuse_transforms": True, "cache": "64MiB"}
    with pinlane.DataLoader(dataset, 5, **options) as loader:
        assert_same([copy.deepcopy(batch) for _ in range(2) for batch in loader], theirs)
        assert loader.stats().cache_hits >= len(dataset)
        assert "as written" not in loader.stats().fused


def test_adopt_takes_the_option(folder):
    loader = torch.utils.data.DataLoader(folder(recipes(64)["validation"]), batch_size=8)
    theirs = list(loader)
    adopted = pinlane.adopt(loader, fuse_transforms=True)
    assert_same(list(adopted), theirs)
    assert "transforms          Fused: Resize, CenterCrop" in str(pinlane.loader_stats(adopted))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_difference_turns_fusing_off(folder, workers, wrong_kernel):
    from torchvision import transforms as v1

    steps = [v1.RandomResizedCrop(64), v1.ToTensor(), v1.Normalize(*NORMALIZE)]
    with pytest.warns(RuntimeWarning, match="Fused transforms are off") as caught:
        fused = compare(lambda: folder(v1.Compose(steps)), num_workers=workers)
    assert len([warning for warning in caught if "Fused" in str(warning.message)]) == 1
    assert "differed" in fused
