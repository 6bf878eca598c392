"""A driver proves itself before the loader lends. Here the stand-ins misbehave on purpose."""

import ctypes
import faulthandler
import threading
import time
import warnings
from contextlib import contextmanager

import numpy as np
import pytest

import pinlane
from pinlane.accelerator import proofs, trials
from pinlane.accelerator.fences import fencing
from tests.backends.rigs import under
from tests.backends.test_gpu import churn, in_thread
from tests.gpu.contexts import another_context

GPUS = "cuda", "rocm"


def statuses():
    return {(o.device, o.claim): o.status for o in pinlane.current_accelerator().proofs.run_all()}


def new_proofs():
    """Forget all outcomes, so that one process can try several faults."""
    hooks = pinlane.current_accelerator()
    hooks.proofs = fencing(hooks).proofs = proofs.Proofs(hooks, hooks.proofs.claims)
    return hooks.proofs


@contextmanager
def replaced(owner, **functions):
    originals = {name: getattr(owner, name) for name in functions}
    for name, function in functions.items():
        setattr(owner, name, function)
    try:
        yield
    finally:
        for name, function in originals.items():
            setattr(owner, name, function)


def fence_faults(api):
    """Ways in which a driver that reports 12.5 may get the context's event wrong."""

    def absent(context, event):
        raise RuntimeError('Function "cuCtxRecordEvent" not found')

    def unsupported(*arguments):
        return (api.CUresult.CUDA_ERROR_NOT_SUPPORTED,)

    return {
        "passed before": {"cuCtxRecordEvent": lambda context, event: api.cuEventRecord(event, 0)},
        "error 801": {"cuCtxRecordEvent": unsupported},
        "not found": {"cuCtxRecordEvent": absent},
        "cuStreamWaitValue32": {"cuStreamWaitValue32": unsupported},
    }


def one_warning(match, run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        run()
    (warning,) = caught
    assert match in str(warning.message)
    assert "pinlane doctor" in str(warning.message)


@under(*GPUS, STANDIN_DEVICES="3")
def test_a_sound_driver_passes_on_its_own_device_and_nothing_is_left(rig):
    rig.set_device(1)
    found = statuses()
    assert len(found) == (3 if rig.name == "cuda" else 2)
    assert set(found.values()) == {"passed"}
    assert rig.touched() == [1]
    assert (rig.count("unpins"), rig.count("thread_mode")) == (0, 0), "a free drains the device"
    assert threading.active_count() == 1
    statuses()
    assert rig.count("registrations") == 1, "each trial runs once"
    pinlane.empty(8, np.uint8)
    pinlane.empty_cache()
    assert rig.count("pinned_ranges") == 0


@under("cuda")
def test_a_faulty_fence_costs_one_warning_and_one_copy(rig):
    from tests.backends.test_loading import is_copied, load, train

    rig.set_device(0)

    def two_loaders():
        for workers in (2, 0):
            loader = load(num_workers=workers)
            assert train(rig, loader, rig.stream(), check=is_copied(rig)) == 0
            assert not workers or "could not prove" in loader.stats().route

    for match, fault in fence_faults(rig.api).items():
        new_proofs()
        with replaced(rig.api, **fault):
            one_warning(match, two_loaders)
    new_proofs()
    with replaced(rig.api, **fence_faults(rig.api)["passed before"]):
        assert train(rig, load(fence="current_stream"), check=rig.is_registered) == 0


@under("cuda")
def test_the_allocator_does_not_trust_a_faulty_fence_either(rig):
    rig.set_device(0)
    results = []
    with replaced(rig.api, **fence_faults(rig.api)["passed before"]):
        one_warning("passed before", lambda: results.append(churn(rig, 12, rig.stream())))
    assert results == [True]


@under("cuda")
def test_a_device_that_is_used_later_is_proved_too(rig):
    rig.set_device(0)
    assert churn(rig, 3, rig.stream())
    rig.set_device(1)
    results = []
    with replaced(rig.api, **fence_faults(rig.api)["passed before"]):
        one_warning("on device 1", lambda: results.append(churn(rig, 12, rig.stream())))
    assert results == [True]


@under(*GPUS)
def test_stale_pages_and_early_stream_fences_stop_lending(rig):
    from tests.backends.test_loading import is_copied, load, train

    rig.set_device(0)
    driver = pinlane.current_accelerator()._driver
    upload, record, stale = driver.upload, driver.record_event, rig.allocate(1 << 16)
    idle = rig.stream()

    def upload_stale_pages(target, source, nbytes, stream):
        registered = rig.count("is_registered", ctypes.c_void_p(source))
        upload(target, stale if registered else source, nbytes, stream)

    def copies():
        assert train(rig, load(fence="current_stream"), check=is_copied(rig)) == 0

    with replaced(driver, upload=upload_stale_pages):
        one_warning("bytes that came back differ", copies)
    new_proofs().find_devices()
    assert pinlane.current_accelerator().proofs.obstacle(("copy",)) is None
    with replaced(driver, record_event=lambda event, stream: record(event, idle)):
        one_warning("passed before", copies)


@under("cuda")
def test_other_work_cannot_make_a_faulty_fence_look_right(rig):
    faulthandler.dump_traceback_later(100, exit=True)
    rig.set_device(0)
    with replaced(rig.api, **fence_faults(rig.api)["passed before"]):
        rig.library.standin_launch_endless_kernel(ctypes.c_void_p(rig.stream(blocking=True)))
        assert statuses()[0, "device_fence"] == "postponed"
        assert fencing(pinlane.current_accelerator()).record is None
        rig.library.standin_end_kernels()
        while (status := statuses()[0, "device_fence"]) == "postponed":
            time.sleep(0.01)
    assert status == "failed"


@under("cuda")
def test_a_busy_device_postpones_lending_without_a_warning(rig):
    from tests.backends.test_loading import is_copied, load, train

    faulthandler.dump_traceback_later(100, exit=True)
    rig.fake_torch_build()
    rig.set_device(0)
    with rig.endless_kernel():
        loader = load()
        assert all(is_copied(rig)(images) for images, _ in loader)
        assert loader.stats().route.endswith("the device is busy.")
    while not rig.is_registered(next(iter(loader))[0]):
        time.sleep(0.05)
    assert train(rig, loader, rig.stream()) == 0


@under("cuda")
def test_a_stall_is_no_failure_and_a_call_that_blocks_is_no_hang(rig):
    faulthandler.dump_traceback_later(100, exit=True)
    rig.set_device(0)
    record, wait_value, stalls = rig.api.cuCtxRecordEvent, rig.api.cuStreamWaitValue32, []

    def stall_once(*arguments):
        result = wait_value(*arguments)
        if not stalls:  # as if this thread had lost the CPU until the timer opened the gate
            stalls.append(rig.synchronize())
        return result

    def let_the_device_run(context, event):
        if len(stalls) == 1:
            stalls.append(rig.synchronize())
        return record(context, event)

    with replaced(rig.api, cuStreamWaitValue32=stall_once, cuCtxRecordEvent=let_the_device_run):
        assert fencing(pinlane.current_accelerator()).record is not None
    assert len(stalls) == 2

    trials.HOLD_SECONDS = 0.01
    blocks = {"cuCtxRecordEvent": lambda *arguments: (rig.synchronize(), record(*arguments))[1]}
    with replaced(rig.api, **blocks):
        assert "block until" in new_proofs().run_all()[-1].problem


@under(*GPUS)
def test_ctrl_c_leaves_no_stream_held_and_no_verdict(rig):
    faulthandler.dump_traceback_later(100, exit=True)
    rig.set_device(0)
    trials.HOLD_SECONDS = 1000
    driver = pinlane.current_accelerator()._driver
    download, calls = driver.download, []

    def interrupt_the_held_copy(*arguments):
        calls.append(download(*arguments))
        if len(calls) == 2:
            raise KeyboardInterrupt

    with replaced(driver, download=interrupt_the_held_copy), pytest.raises(KeyboardInterrupt):
        statuses()
    rig.synchronize()
    assert set(statuses().values()) == {"passed"}


@under("cuda")
def test_no_trial_runs_during_a_capture_or_fences_the_device_from_another_thread(rig):
    rig.set_device(0)
    waits = fencing(pinlane.current_accelerator())
    with rig.capture(blocking=True):
        assert set(statuses().values()) == {"postponed"}
    with rig.capture():
        assert in_thread(lambda: waits.record) is None
    assert rig.count("events") == rig.count("pinned_ranges") == 0
    assert waits.record is not None


@pytest.mark.parametrize("with_torch", [False, True])
@under("cuda")
def test_batches_are_copied_while_another_context_is_current(rig, with_torch):
    from tests.backends.test_loading import BATCHES, is_copied, load, train

    cuda = rig.fake_torch_build() if with_torch else None
    rig.set_device(0)
    loader = load()
    assert rig.is_registered(next(iter(loader))[0])
    with another_context(rig.api):
        for copied in (loader, load(fence="current_stream")):
            assert train(rig, copied, rig.stream(), check=is_copied(rig)) == 0
            assert "other than the device's primary one" in copied.stats().route
        assert churn(rig, 12, rig.stream())
    assert not with_torch or cuda.pool_allocations >= 2 * BATCHES
    assert rig.is_registered(next(iter(loader))[0])


@under("cuda")
def test_the_doctor_shows_the_proof_and_the_route_that_follows_from_it(rig):
    from tests.cli.test_doctor import doctor

    rig.set_device(0)
    assert doctor().count("passed: on device 0") == 3
    new_proofs()
    with replaced(rig.api, **fence_faults(rig.api)["passed before"]):
        report, screen = doctor("--json"), doctor()
    assert [proof["status"] for proof in report["proofs"]] == ["passed", "passed", "failed"]
    assert report["loader"]["pin_memory"] == "copy_to_allocator"
    assert report["loader"]["current_stream"] == "lend"
    assert "failed: on device 0, the device's fence waits" in screen
    assert "failed a proof" in screen


@under("xpu")
def test_xpu_copies_if_the_device_does_not_see_a_registered_slot(rig):
    from pinlane.backends.xpu_torch import XpuProbe
    from tests.backends.test_loading import is_copied, load

    assert statuses() == {(0, "copy"): "passed"}
    new_proofs()
    round_trip = XpuProbe.round_trip
    XpuProbe.round_trip = lambda probe, page: round_trip(probe, probe.pages()[0])

    def copies():
        assert all(is_copied(rig)(images) for images, _ in load(fence="current_stream"))

    one_warning("bytes that came back differ", copies)
