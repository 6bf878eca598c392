"""The torch backend, on real torch with an out-of-tree accelerator."""

import contextlib
import types

import numpy as np
import pytest
import torch

import pinlane
from pinlane import DeviceInfo
from pinlane.accelerator.fences import fencing
from pinlane.backends.torch import TorchPool
from tests.backends.rigs import under


@under("torch", PINLANE_ACCELERATOR="")
def test_torch_and_pinlane_agree_on_what_is_pinned(rig):
    theirs = torch.ones(8).pin_memory()
    assert pinlane.is_pinned(theirs)
    assert pinlane.current_accelerator().name == "torch"
    assert pinlane.current_accelerator().runtime is torch.lockdev
    assert pinlane.pin_memory(theirs) is theirs
    tensor, array = pinlane.pin_memory((torch.arange(9), np.arange(9)))
    assert tensor.is_pinned()
    assert torch.from_numpy(array).is_pinned()
    assert pinlane.empty(3, torch.bfloat16).is_pinned()
    assert pinlane.is_pinned((tensor[4:], array[4:]))
    assert not pinlane.is_pinned(torch.ones(8))
    del tensor, array
    pinlane.empty_cache()
    assert pinlane.memory_stats().reserved_bytes == 0


@under("torch")
def test_what_an_extension_does_not_tell_is_unknown(rig):
    assert pinlane.device_info("lockdev:0") == DeviceInfo()
    assert not pinlane.is_bf16_supported(torch.device("lockdev"))
    with pytest.raises(pinlane.AcceleratorUnavailableError, match="free memory of lockdev"):
        pinlane.mem_get_info()
    with pytest.warns(UserWarning, match="only its own use"):
        assert not pinlane.list_processes()


@under("torch")
def test_what_an_extension_offers_is_used(rig):
    waits = []
    record = types.SimpleNamespace(name="Lock 1", total_memory=64, multi_processor_count=3)
    vars(torch.lockdev).update(
        get_device_properties=lambda device: record,
        mem_get_info=lambda device: (16, 64),
        memory_reserved=lambda device: 48,
        is_bf16_supported=lambda: True,
        is_current_stream_capturing=lambda: True,
        synchronize=lambda: waits.append(True),
    )
    assert pinlane.device_info() == DeviceInfo("Lock 1", None, 3, 64, True, None)
    assert pinlane.mem_get_info() == (16, 64)
    with pytest.warns(UserWarning, match="incomplete"):
        assert pinlane.list_processes()[0].bytes == 48
    assert fencing(pinlane.current_accelerator()).is_capturing()
    pinlane.current_accelerator().synchronize()
    assert waits == [True]


def fake_torch(module, synchronize):
    accelerator = types.SimpleNamespace(
        device_count=lambda: 3,
        current_device_index=lambda: 0,
        device_index=contextlib.nullcontext,
        synchronize=synchronize,
    )
    return types.SimpleNamespace(accelerator=accelerator, get_device_module=lambda kind: module)


@pytest.mark.parametrize(
    ("module", "expected"),
    [(types.SimpleNamespace(memory_reserved=[0, 512, 0].__getitem__), [1]), (None, [0, 1, 2])],
)
def test_only_devices_that_hold_memory_are_waited_for_where_that_is_known(module, expected):
    waited = []
    TorchPool(fake_torch(module, waited.append), "npu").synchronize()
    assert waited == expected


def test_a_devices_error_is_not_mistaken_for_a_missing_feature():
    def fail(device):
        raise RuntimeError("illegal memory access")

    with pytest.raises(RuntimeError, match="illegal"):
        TorchPool(fake_torch(None, fail), "npu").synchronize()


def test_torch_without_an_accelerator_is_refused(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    with pytest.raises(pinlane.AcceleratorUnavailableError, match="has no accelerator here"):
        pinlane.device_info("torch")
