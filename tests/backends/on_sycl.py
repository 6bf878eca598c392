"""Run by test_xpu.py, in a process where SYCL sees the CPU."""

import dpctl
import dpctl.memory
import numpy as np
import pytest
import torch

import pinlane
from tests.backends.rigs import choice
from tests.backends.test_devices_with_loader import Samples, expected
from tests.support import assert_same

rig = choice.rig


def usm_type(address, queue):
    """SYCL's own word for the memory at an address."""

    class Byte:
        __sycl_usm_array_interface__ = {  # noqa: RUF012
            "data": (address, False),
            "shape": (1,),
            "typestr": "|u1",
            "syclobj": queue,
            "version": 1,
        }

    return dpctl.memory.as_usm_memory(Byte()).get_usm_type()


def test_pinned_means_host_usm_in_the_default_context(rig):
    array, queue = pinlane.pin_memory(np.arange(99)), dpctl.SyclQueue()
    assert usm_type(array[50:].ctypes.data, queue) == "host"
    assert pinlane.is_pinned(np.asarray(memoryview(dpctl.memory.MemoryUSMHost(64, queue=queue))))
    assert not pinlane.is_pinned(np.asarray(memoryview(dpctl.memory.MemoryUSMShared(64))))
    assert not pinlane.is_pinned(np.arange(99))


def test_freed_memory_is_no_longer_pinned(rig):
    address = pinlane.empty(1 << 22, np.uint8).ctypes.data
    pinlane.empty_cache()
    assert not rig.hooks.is_pinned_ptr(address)


def test_too_much_is_out_of_memory(rig):
    pinlane.set_memory_limit("unlimited")
    with pytest.raises(pinlane.OutOfPinnedMemoryError):
        pinlane.empty(1 << 50, np.uint8)


@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_device_names_it(rig, workers):
    options = {"num_workers": workers, "pin_memory": True, "pin_memory_device": "xpu"}
    with pytest.warns(FutureWarning, match="pin_memory_device"):
        loader = pinlane.DataLoader(Samples(), 4, **options)
    with pinlane.use_accelerator("host"), loader:
        batches = list(loader)
    assert_same(batches, expected())
    assert {usm_type(b["x"].data_ptr(), rig.hooks.runtime) for b in batches} == {"host"}


def test_a_block_is_not_reused_under_a_copy_that_pinlane_did_not_make(rig):
    with rig.gate():
        copies = [rig.read_later(pinlane.pin_memory(np.full(1 << 14, n))) for n in range(40)]
    rig.finish()
    assert [set(copy) for copy in copies] == [{n} for n in range(40)]


def test_arrays_follow_sycls_interface_in_both_directions(rig):
    source = np.arange(12, dtype=np.int32)
    _, moved = pinlane.to_device([np.ones(3), source])
    rig.finish()
    memory = dpctl.memory.as_usm_memory(moved)
    assert (memory.get_usm_type(), memory.tobytes()) == ("device", source.tobytes())
    theirs = dpctl.memory.MemoryUSMDevice(source.nbytes, queue=dpctl.SyclQueue())
    theirs.copy_from_host(source.view(np.uint8))
    assert_same(pinlane.to_host(theirs).view(np.int32), source)


def test_existing_memory_cannot_be_pinned(rig):
    with pytest.raises(pinlane.PinlaneError, match="xpu"):
        pinlane.pin_in_place(torch.ones(4))


def test_device_facts(rig):
    device, info = rig.hooks.runtime.sycl_device, pinlane.device_info("xpu:0")
    assert (info.name, info.core_count) == (device.name.strip(), device.max_compute_units)
    free, total = pinlane.mem_get_info()
    assert 0 < free <= total == info.total_memory
    with pytest.warns(UserWarning, match="SYCL does not tell"):
        assert not pinlane.list_processes()
