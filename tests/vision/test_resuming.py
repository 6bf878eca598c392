"""Real streams that count their epochs, and real augmentations, resumed twice from many steps."""

import gc

import numpy as np
import pytest
import torch

from pinlane import DataLoader
from tests.loader.resume.every_step import check_exact

pytestmark = [
    pytest.mark.vision,
    pytest.mark.usefixtures("host"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*"),
    # WebDataset and LitData leave their files to the garbage collector.
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]
in_and_out_of_workers = pytest.mark.parametrize(
    ("options", "every"), [({}, 1), ({"num_workers": 2, "persistent_workers": True}, 4)]
)
SIZE = 24


@pytest.fixture(autouse=True)
def _collect_their_files():
    yield
    gc.collect()


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    import webdataset as wds

    folder = tmp_path_factory.mktemp("shards")
    for shard in range(4):
        with wds.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for number in range(shard, SIZE, 4):
                writer.write({"__key__": str(number), "cls": number})
    return str(folder / "{0..3}.tar")


def assert_whole_and_shuffled_anew(batches):
    epochs = [[n for e, batch in batches if e == epoch for n in batch] for epoch in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(SIZE))] * 3
    assert epochs[0] != epochs[1] != epochs[2]


def label_of(sample):
    return int(sample["cls"])


@in_and_out_of_workers
def test_webdatasets_seeded_shuffles(shards, options, every):
    import webdataset as wds

    def make():
        stream = wds.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=1)
        return DataLoader(stream.compose(wds.detshuffle(8, 4, seed=2)).map(label_of), 6, **options)

    assert_whole_and_shuffled_anew(check_exact(make, every=every))


def test_webdatasets_unseeded_shuffle_is_refused(shards):
    import webdataset as wds

    def make():
        return DataLoader(
            wds.WebDataset(shards, shardshuffle=False).shuffle(SIZE).map(label_of), 20
        )

    first, second = make(), make()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"detshuffle=True, \.shuffle\(n, seed=0\)"):
        iter(second)


@in_and_out_of_workers
def test_litdata(tmp_path, options, every):
    from litdata import StreamingDataset
    from litdata.streaming import Cache

    cache = Cache(str(tmp_path), chunk_size=6)
    for number in range(SIZE):
        cache[number] = number
    cache.done()
    cache.merge()

    def make():
        return DataLoader(StreamingDataset(str(tmp_path), shuffle=True), 6, **options)

    assert_whole_and_shuffled_anew(check_exact(make, every=every))


class Augmented(torch.utils.data.Dataset):
    def __init__(self, library):
        if library == "monai":
            from monai import transforms as t

            self.transform = t.Compose([t.RandFlip(0.5), t.RandGaussianNoise(1.0)])
            self.transform.set_random_state(0)
        else:
            import albumentations as a

            self.transform = a.Compose([a.HorizontalFlip(), a.GaussNoise(p=1.0)], seed=0)
        self.library = library

    def __len__(self):
        return 4

    def __getitem__(self, index):
        image = np.linspace(0, 1 / (index + 1), 27, dtype=np.float32).reshape(3, 3, 3)
        if self.library == "monai":
            return self.transform(image).as_tensor()
        return self.transform(image=image)["image"]


@in_and_out_of_workers
@pytest.mark.parametrize("library", ["monai", "albumentations"])
def test_track_rng_restores_the_generators_of_transforms(library, options, every, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    whole = check_exact(
        lambda: DataLoader(Augmented(library), 2, track_rng=True, **options), every=every
    )
    assert whole[0][1] != whole[2][1]
