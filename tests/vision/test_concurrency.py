"""`concurrency=` on libraries that keep state of their own: images and labels stay in step."""

import os
import time

import numpy as np
import pytest
import torch

from pinlane import DataLoader

pytestmark = pytest.mark.vision
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # importing it would ask the network

COUNT = 48


def picture(index):
    return np.random.default_rng(index).integers(256, size=(24, 24), dtype=np.uint8)


def monai_dataset():
    from monai import data, transforms

    def read(image):
        time.sleep(0.002)  # between a transform's draw and its use of it, others get their turn
        return image

    keys = ["image", "label"]
    steps = [
        transforms.RandLambdad(keys, read, prob=0.5),
        transforms.RandSpatialCropd(keys, (16, 16)),
        transforms.RandFlipd(keys, prob=0.5, spatial_axis=0),
        transforms.RandRotate90d(keys, prob=0.5),
    ]
    pipeline = transforms.Compose(steps).set_random_state(0)
    return data.Dataset([dict.fromkeys(keys, picture(n)[None]) for n in range(COUNT)], pipeline)


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        import albumentations

        def read(image, **_):
            time.sleep(0.002)
            return image

        steps = [
            albumentations.RandomCrop(16, 16),
            albumentations.Lambda(image=read),
            albumentations.OneOf([albumentations.HorizontalFlip(), albumentations.Transpose()]),
            albumentations.RandomRotate90(),
        ]
        self.transform = albumentations.Compose(steps, seed=0)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        result = self.transform(image=picture(index), mask=picture(index))
        return {"image": result["image"].copy(), "label": result["mask"].copy()}


def epoch(dataset, **options):
    def collate(samples):
        return np.array([[np.asarray(s["image"]), np.asarray(s["label"])] for s in samples])

    return np.concatenate(list(DataLoader(dataset, 8, collate_fn=collate, **options)))


@pytest.mark.filterwarnings("ignore:Using lambda is incompatible")
@pytest.mark.parametrize("make", [monai_dataset, Augmented])
def test_labels_match_their_images_and_a_seed_gives_the_same_as_without_threads(make):
    dataset = make()
    alone = epoch(dataset, seed=1)
    for workers in (0, 2):
        unseeded = epoch(dataset, num_workers=workers, concurrency=8)
        assert np.array_equal(unseeded[:, 0], unseeded[:, 1])
        assert np.array_equal(epoch(dataset, num_workers=workers, concurrency=8, seed=1), alone)


PIPELINE = None


def test_a_pipeline_in_a_global_is_refused(monkeypatch):
    class Global(Augmented):
        def __getitem__(self, index):
            return PIPELINE(self.records[index])

    dataset, original = Global.__new__(Global), monai_dataset()
    dataset.records = original.data
    monkeypatch.setitem(globals(), "PIPELINE", original.transform)
    with pytest.raises(ValueError, match=r"concurrency\.PIPELINE, which keeps each call's"):
        epoch(dataset, concurrency=2)


class Rows(torch.utils.data.Dataset):
    def __init__(self, source, read):
        self.source, self.read, self.handle = source, read, None

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if self.handle is None:
            self.handle = self.source()
        return self.read(self.handle, index)


def test_one_hdf5_file_serves_all_threads(tmp_path, monkeypatch):
    import h5py

    monkeypatch.setattr("pinlane.loader.fetch.threads._GRACE_SECONDS", 60)  # for a slow machine
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = np.arange(COUNT)
    dataset = Rows(lambda: h5py.File(tmp_path / "rows.h5"), lambda f, n: (f["rows"][n], id(f)))
    ((rows, files),) = DataLoader(dataset, COUNT, concurrency=8)
    with dataset.handle:
        assert (rows.tolist(), set(files.tolist())) == (list(range(COUNT)), {id(dataset.handle)})


def test_each_thread_opens_a_video_for_itself_and_an_open_one_is_refused(tmp_path):
    import cv2

    path = str(tmp_path / "frames.avi")
    writer = cv2.VideoWriter(
        path, cv2.CAP_OPENCV_MJPEG, cv2.VideoWriter_fourcc(*"MJPG"), 9, (32, 32)
    )
    for index in range(COUNT):
        writer.write(np.full((32, 32, 3), 5 * index, np.uint8))
    writer.release()

    def frame(video, index):
        video.set(cv2.CAP_PROP_POS_FRAMES, index)
        time.sleep(0.002)
        return round(video.read()[1].mean() / 5)

    dataset = Rows(lambda: cv2.VideoCapture(path), frame)
    alone = list(DataLoader(Rows(dataset.source, frame), None))
    assert len(set(alone)) > COUNT // 2
    assert list(DataLoader(dataset, None, concurrency=4)) == alone
    dataset.handle = dataset.source()
    with pytest.raises(ValueError, match=r"dataset\.handle, which is an open VideoCapture"):
        list(DataLoader(dataset, None, concurrency=4))


def test_each_thread_has_its_own_settings_in_a_tokenizer():
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()

    def length(tokenizer, index):
        tokenizer.enable_truncation(index + 1)
        time.sleep(0.002)
        return len(tokenizer.encode("a " * 99))

    dataset = Rows(None, length)
    dataset.handle = tokenizer
    assert list(DataLoader(dataset, None, concurrency=4)) == list(range(1, COUNT + 1))
