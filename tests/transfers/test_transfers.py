"""What holds on every accelerator."""

import dataclasses
import gc
import threading
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pinlane
from pinlane.transfers import in_flight
from pinlane.transfers.upload import UPLOADS_IN_FLIGHT, Uploader
from tests.backends.rigs import choice
from tests.support import assert_same

rig = choice.rig

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    image: torch.Tensor
    more: dict


def pinned(value, size=1024):
    return pinlane.pin_memory(torch.full((size,), float(value)))


def values(on_device):
    return set(pinlane.to_host(on_device).tolist())


def test_a_nest_comes_back_as_it_went_and_pinned(rig):
    parts = {"pair": Pair(torch.tensor(3), "text"), "empty": torch.empty(0, 3), "none": None}
    batch = Batch(torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), parts)
    moved = pinlane.to_device(batch)
    assert not pinlane.is_pinned(moved.image)
    back = pinlane.to_host(moved)
    assert_same(back, batch)
    assert back.image.stride() == batch.image.stride()
    assert pinlane.is_pinned(back)


@pytest.mark.parametrize("name", ["bool", "int8", "float16", "bfloat16", "complex128", "uint16"])
def test_dtypes_survive(rig, name):
    batch = [torch.arange(3, dtype=torch.uint8), torch.arange(7).to(getattr(torch, name))]
    assert_same(pinlane.to_host(pinlane.to_device(batch)), batch)


def test_lazy_signs_survive(rig):
    source = torch.randn(4, dtype=torch.complex64).conj()
    assert_same(pinlane.to_host(pinlane.to_device([source, source.imag])), [source, source.imag])


def test_numpy_arrays_of_any_layout_keep_their_values(rig):
    base = np.arange(24.0).reshape(4, 6)
    misaligned = np.arange(33, dtype=np.uint8)[1:].view(np.int32)
    field = np.ones(3, [("a", "i1"), ("b", "f4")])["b"]
    arrays = [base.T, base[::-1, ::2], base.astype(">f8"), misaligned, field, np.array(2.5)]
    for back, array in zip(pinlane.to_host(pinlane.to_device(arrays)), arrays, strict=True):
        np.testing.assert_array_equal(np.asarray(back), array)


def test_text_stays_on_the_host_in_memory_of_its_own(rig):
    names = np.array(["cat", "dog"])
    moved = pinlane.to_device({"names": names})["names"]
    assert moved.tolist() == ["cat", "dog"]
    assert not np.shares_memory(moved, names)


def test_dlpack_objects_travel_as_their_arrays(rig):
    source = torch.arange(4, dtype=torch.bfloat16)
    assert_same(pinlane.to_host(pinlane.to_device(pinlane.from_dlpack(source))), source)


@settings(max_examples=25)
@given(st.data())
def test_any_views_of_pinned_and_unpinned_memory_arrive(rig, data):
    base = torch.arange(4096, dtype=torch.int64).view(torch.uint8)
    bases, views = [base, pinlane.pin_memory(base), pinlane.pin_memory(base.flip(0))], []
    for _ in range(data.draw(st.integers(1, 6))):
        dtype = data.draw(st.sampled_from([torch.uint8, torch.int16, torch.int64]))
        start, size = data.draw(st.integers(0, 4000)), data.draw(st.integers(0, 90))
        whole = data.draw(st.sampled_from(bases)).view(dtype)
        views.append(whole[start : start + size : data.draw(st.integers(1, 2))])
    assert_same(pinlane.to_host(pinlane.to_device(views)), views)


def test_a_dropped_source_is_not_reused_before_its_copy_ends(rig):
    with rig.gate():
        moved = [pinlane.to_device(pinned(step)) for step in range(10)]
        for _ in range(10):
            pinned(-1)
    assert [values(one) for one in moved] == [{step} for step in range(10)]


def test_an_unpinned_source_may_be_overwritten_at_once(rig):
    source = torch.ones(1024)
    with rig.gate():
        moved = pinlane.to_device(source)
        source.zero_()
    assert values(moved) == {1}


def test_a_pinned_source_is_read_late_and_wait_ends_that(rig):
    early, late = pinned(1), pinned(1)
    with rig.gate():
        safe = pinlane.to_device(early)
        pinlane.wait({"nested": early[5:6]})
        early.zero_()
    with rig.gate():
        spoilt = pinlane.to_device(late)
        late.zero_()
    assert (values(safe), values(spoilt)) == ({1}, {0})


def test_wait_takes_the_array_on_the_device_too(rig):
    source = pinned(1)
    with rig.gate():
        moved = pinlane.to_device(source)
        pinlane.wait([moved])
        source.zero_()
    assert values(moved) == {1}


def test_wait_leaves_other_copies_alone(rig):
    side = rig.new_stream()
    with rig.gate(side):
        with rig.use_stream(side):
            pinlane.to_device(pinned(1))
        pinlane.wait(pinlane.to_device(pinned(2)))
        [other] = in_flight.transfers()
        assert not other.fence.done()


def test_a_download_is_whole_after_wait(rig):
    moved = pinlane.to_device(torch.arange(1.0, 1025))
    with rig.gate():
        back = pinlane.to_host(moved, non_blocking=True)
        assert not in_flight.transfers()[-1].fence.done()
        del moved
        pinlane.wait(back)
        assert_same(back, torch.arange(1.0, 1025))


@pytest.mark.parametrize("step", [1, 2])
def test_a_download_can_be_sent_again_without_a_wait(rig, step):
    moved = pinlane.to_device(torch.full((1024,), 7.0))
    with rig.gate():
        back = pinlane.to_host(moved, non_blocking=True)
        again = pinlane.to_device([back[::step], torch.ones(3)])  # packed, which reads the host
    assert values(again[0]) == {7}


def test_finished_copies_hold_nothing(rig):
    pinlane.to_host(pinlane.to_device([pinned(1), torch.ones(9)]), non_blocking=True)
    pinlane.synchronize()
    assert not in_flight.transfers()
    assert pinlane.memory_stats().requested_bytes == 0


def test_the_budget_waits_for_copies_before_it_refuses(rig):
    pinlane.set_memory_limit("6MiB")
    with rig.gate():
        moved = [pinlane.to_device(torch.full((1 << 19,), float(step))) for step in range(8)]
    assert [values(one) for one in moved] == [{step} for step in range(8)]


def test_threads_copy_side_by_side(rig):
    found = {}

    def work(number):
        with pinlane.use_accelerator(rig.name):
            found[number] = [values(pinlane.to_device(pinned(number))) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {number: [{number}] * 20 for number in range(3)}


def test_cpu_as_the_device_brings_arrays_home(rig):
    source = torch.arange(4)
    assert pinlane.to_device(source, "cpu") is source
    assert_same(pinlane.to_device([pinlane.to_device(source)], "cpu"), [source])


def test_what_is_on_the_device_stays_there(rig):
    moved = pinlane.to_device(torch.ones(2))
    assert pinlane.to_device(moved) is moved


def test_a_device_that_is_not_there_is_named(rig):
    with pytest.raises(pinlane.AcceleratorUnavailableError, match="no device 5"):
        pinlane.to_device(torch.ones(2), 5)
    with pytest.raises(pinlane.AcceleratorUnavailableError, match="no device 5"):
        Uploader(rig.hooks, 5)


def test_masks_are_not_dropped_in_silence(rig):
    with pytest.raises(TypeError, match="masked"):
        pinlane.to_device(np.ma.masked_equal([1, 2], 1))


def test_finish_orders_the_current_stream_after_the_upload_without_blocking(rig):
    uploader = Uploader(rig.hooks, None)
    with rig.gate(uploader._stream):
        upload = uploader.start({"x": pinned(3)})
        batch = upload.finish()
        assert not upload.fence.done()
        assert values(batch["x"]) == {3}


def test_the_uploader_holds_a_batch_just_until_its_copy_ends(rig):
    uploader = Uploader(rig.hooks, None)
    array = pinlane.empty(1024, np.float32)
    alive = weakref.ref(array)
    with rig.gate(uploader._stream):
        upload = uploader.start([array])
        batch = upload.finish()
        del array
        gc.collect()
        assert alive() is not None
        uploader.close()
        assert upload.fence.done()
    assert alive() is None
    assert batch[0].shape == (1024,)


def test_the_uploader_caps_its_copies_in_flight(rig):
    uploader = Uploader(rig.hooks, None)
    with rig.gate(uploader._stream):
        uploads = [uploader.start(pinned(step)) for step in range(UPLOADS_IN_FLIGHT)]
        assert not uploads[0].fence.done()
        uploader.start(pinned(9))
        assert uploads[0].fence.done()


def test_at_the_limit_the_uploader_goes_on_unpinned_and_to_device_refuses(rig):
    uploader = Uploader(rig.hooks, None)
    pinlane.set_memory_limit(0)
    with pytest.warns(UserWarning, match="unpinned") as warned:
        moved = [uploader.start(torch.full((99,), step)).finish() for step in range(2)]
    assert len(warned) == 2
    with pytest.raises(pinlane.OutOfPinnedMemoryError):
        pinlane.to_device(torch.ones(99))
    pinlane.set_memory_limit(None)
    assert [values(one) for one in moved] == [{0}, {1}]
