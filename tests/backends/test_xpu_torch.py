"""Registering through torch 2.16, on a strict fake of its XPU build."""

import numpy as np
import pytest
import torch

import pinlane
from pinlane.accelerator.fences import PASSED
from pinlane.testing import check_accelerator
from tests.backends.rigs import under
from tests.backends.test_loading import BATCHES, assert_safe_only_if, is_copied, load


def wrong(copies):
    assert len(copies) == BATCHES
    return sum(bool((copy.cpu() != n).any()) for n, copy in enumerate(copies, 1))


@pytest.mark.parametrize("fenced", [True, False])
@under("xpu")
def test_a_promise_of_the_current_stream_lends(rig, fenced):
    def run():
        copies = []
        with torch.Stream():
            for images, _ in load(fence="current_stream"):
                # Later ones go to torch's pool, since this device never catches up by itself.
                assert rig.is_registered(images) or len(copies) > 2
                copies.append(rig.read_later(images))
        rig.synchronize()
        return wrong(copies)

    if not fenced:
        pinlane.current_accelerator().record_on = lambda streams: PASSED
    assert_safe_only_if(fenced, run)
    assert 0 < rig.registrations < BATCHES


@under("xpu")
def test_device_lends_and_the_default_is_one_copy_into_torchs_pool(rig):
    assert all(is_copied(rig)(images) and images.is_pinned() for images, _ in load())
    assert rig.registrations == 0
    with load(device=0) as loader:
        assert wrong([images for images, _ in loader]) == 0
        assert loader.stats().route.startswith("lent")
    assert rig.registrations > 0
    pinlane.empty_cache()
    assert not rig.registered


@under("xpu")
def test_an_older_driver_costs_one_copy_and_one_warning(rig):
    rig.refuses = True
    with pytest.warns(RuntimeWarning, match="refused to register.*25.44") as said:
        batches = [images for images, _ in load(fence="current_stream")]
    assert len(said) == 1
    assert wrong(batches) == 0
    assert all(map(is_copied(rig), batches))
    with pytest.raises(pinlane.OutOfPinnedMemoryError, match=r"pin_memory\(\) instead"):
        pinlane.pin_in_place(torch.ones(9))


@under("xpu")
def test_arrays_that_share_pages_are_pinned_in_place(rig):
    arrays = [np.full(size, size) for size in (3, 700, 5, 100_001, 9)]
    stranger = arrays.pop(2)
    for array in arrays:
        assert pinlane.is_pinned(pinlane.pin_in_place(array))
    assert not pinlane.is_pinned(stranger)
    copies = [rig.read_later(torch.from_numpy(array)) for array in arrays]
    pinlane.unpin(arrays)
    assert not rig.registered
    for array in arrays:
        array[:] = 0
    assert all((copy.cpu() == len(copy)).all() for copy in copies)


@under("xpu")
def test_it_conforms(rig):
    def start(array, side_stream):
        with torch.Stream() if side_stream else torch.accelerator.current_stream():
            copy = rig.read_later(torch.from_numpy(array))
        return lambda: (rig.synchronize(), copy.cpu().numpy())[1]

    ran = check_accelerator(pinlane.current_accelerator(), start_copy=start)
    assert {"registering", "stream_fences", "synchronizing"} < set(ran)
