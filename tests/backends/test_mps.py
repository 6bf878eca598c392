"""The mps backend, on fakes of torch.mps and IOKit."""

import os

import pytest

import pinlane
from pinlane import DeviceInfo, ProcessInfo
from tests.backends.rigs import under
from tests.backends.rigs.fake_apple import FakeStreams
from tests.backends.test_loading import BATCHES, OwnBatch, load, train


@under("mps", PINLANE_ACCELERATOR="")
def test_facts_come_from_iokit_and_metal(rig):
    assert pinlane.device_info("mps") == DeviceInfo("Fake M9", None, 38, 3 << 28, True, None)
    for properties, expected in [
        ({"model": "Fake M1"}, ("Fake M1", None)),
        ({"model": b"data", "gpu-core-count": "8"}, (None, None)),
        (None, (None, None)),
    ]:
        rig.frameworks.properties = properties
        info = pinlane.device_info()
        assert (info.name, info.core_count) == expected
    assert not rig.frameworks.owned, "every reference is released"
    assert pinlane.mem_get_info() == (2 << 28, 3 << 28)
    with pytest.warns(UserWarning, match="only of its own memory"):
        assert list(pinlane.list_processes()) == [ProcessInfo(os.getpid(), 1 << 28)]


@pytest.mark.parametrize("fenced", [True, pytest.param(False, marks=pytest.mark.full)])
@under("mps")
def test_reuse_is_safe_with_events_and_only_with_them(rig, fenced):
    import torch

    if not fenced:
        torch.mps.Event.query = lambda event: True
    copies = [rig.read_later(pinlane.pin_memory(torch.full((64,), n))) for n in range(20)]
    rig.synchronize()
    assert all((copy == n).all() for n, copy in enumerate(copies)) is fenced
    events = rig.mps.events
    for _ in range(20):
        pinlane.empty(64, torch.int64)
    assert rig.mps.events <= events + 1


@under("mps")
def test_fences_cover_the_streams_of_torch_2_15(rig):
    import torch

    streams = FakeStreams()
    *_, side = (torch.mps.Stream() for _ in range(31))
    assert train(streams, load(), side) == 0
    with torch.mps.stream(side):
        assert train(streams, load(fence="current_stream")) == 0
    assert torch.mps.Stream().stream_id == 32, "the program's turn in the pool is kept"


@pytest.mark.full
@under("mps")
def test_an_event_on_the_current_stream_alone_would_not(rig):
    import torch

    streams, hooks = FakeStreams(), pinlane.current_accelerator()
    hooks.record_fence = hooks.record_stream_fence
    hooks.unregister = hooks.free = lambda ptr, nbytes: None
    assert train(streams, load(), torch.mps.Stream()) > BATCHES // 3


@under("mps")
def test_a_batchs_own_pin_memory_is_never_called(rig):
    for workers in (0, 2):
        batches = load(num_workers=workers, collate_fn=OwnBatch)
        found = [(b.pinned_in, pinlane.is_pinned(b.images), int(b.images[0, 0])) for b in batches]
        assert found == [(None, True, n) for n in range(1, BATCHES + 1)]


def test_mps_is_refused_without_metal(monkeypatch):
    import torch

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(pinlane.AcceleratorUnavailableError, match="needs a Mac"):
        pinlane.device_info("mps")
