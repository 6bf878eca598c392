"""The loader on the stand-in drivers, while some stream never finishes."""

import faulthandler
import random
import warnings

import pytest
import torch

import pinlane
from tests.backends.rigs import under
from tests.loader.datasets import Table, filled

BATCH_BYTES = 1 << 20
BATCHES = 120


def varied(index):
    """Now and then it outgrows its slot, which leaves a registration to end."""
    return filled(index, BATCH_BYTES // 4 * (1 + index % 40) // 40 + 8192)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("torch_pool", [False, True])
@pytest.mark.parametrize("fence", ["all_streams", "current_stream"])
@under("cuda", "rocm")
def test_epochs_and_close_go_on_beside_an_endless_kernel(rig, workers, torch_pool, fence):
    faulthandler.dump_traceback_later(60, exit=True)
    if torch_pool:
        rig.fake_torch_build()
    rig.set_device(0)
    pinlane.set_memory_limit(32 * BATCH_BYTES)
    loader = pinlane.DataLoader(
        Table(BATCHES, varied), num_workers=workers, pin_memory=True, fence=fence
    )
    with rig.endless_kernel(), warnings.catch_warnings():
        if not torch_pool:  # at the limit it goes on unpinned
            warnings.filterwarnings("ignore", ".*not pinned")
        copies = [rig.read_later(batch) for _ in range(2) for batch in loader]
        unpinned = loader.stats().unpinned_batches
        loader.close()
        del loader
    rig.synchronize()
    assert [(copy.min(), copy.max()) for copy in copies] == [(n, n) for n in range(BATCHES)] * 2
    if torch_pool:
        assert unpinned == 0
        assert pinlane.memory_stats().peak_reserved_bytes < 24 * BATCH_BYTES
    pinlane.empty_cache()
    assert pinlane.memory_stats().reserved_bytes == 0


@under("cuda")
def test_lending_resumes_once_the_device_has_caught_up(rig):
    rig.fake_torch_build()
    rig.set_device(0)
    loader = pinlane.DataLoader(Table(40, filled), num_workers=2, pin_memory=True)
    batches = iter(loader)
    with rig.endless_kernel():
        lent = [rig.is_registered(next(batches)) for _ in range(20)]
        assert lent[0]
        assert not any(lent[8:])
        assert loader.stats().route.startswith("copied: the device is behind")
        assert loader.stats().device_wait_seconds == 0
    assert all([rig.is_registered(batch) for batch in batches][8:])
    assert loader.stats().route.startswith("lent")


def lognormal(index):
    return torch.zeros(int(50_000 * random.Random(index).lognormvariate(0, 1)))


@pytest.mark.parametrize("workers", [0, 2])
@under("cuda")
def test_varied_sizes_drain_the_device_at_most_once_in_200_warm_steps(rig, workers):
    rig.set_device(0)
    loader = pinlane.DataLoader(Table(2000, lognormal), num_workers=workers, pin_memory=True)
    unpins = [rig.count("unpins") for _ in loader]
    assert unpins[-1] - unpins[400] <= 1600 // 200
