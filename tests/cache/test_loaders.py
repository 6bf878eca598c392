"""`cache=` in a loader: the same batches, with one copy for all its workers and epochs."""

import asyncio
import concurrent.futures
import os
import pickle
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

import pinlane
from pinlane.cache.settings import CacheSettings
from pinlane.system import limits
from tests.cache.support import Photos, counts, load_array, noise, write_jpegs
from tests.support import assert_same

COUNT = 8
IMAGE_BYTES = 260 * 200 * 4


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_jpegs(tmp_path_factory.mktemp("photos"), COUNT)


def epochs(loader, count=2):
    torch.manual_seed(0)
    return [list(loader) for _ in range(count)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.full
        ),
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "forkserver"}, marks=pytest.mark.full
        ),
    ],
    ids=str,
)
def test_the_batches_are_torchs_and_the_second_epoch_only_hits(paths, size, options):
    forked = {name: value for name, value in options.items() if "context" not in name}
    expected = epochs(torch.utils.data.DataLoader(Photos(paths), 2, True, **forked))
    with pinlane.DataLoader(Photos(paths), 2, True, cache=size, **options) as loader:
        assert_same(epochs(loader), expected)
        assert counts(loader) == (COUNT, COUNT)
        assert loader.stats().cache_bytes == COUNT * (IMAGE_BYTES + 64)
        assert "8 hits, 8 misses, 1.6 MiB" in str(loader.stats())


class AsyncPhotos(Photos):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return super().__getitem__(index)


class PooledPhotos(Photos):
    def __getitems__(self, indices):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return list(pool.map(self.__getitem__, indices))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, paths, random):
        self.photos = Photos(paths, random)

    def __iter__(self):
        return (self.photos[index] for index in range(COUNT))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Photos, {"concurrency": 3}),
        (Photos, {"concurrency": 3, "num_workers": 2}),
        (Photos, {"seed": 1, "num_workers": 2}),
        (AsyncPhotos, {"concurrency": 3}),
        (AsyncPhotos, {"num_workers": 1}),
        (PooledPhotos, {"num_workers": 1}),
        (Stream, {"num_workers": 1}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_every_way_of_fetching_uses_it(paths, size, kind, options):
    expected = epochs(torch.utils.data.DataLoader(Photos(paths, random=False), 2))
    with pinlane.DataLoader(kind(paths, random=False), 2, cache=size, **options) as loader:
        assert_same(epochs(loader), expected)
        assert counts(loader) == (COUNT, COUNT)


def decode_all(paths):
    return [np.array(Image.open(path).convert("L")) for path in paths]


def test_a_collate_fn_uses_it_and_a_later_loader_finds_the_entries(paths, size):
    for expected in ((0, COUNT), (COUNT, 0)):
        loader = torch.utils.data.DataLoader(paths, COUNT, num_workers=1, collate_fn=decode_all)
        with pinlane.install(cache=size):
            assert_same(list(loader), [decode_all(paths)])
            assert counts(loader) == expected


def test_a_full_cache_keeps_what_it_has(paths, size, tmp_path):
    limit = int(3.5 * IMAGE_BYTES)
    expected = epochs(torch.utils.data.DataLoader(Photos(paths), 2, True), 3)
    loader = torch.utils.data.DataLoader(Photos(paths), 2, True)
    pinlane.adopt(loader, cache=limit, cache_dir=tmp_path)
    assert_same(epochs(loader, 3), expected)
    assert counts(loader) == (2 * 3, 3 * COUNT - 2 * 3)
    assert list(tmp_path.iterdir()) == []


class Mixed(Photos):
    def __getitem__(self, index):
        volume = load_array(self.paths[index].with_suffix(".npy"))
        volume += 1
        return super().__getitem__(index), volume


def test_rewritten_files_are_read_again(size, tmp_path):
    paths = write_jpegs(tmp_path, 2)
    dataset = Mixed(paths, random=False)
    options = {"num_workers": 1, "persistent_workers": True, "cache": size}
    with pinlane.DataLoader(dataset, 2, **options) as loader:
        for seed in (5, 6):
            noise(seed).save(paths[0])
            for path in paths:
                np.save(path.with_suffix(".npy"), np.full(4, seed))
            assert_same(epochs(loader), epochs(torch.utils.data.DataLoader(dataset, 2)))


def test_a_full_disk_warns_once_and_changes_no_batch(paths, size, tmp_path, monkeypatch):
    write = os.pwrite

    def write_to_a_small_disk(descriptor, data, position):
        if position + len(data) > 2.5 * IMAGE_BYTES:
            raise OSError(28, "No space left on device")
        return write(descriptor, data, position)

    expected = epochs(torch.utils.data.DataLoader(Photos(paths), 2, num_workers=1))
    monkeypatch.setattr(os, "pwrite", write_to_a_small_disk)
    loader = pinlane.DataLoader(Photos(paths), 2, num_workers=1, cache=size, cache_dir=tmp_path)
    with warnings.catch_warnings(record=True) as caught, loader:
        warnings.simplefilter("always", RuntimeWarning)
        assert_same(epochs(loader), expected)
    (warning,) = caught
    assert "No space left" in str(warning.message)
    assert counts(loader)[0] == 2


@pytest.mark.parametrize("cache", [True, 0, -1, 8, 1.5, "lots", "unlimited", "99999999TiB", []])
def test_a_bad_size_is_refused(cache):
    with pytest.raises(ValueError, match="cache must be a size such as '8GiB'"):
        pinlane.DataLoader(range(4), cache=cache)


def test_a_cache_that_cannot_be_made_is_refused_before_any_fetch(size, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="cache_dir needs a size"):
        pinlane.install(cache_dir=tmp_path)
    with pytest.raises(ValueError, match="a folder that exists"):
        iter(pinlane.DataLoader(range(4), cache=size, cache_dir=tmp_path / "absent"))
    monkeypatch.setattr(limits, "cgroup_memory", lambda: (2**30, 2**30 - size // 2))
    with pytest.raises(ValueError, match=r"does not fit in memory.* free of 1.0 GiB.*cache_dir"):
        iter(pinlane.DataLoader(range(4), num_workers=1, cache=size))


def test_settings_that_are_pickled_for_another_host_carry_no_store(size):
    settings = CacheSettings(size)
    before = pickle.dumps(settings)
    store = settings.open()
    assert pickle.dumps(settings) == before
    assert pickle.loads(before).open() is store
