"""On real PoCL."""

import mmap

import numpy as np
import pytest
import torch

import pinlane
from pinlane.accelerator.fences import PASSED, fencing
from tests.backends.rigs import gated
from tests.support import run_python

pytestmark = pytest.mark.full

BATCHES = 30


@pytest.fixture
def rig():
    with pinlane.use_accelerator("opencl"):
        yield gated.OpenCL()
        pinlane.synchronize()


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return BATCHES * 4

    def __getitem__(self, index):
        return torch.full((32, 1024), index // 4)


def corrupt_batches(rig, stream=None, **options):
    """Copy each batch behind a gate and drop it, as a trainer on a busy device does."""
    stream, copies = stream or rig.hooks.current_stream(), []
    loader = pinlane.DataLoader(Numbers(), 4, num_workers=2, pin_memory=True, **options)
    with loader, rig.opening_on_waits():
        try:
            for batch in loader:
                assert pinlane.is_pinned(batch)
                rig.shut(stream)
                with rig.use_stream(stream):
                    copies.append(rig.read_later(batch))
        finally:
            rig.open()
            stream.record().wait()
    return sum((copy != step).any() for step, copy in enumerate(copies))


@pytest.mark.parametrize("attempt", range(3))
def test_without_the_fence_the_loader_corrupts_batches_every_time(rig, monkeypatch, attempt):
    monkeypatch.setattr(fencing(rig.hooks), "record", lambda: PASSED)
    monkeypatch.setattr(rig.hooks, "unregister", keep_mapped(rig.hooks))
    assert corrupt_batches(rig) > BATCHES // 2


def keep_mapped(hooks):
    """Without a fence, only this keeps a late copy from reading memory that has been unmapped."""
    unregister = hooks.unregister

    def after_the_copies(ptr, nbytes):
        hooks.synchronize()
        unregister(ptr, nbytes)

    return after_the_copies


@pytest.mark.parametrize("attempt", range(3))
def test_with_the_fence_it_never_does(rig, attempt):
    assert corrupt_batches(rig) == 0


def test_the_fence_covers_a_queue_of_the_users_own(rig):
    import pyopencl as cl

    own = rig.hooks.stream_of(cl.CommandQueue(rig.hooks.runtime.context))
    assert corrupt_batches(rig, own) == 0


def test_a_fence_on_the_current_stream_is_enough_for_copies_on_it(rig):
    assert corrupt_batches(rig, fence="current_stream") == 0


def test_the_allocator_reuses_a_block_only_after_its_fence(rig):
    with rig.gate():
        first = pinlane.pin_memory(np.ones(999))
        address, copy = first.ctypes.data, rig.read_later(first)
        del first
        assert pinlane.pin_memory(np.zeros(999)).ctypes.data != address
    rig.finish()
    assert copy.all()


def test_registered_memory_stays_where_it_is(rig):
    array = np.frombuffer(mmap.mmap(-1, 1 << 16), np.uint8)
    pinlane.pin_in_place(array)
    array[:] = 7
    assert pinlane.is_pinned(array)
    with pytest.raises(pinlane.PinlaneError, match="already"):
        rig.hooks.register(array.ctypes.data, mmap.PAGESIZE)
    assert (pinlane.to_device(array).get() == 7).all()
    pinlane.unpin(array)
    assert not pinlane.is_pinned(array)
    assert (array == 7).all()


def test_more_than_one_buffer_holds_is_out_of_memory(rig):
    pinlane.set_memory_limit("unlimited")
    with pytest.raises(pinlane.OutOfPinnedMemoryError, match="one buffer"):
        pinlane.empty(rig.hooks.runtime.device.max_mem_alloc_size + 1, np.uint8)


def test_arrays_are_pyopencls_own_in_both_directions(rig):
    import pyopencl as cl

    source = np.arange(24, dtype=np.float32).reshape(4, 6)
    _, moved = pinlane.to_device([np.ones(3), source])
    assert isinstance(moved, cl.array.Array)
    np.testing.assert_array_equal(moved.get(), source)
    theirs = cl.array.to_device(cl.CommandQueue(moved.context), source)
    np.testing.assert_array_equal(pinlane.to_host(theirs[1:, ::-2]), source[1:, ::-2])


def test_a_queue_that_cannot_be_fenced_is_refused(rig):
    import pyopencl as cl

    elsewhere = cl.CommandQueue(cl.Context([rig.hooks.runtime.device]))
    with pytest.raises(ValueError, match="its own OpenCL context"):
        pinlane.to_host(cl.array.to_device(elsewhere, np.ones(2)))


def test_device_facts(rig):
    device, info = rig.hooks.runtime.device, pinlane.device_info()
    assert (info.name, info.core_count) == (device.name.strip(), device.max_compute_units)
    free, total = pinlane.mem_get_info("opencl:0")
    assert 0 < free <= total == info.total_memory
    assert not pinlane.is_bf16_supported()
    with pytest.warns(UserWarning, match="OpenCL does not tell"):
        assert not pinlane.list_processes()


@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ("sys.modules['pyopencl'] = None", "pip install pyopencl"),
        ("os.environ['PYOPENCL_CTX'] = 'no such platform'", "PYOPENCL_CTX"),
    ],
)
def test_it_says_why_it_cannot_be_used(setup, advice):
    code = f"import os, sys, pinlane\n{setup}\npinlane.use_accelerator('opencl').__enter__()"
    assert advice in run_python(code, check=False).stderr.splitlines()[-1]


def test_it_is_never_detected_needs_no_torch_and_exits_quietly():
    result = run_python("""
        import sys, numpy as np, pinlane
        assert pinlane.current_accelerator().name == "host"
        with pinlane.use_accelerator("opencl"):
            kept = pinlane.to_host(pinlane.to_device(np.ones(1 << 20)), non_blocking=True)
        assert "torch" not in sys.modules
    """)
    assert result.stderr == ""
