"""The cuda and rocm backends, on their stand-in drivers."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pinlane
from pinlane.hooks import SupportsFences
from pinlane.system.mappings import Mapping
from tests.backends.rigs import under

GPUS = "cuda", "rocm"
MIB = 1 << 20


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def churn(rig, rounds, stream):
    """Pin, start a copy, drop the source; then say whether every copy delivered its own values."""
    copies = [
        rig.read_later(pinlane.pin_memory(np.full(MIB, value, np.uint8)), stream)
        for value in range(1, rounds + 1)
    ]
    rig.synchronize()
    return all((copy == value).all() for value, copy in enumerate(copies, 1))


@under(*GPUS)
def test_memory_is_pinned_by_the_driver_and_given_back(rig):
    array = pinlane.pin_memory(np.arange(1000))
    assert pinlane.is_pinned(array[500:])
    assert not pinlane.is_pinned(np.arange(1000))
    assert rig.count("pinned_ranges") == 1
    del array
    pinlane.empty_cache()
    assert rig.count("pinned_ranges") == 0
    assert rig.count("thread_mode") == 0, "the capture mode is put back"
    assert "torch" not in sys.modules


@under(*GPUS)
def test_memory_that_others_pinned_is_recognised_on_any_thread(rig):
    rig.set_device(1)
    memory = Mapping(4096)
    rig.register(memory.address, 4096)
    hooks = pinlane.current_accelerator()
    assert in_thread(lambda: hooks.is_pinned_ptr(memory.address + 4095))
    assert not in_thread(lambda: hooks.is_pinned_ptr(np.ones(8).ctypes.data))
    assert rig.touched() == [1]


@under(*GPUS)
def test_registration_refuses_overlaps_and_strangers(rig):
    hooks, memory = pinlane.current_accelerator(), Mapping(16384)
    hooks.register(memory.address, 8192)
    assert rig.is_registered(np.asarray(memory))
    with pytest.raises(pinlane.PinlaneError, match="overlap"):
        hooks.register(memory.address + 4096, 8192)
    with pytest.raises(ValueError, match="no range"):
        hooks.unregister(memory.address + 4096, 4096)
    hooks.unregister(memory.address, 8192)
    assert not hooks.is_pinned_ptr(memory.address)


@under(*GPUS, STANDIN_PINNED_BYTES=str(4 * MIB))
def test_a_driver_out_of_memory_is_a_memory_error_and_nothing_is_lost(rig):
    kept = pinlane.pin_memory(np.ones(3 * MIB, np.uint8))
    with pytest.raises(pinlane.OutOfPinnedMemoryError, match=r"2\.0 MiB of host memory"):
        pinlane.empty(2 * MIB, np.uint8)
    memory = Mapping(2 * MIB)
    with pytest.raises(MemoryError):
        pinlane.current_accelerator().register(memory.address, memory.nbytes)
    del kept
    assert pinlane.is_pinned(pinlane.empty(2 * MIB, np.uint8))


@under(*GPUS)
def test_a_refused_pin_is_out_of_memory_whichever_code_the_driver_uses(rig):
    array = np.ones(MIB, np.uint8)
    for code in (1, 2, 205, 304, 800, 999):
        os.environ["STANDIN_REGISTER_ERROR"] = str(code)
        with pytest.raises(pinlane.OutOfPinnedMemoryError, match=f"error {code} ") as caught:
            pinlane.pin_in_place(array)
        assert ("read-only" in str(caught.value)) == (code != 2)
        assert pinlane.memory_stats().reserved_bytes == 0
    del os.environ["STANDIN_REGISTER_ERROR"]
    pinlane.pin_in_place(array)
    assert rig.is_registered(array)


@under(*GPUS)
def test_an_error_with_another_cause_is_not_called_out_of_memory(rig):
    hooks, memory = pinlane.current_accelerator(), Mapping(4096)
    for code in (201, 700, 712, 801, 900):
        os.environ["STANDIN_REGISTER_ERROR"] = str(code)
        with pytest.raises(pinlane.PinlaneError, match=f"error {code} ") as caught:
            hooks.register(memory.address, memory.nbytes)
        assert not isinstance(caught.value, MemoryError)


@under(*GPUS, STANDIN_REGISTER_ERROR="1")
def test_the_doctor_tells_a_driver_that_never_registers_from_a_full_one(rig):
    from pinlane.cli.doctor.trial import refusal_to_register

    assert "error 1 " in refusal_to_register(pinlane.current_accelerator())
    os.environ["STANDIN_PINNED_BYTES"] = "0"
    assert refusal_to_register(pinlane.current_accelerator()) is None


@under("cuda")
def test_bindings_that_hold_the_gil_are_refused(rig):
    from cuda import bindings

    for bindings.__version__ in ("12.8.0", "12.9.0"):
        with pytest.raises(pinlane.AcceleratorUnavailableError, match=r"cuda-bindings>=12\.9\.1"):
            pinlane.current_accelerator()
    bindings.__version__ = "12.9.1"
    assert pinlane.current_accelerator().name == "cuda"


@under(*GPUS)
def test_a_block_is_not_reused_while_a_side_stream_reads_it(rig):
    rig.set_device(0)
    assert churn(rig, 12, rig.stream())


@under("cuda")
def test_without_the_context_event_reuse_corrupts(rig):
    rig.set_device(0)
    hooks = pinlane.current_accelerator()
    hooks.record_fence = hooks.record_stream_fence  # blind to side streams
    assert not churn(rig, 12, rig.stream())


@under(*GPUS, STANDIN_DEVICES="3")
def test_waiting_covers_every_device_in_use_and_no_other(rig):
    rig.set_device(1)
    source, hooks = pinlane.pin_memory(np.ones(8)), pinlane.current_accelerator()
    first = rig.read_later(source, rig.stream())
    rig.set_device(2)
    second = rig.read_later(source, rig.stream())
    hooks.synchronize(0)
    hooks.synchronize(2)
    assert (first.any(), second.all()) == (False, True)
    third = rig.read_later(source, rig.stream())
    hooks.record_fence().wait() if rig.name == "cuda" else hooks.synchronize()
    assert first.all()
    assert third.all()
    assert rig.touched() == [1, 2]


@under("cuda")
def test_a_fence_ends_at_its_point_and_its_events_are_used_again(rig):
    rig.set_device(0)
    source, hooks = pinlane.pin_memory(np.ones(8)), pinlane.current_accelerator()
    stream = rig.stream()
    for _ in range(20):
        before = rig.read_later(source, stream)
        fence = hooks.record_fence()
        after = rig.read_later(source, stream)
        assert not fence.done()
        fence.wait()
        assert (fence.done(), before.all(), after.any()) == (True, True, False)
    assert rig.count("events") <= 2


@under("cuda", STANDIN_VERSION="12040")
def test_an_older_cuda_driver_synchronises_instead(rig):
    rig.set_device(0)
    assert not isinstance(pinlane.current_accelerator(), SupportsFences)
    assert churn(rig, 12, rig.stream())
    assert pinlane.memory_stats().driver_allocations < 12


@under("cuda", STANDIN_VERSION="12050")
def test_the_first_driver_with_context_events_uses_them(rig):
    rig.set_device(0)
    assert churn(rig, 3, rig.stream())
    assert rig.count("context_events") > 2, "the trial alone records two"


@under("rocm")
def test_hip_has_no_device_fence_and_keeps_no_error_for_torch_to_find(rig):
    assert not isinstance(pinlane.current_accelerator(), SupportsFences)
    assert not pinlane.is_pinned(np.ones(8))
    assert rig.library.hipGetLastError() == 0


@under("rocm", STANDIN_UNREGISTERED_TYPE="1")
def test_hip_may_also_answer_that_memory_is_unregistered(rig):
    assert not pinlane.current_accelerator().is_pinned_ptr(np.ones(8).ctypes.data)


@pytest.mark.parametrize("with_torch", [False, True])
@under(*GPUS)
def test_pinning_and_dropping_during_a_capture_leave_it_whole(rig, with_torch):
    if with_torch:
        rig.fake_torch_build()
    rig.set_device(0)
    dropped = pinlane.empty(MIB, np.uint8)
    with rig.capture(blocking=not with_torch):
        del dropped
        for size in (1, 2, 3):
            pinlane.empty(size * MIB, np.uint8)
        pinlane.empty_cache()
    pinlane.empty_cache()
    assert rig.count("pinned_ranges") == 0


@under(*GPUS)
def test_a_second_thread_leaves_the_main_threads_capture_whole(rig):
    rig.set_device(0)
    hooks, memory = pinlane.current_accelerator(), Mapping(4096)
    fence = hooks.record_stream_fence()

    def work():
        for size in (1, 2, 3):
            pinlane.empty(size * MIB, np.uint8)
        hooks.register(memory.address, 4096)
        hooks.unregister(memory.address, 4096)
        hooks.free(hooks.allocate(64), 64)
        fence.wait()
        return fence.done() and pinlane.mem_get_info()

    with rig.capture():
        assert in_thread(work)


@under(*GPUS)
def test_a_stream_fence_follows_torchs_current_stream(rig):
    cuda = rig.fake_torch_build()
    rig.set_device(1)
    source, stream = pinlane.pin_memory(np.ones(8)), rig.stream()
    elsewhere, copy = rig.read_later(source, rig.stream()), rig.read_later(source, stream)
    with cuda.stream(stream):
        pinlane.current_accelerator().record_stream_fence().wait()
    assert (copy.all(), elsewhere.any()) == (True, False)


@pytest.mark.parametrize("with_torch", [False, True])
@under(*GPUS)
def test_rank_one_never_touches_gpu_zero(rig, with_torch):
    if with_torch:
        rig.fake_torch_build()
    rig.set_device(1)

    def work():
        pinlane.pin_memory(np.ones(8))
        pinlane.empty_cache()
        pinlane.current_accelerator().record_stream_fence().wait()
        return pinlane.mem_get_info("cuda" if with_torch else None)[1], rig.thread_device()

    assert work() == (32 << 30, 1)
    assert in_thread(work) == (32 << 30, 0), "a new thread is left as it was"
    assert rig.touched() == [1]


@under(*GPUS, LOCAL_RANK="1")
def test_a_rank_that_has_chosen_no_device_yet_pins_on_its_own(rig):
    rig.fake_torch_build()
    pinlane.pin_memory(np.ones(8))
    pinlane.empty_cache()
    assert rig.touched() == [1]


@pytest.mark.parametrize("torch_first", [True, False])
@under(*GPUS)
def test_torch_is_started_so_that_it_sees_our_memory_as_pinned(rig, torch_first):
    if not torch_first:
        pinlane.empty(8, np.uint8)
        assert pinlane.current_accelerator().torch_device_type is None
    cuda = rig.fake_torch_build()
    pinlane.pin_memory(np.ones(8))
    assert cuda.is_initialized()
    assert pinlane.current_accelerator().torch_device_type == "cuda"


@under(*GPUS)
def test_a_torch_built_for_the_cpu_does_not_drive_the_gpu(rig):
    import torch

    assert pinlane.is_pinned(pinlane.pin_memory(torch.ones(8)))
    assert pinlane.current_accelerator().torch_device_type is None


@under(*GPUS)
def test_a_forked_child_never_calls_the_driver(rig):
    rig.set_device(0)
    hooks, array = pinlane.current_accelerator(), pinlane.pin_memory(np.ones(8))
    fence = hooks.record_stream_fence()
    if not os.fork():
        assert not pinlane.is_pinned(array)
        assert not hooks.is_pinned_ptr(array.ctypes.data)
        for use in (fence.done, hooks.synchronize, pinlane.device_info, lambda: hooks.allocate(8)):
            with pytest.raises(pinlane.AcceleratorUnavailableError, match="forked"):
                use()
        del array, fence, hooks
        pinlane.empty_cache()
        return
    assert os.wait()[1] == 0


@under(*GPUS, STANDIN_DEVICES="0")
def test_no_device_is_an_error_that_says_where_to_look(rig):
    with pytest.raises(pinlane.AcceleratorUnavailableError, match=r"error 100.*_VISIBLE_DEVICES"):
        pinlane.current_accelerator()


@under("rocm", STANDIN_VERSION="50221153")
def test_rocm_5_is_refused(rig):
    with pytest.raises(pinlane.AcceleratorUnavailableError, match=r"ROCm 5\. Install ROCm 6"):
        pinlane.current_accelerator()


@under(*GPUS)
def test_what_is_pinned_during_a_capture_is_torchs_and_is_never_reused(rig):
    import torch

    cuda = rig.fake_torch_build()
    rig.set_device(0)
    cuda.init()
    ways = [
        lambda value: torch.full((1024,), value).pin_memory(),
        lambda value: torch.full((1024,), value, pin_memory=True),
        lambda value: torch.empty(MIB, pin_memory=True).fill_(value),
        lambda value: torch.ones(1).new_full((1024,), value, pin_memory=True),
        lambda value: pinlane.pin_memory(torch.full((1024,), value)),
        lambda value: pinlane.empty(1024, torch.float32).fill_(value),
    ]
    with pinlane.patch_torch():
        with rig.capture():  # a graph would hold these addresses, as the sources of its copies
            addresses = [make(1.0).data_ptr() for make in ways]
        assert cuda.pool_allocations == len(ways)
        for make in ways * 2:
            make(2.0)
    assert {ctypes.c_float.from_address(address).value for address in addresses} == {1.0}
