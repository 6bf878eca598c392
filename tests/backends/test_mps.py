"""The mps backend, on fakes of torch.mps and IOKit."""

import os

import pytest

import pinlane
from pinlane import DeviceInfo, ProcessInfo
from tests.backends.rigs import under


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


def test_mps_is_refused_without_metal(monkeypatch):
    import torch

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(pinlane.AcceleratorUnavailableError, match="needs a Mac"):
        pinlane.device_info("mps")
