"""OpenCV and Hugging Face's Image column, each with its own way to decode."""

import numpy as np
import pytest
import torch

import pinlane
from pinlane.cache.scope import serving
from tests.cache.support import counts, noise, write_jpegs
from tests.support import assert_same, run_python

pytestmark = pytest.mark.full


def check_opencv(folder, size):
    import cv2

    from pinlane.cache.access import CacheAccess
    from pinlane.cache.settings import CacheSettings

    access, original = CacheAccess(CacheSettings(size)), cv2.imread
    (path,) = write_jpegs(folder, 1)
    (cut := folder / "cut.jpg").write_bytes(path.read_bytes()[:9000])
    (junk := folder / "junk.jpg").write_bytes(b"junk")

    def read_all():
        images = [
            cv2.imread(str(path)),
            cv2.imread(path, cv2.IMREAD_GRAYSCALE),
            cv2.imread(str(path), flags=cv2.IMREAD_REDUCED_COLOR_2),
            cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR),
            cv2.imread(str(cut)),
            cv2.imread(str(junk)),
            cv2.imread(str(folder / "absent.jpg")),
        ]
        cv2.bitwise_not(images[0], dst=images[0])
        return images

    for seed in (1, 2):
        noise(seed).save(path)
        expected = read_all()
        with serving(access):
            assert_same(read_all(), expected)
            access.report()
            assert_same(read_all(), expected)
        assert access.report()[0] == sum(image is not None for image in expected) >= 4
    assert cv2.imread is original


def test_opencv(tmp_path, size):
    """In a process of its own, since importing OpenCV changes the environment's library path."""
    run_python(f"""
        from pathlib import Path
        from tests.cache.test_libraries import check_opencv
        check_opencv(Path({str(tmp_path)!r}), {size})
    """)


def as_arrays(rows):
    return {"image": [np.array(image.convert("RGB")) for image in rows["image"]]}


def test_a_hugging_face_image_column(tmp_path, size):
    import datasets

    images = [{"bytes": path.read_bytes(), "path": None} for path in write_jpegs(tmp_path, 4)]
    features = datasets.Features({"image": datasets.Image()})
    dataset = datasets.Dataset.from_dict({"image": images}, features).with_transform(as_arrays)
    expected = list(torch.utils.data.DataLoader(dataset, 2))
    with pinlane.DataLoader(dataset, 2, num_workers=1, cache=size) as loader:
        assert_same([list(loader), list(loader)], [expected, expected])
        assert counts(loader) == (4, 4)
