"""Real libraries that make their own loaders, under `install()` and `pinlane run`."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import pinlane
from tests.integrations.compare import assert_driven_alike, losses_under_both
from tests.support import run_python

pytestmark = [
    pytest.mark.vision,
    pytest.mark.usefixtures("host"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*"),
]
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


def test_a_timm_script_has_the_same_losses(image_folder, tmp_path):
    script = Path(__file__).with_name("plain_timm.py")
    theirs, ours, table = losses_under_both(script, tmp_path, image_folder)
    assert ours == theirs
    assert len(set(ours)) == 10
    assert len(re.findall(r"plain_timm.py:\d+ via timm +8 ", table)) == 2, table


def test_a_timm_script_has_the_same_losses_fused_and_cached(image_folder, tmp_path):
    script = Path(__file__).with_name("plain_timm.py")
    flags = ["--fuse-transforms", "--cache", "64MiB"]
    theirs, ours, table = losses_under_both(script, tmp_path, image_folder, flags=flags)
    assert ours == theirs
    assert len(set(ours)) == 10
    assert "It had 32 cache hits and 0 misses." in table  # validation reads the same files
    said = " ".join(table.split())
    assert "Fused: RandomResizedCropAndInterpolation, RandomHorizontalFlip" in said, table
    assert "Fused: Resize, CenterCrop" in said, table


@pytest.mark.parametrize(
    "options", [{}, {"use_prefetcher": False}, {"use_multi_epochs_loader": True}], ids=str
)
def test_timm(image_folder, options):
    from timm.data import create_dataset, create_loader

    options = options | {"auto_augment": "rand-m9", "num_workers": 2, "device": torch.device("cpu")}
    assert_driven_alike(
        lambda: create_loader(create_dataset("", str(image_folder)), 64, 4, True, **options)
    )


@with_and_without_workers
def test_image_folder_with_v2_transforms_and_cutmix(image_folder, workers):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    steps = [v2.ToImage(), v2.RandomResizedCrop(64), v2.ToDtype(torch.float32, scale=True)]
    dataset, mix = ImageFolder(image_folder, v2.Compose(steps)), v2.CutMix(num_classes=2)
    for collate_fn in (None, lambda samples: mix(*default_collate(samples))):
        options = {"num_workers": workers, "collate_fn": collate_fn}
        assert_driven_alike(lambda options=options: DataLoader(dataset, 4, True, **options))


@with_and_without_workers
@pytest.mark.parametrize("kind", ["DataLoader", "ThreadDataLoader"])
def test_monai(kind, workers):
    from monai import data, transforms

    def make():
        volumes = [
            {"image": data.MetaTensor(torch.rand(1, 32, 32, 32), torch.eye(4) * (n + 1)), "id": n}
            for n in range(6)
        ]
        steps = [
            transforms.RandFlipd("image", 0.5),
            transforms.RandSpatialCropSamplesd("image", 28, num_samples=2),
        ]
        dataset = data.Dataset(volumes, transforms.Compose(steps))
        return getattr(data, kind)(dataset, batch_size=2, shuffle=True, num_workers=workers)

    def plain(batch):
        image = batch["image"]
        history = repr(image.applied_operations)
        return type(image), image.as_tensor(), image.affine, re.sub(r"id: \d+", "", history)

    assert_driven_alike(make, plain)


def test_monais_thread_workers_stay_with_torch():
    run_python("""
        import pytest, pinlane
        from monai.data import ThreadDataLoader

        loader = ThreadDataLoader([0, 1, 2], use_thread_workers=True, num_workers=1)
        with pinlane.install(), pytest.warns(RuntimeWarning, match="threads, not processes"):
            assert [batch.item() for batch in loader] == [0, 1, 2]
    """)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # its open shards
@with_and_without_workers
def test_webdataset(tmp_path, workers):
    import webdataset

    for shard in range(4):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as writer:
            for number in range(4 * shard, 4 * shard + 4):
                writer.write({"__key__": f"{number}", "npy": np.full(9000, number), "cls": number})

    def make():
        shards = webdataset.WebDataset(
            f"{tmp_path}/{{0..3}}.tar", shardshuffle=4, detshuffle=True, seed=0
        )
        samples = shards.shuffle(4, seed=0).decode().to_tuple("npy", "cls").batched(2)
        return webdataset.WebLoader(samples, batch_size=None, num_workers=workers)

    for epoch in assert_driven_alike(make):
        assert sorted(int(n) for _, batch in epoch for n in batch[1]) == list(range(16))


@pytest.fixture
def chunks(tmp_path, monkeypatch):
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    from litdata.streaming import Cache

    cache = Cache(str(tmp_path), chunk_size=4)
    for number in range(16):
        cache[number] = {"id": number, "row": torch.full((9000,), number)}
    cache.done()
    cache.merge()
    return str(tmp_path)


@with_and_without_workers
def test_litdatas_dataset(chunks, workers):
    from litdata import StreamingDataset

    epochs = assert_driven_alike(
        lambda: DataLoader(StreamingDataset(chunks, shuffle=True), 2, num_workers=workers)
    )
    for epoch in epochs:
        assert sorted(int(n) for _, batch in epoch for n in batch["id"]) == list(range(16))


def test_litdatas_own_loader_stays_with_torch(chunks):
    from litdata import StreamingDataLoader, StreamingDataset

    loader = StreamingDataLoader(StreamingDataset(chunks), batch_size=8)
    with pinlane.install(), pytest.warns(RuntimeWarning, match="makes its own iterator"):
        assert [n for batch in loader for n in batch["id"].tolist()] == list(range(16))
