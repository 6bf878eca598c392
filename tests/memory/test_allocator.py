import gc
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import pytest
import torch

import pinlane
from pinlane.accelerator.fences import PASSED
from pinlane.memory import allocator, heap
from pinlane.system.sizes import MIB
from pinlane.testing import Sim
from tests.memory.fakes import (
    FakeCapturing,
    FakeFenced,
    FakeSyncOnly,
    FakeTwoHooks,
    address,
    reserved,
    using,
)
from tests.support import locked_bytes, run_python


def block(nbytes, fill=0):
    array = pinlane.empty(nbytes, np.uint8)
    array[:] = fill
    return array


def driver_calls():
    return pinlane.memory_stats().driver_allocations


def copies_that_went_wrong(sim, rounds=20):
    """The loop `x.to(device, non_blocking=True); del x`."""
    copies = []
    for tag in range(1, rounds + 1):
        array = block(MIB, tag)
        copies.append(sim.read_later(address(array), MIB))
        del array
    sim.synchronize()
    return sum((copy != tag).any() for tag, copy in enumerate(copies, 1))


def test_a_block_is_not_reused_while_the_device_reads_it(sim):
    assert copies_that_went_wrong(sim) == 0


def test_the_same_loop_goes_wrong_with_the_fence_taken_out():
    class FakeWithoutFence(Sim):
        def record_fence(self):
            return PASSED

        def synchronize(self, index=None):
            super().record_fence().wait()

    with using(FakeWithoutFence) as sim:
        assert copies_that_went_wrong(sim) == 19


@pytest.mark.parametrize("fake", [FakeFenced, FakeSyncOnly, FakeTwoHooks])
def test_at_the_limit_it_waits_for_the_device(fake):
    pinlane.set_memory_limit(2 * MIB)
    with using(fake) as hooks:
        assert copies_that_went_wrong(hooks.sim) == 0


def test_blocks_behind_fences_are_capped_without_any_limit(sim, monkeypatch):
    monkeypatch.setattr(allocator, "FENCED_BYTES", 4 * MIB)
    assert copies_that_went_wrong(sim) == 0
    assert reserved() <= 5 * MIB


def test_pending_blocks_share_one_synchronise_where_there_is_no_fence():
    with using(FakeSyncOnly) as hooks:
        for _ in range(1000):
            block(4096)
        assert 1 <= hooks.synchronizations <= 4
        assert reserved() == MIB


def test_nothing_is_cached_where_nothing_can_wait():
    with using(FakeTwoHooks) as hooks:
        array = block(5000)
        assert list(hooks.live.values()) == [8192]
        del array
        assert reserved() == 0
        assert not hooks.live


@pytest.mark.parametrize(
    "alias",
    [
        torch.Tensor.detach,
        torch.Tensor.numpy,
        torch.Tensor.untyped_storage,
        torch.Tensor.__dlpack__,
        lambda t: t.data,
        lambda t: t.view(torch.int8)[3:],
        lambda t: memoryview(t.numpy()),
        np.from_dlpack,
        pinlane.from_dlpack,
    ],
)
def test_any_alias_keeps_the_block(host, alias):
    tensor = pinlane.empty(100, torch.uint8)
    first, kept = address(tensor), alias(tensor)
    del tensor
    assert address(block(100)) != first
    del kept
    assert address(block(100)) == first


def test_blocks_split_and_merge_with_no_driver_call(host):
    start = address(block(3 * MIB))
    calls = driver_calls()
    parts = [block(MIB) for _ in range(3)]
    assert [address(part) - start for part in parts] == [0, MIB, 2 * MIB]
    del parts
    assert address(block(3 * MIB)) == start
    assert driver_calls() == calls


def test_a_size_is_rounded_to_a_page_and_really_locked(host):
    before = locked_bytes()
    array = block(4 * MIB + 1)
    assert locked_bytes() - before == reserved() == 4 * MIB + allocator.PAGE_BYTES
    assert pinlane.memory_stats().requested_bytes == array.nbytes
    del array
    pinlane.empty_cache()
    assert locked_bytes() == before


def test_growing_sizes_do_not_pile_up_in_the_cache(host):
    for nbytes in range(MIB, 5 * MIB, MIB // 4):
        block(nbytes)
    assert reserved() <= 7 * MIB


def test_idle_segments_go_back_in_time_even_in_a_pool_that_is_not_used(host, monkeypatch):
    unused, busy = pinlane.MemPool(), pinlane.MemPool()
    with pinlane.use_mem_pool(unused):
        block(2 * MIB)
    with pinlane.use_mem_pool(busy):
        kept, before, now = block(8), locked_bytes(), time.monotonic()
        for minutes in (1, 2, 3):
            clock = types.SimpleNamespace(monotonic=lambda later=60 * minutes: now + later)
            monkeypatch.setattr(allocator, "time", clock)
            block(8)
    assert locked_bytes() == before - 2 * MIB
    assert pinlane.is_pinned(kept)


def test_nothing_waits_or_frees_during_a_capture():
    with using(FakeCapturing) as hooks:
        first = address(block(MIB))
        hooks.capturing = True
        assert address(block(MIB)) != first
        pinlane.empty_cache()
        assert reserved() == 2 * MIB
        hooks.capturing = False
        pinlane.empty_cache()
        assert reserved() == 0


def test_only_the_main_thread_fences_where_captures_exist():
    with using(FakeCapturing) as hooks, ThreadPoolExecutor(1) as thread:
        work = thread.submit(copy_context().run, lambda: {address(block(64)) for _ in range(9)})
        assert len(work.result()) == 9
        assert hooks.fences == hooks.synchronizations == 0
        assert address(block(64)) == min(work.result())


def test_a_thread_at_the_limit_waits_for_memory_that_another_is_giving_back():
    freeing = threading.Event()

    class FakeSlowFree(FakeFenced):
        def before_free(self):
            freeing.set()
            time.sleep(0.1)

    pinlane.set_memory_limit(MIB)
    with using(FakeSlowFree), ThreadPoolExecutor(1) as thread:
        block(MIB)
        thread.submit(pinlane.empty_cache)
        assert freeing.wait(30)
        assert block(MIB).nbytes == MIB


def test_a_destructor_may_call_pinlane_in_the_middle_of_an_allocation(host, monkeypatch):
    made, real = [], heap.Block

    class Cycle:
        def __del__(self):
            pinlane.empty_cache()
            made.append(block(100, 7))
            assert pinlane.memory_stats().requested_bytes >= 100

    def collect_now(*args):
        gc.collect()
        return real(*args)

    block(200)  # of another size, so that the next one must be cut anew
    cycle = Cycle()
    cycle.itself = cycle
    monkeypatch.setattr(heap, "Block", collect_now)
    del cycle
    outer = block(100, 9)
    assert (made[0] == 7).all()
    assert (outer == 9).all()


def test_an_interrupted_wait_loses_no_block():
    class FakeInterrupted(FakeFenced):
        waits = 0

        def record_fence(self):
            return self

        def done(self):
            return False

        def wait(self):
            self.waits += 1
            if self.waits == 2:
                raise KeyboardInterrupt

    with using(FakeInterrupted):
        for _ in range(3):
            block(MIB)
        with pytest.raises(KeyboardInterrupt):
            pinlane.empty_cache()
        pinlane.empty_cache()
        assert reserved() == 0


@pytest.mark.parametrize("answer", [None, 0, "0x10"])
def test_a_back_end_that_returns_no_address_is_named(answer):
    class FakeBroken(FakeTwoHooks):
        def allocate(self, nbytes):
            return answer

    with using(FakeBroken), pytest.raises(pinlane.PinlaneError, match="must return an address"):
        block(1)
    assert reserved() == 0


def test_a_forked_child_starts_afresh_while_other_threads_allocate():
    run_python("""
        import os, signal, threading, numpy as np, pinlane
        from tests.support import locked_bytes

        def churn():
            while True:
                pinlane.pin_in_place(np.empty(9000, np.uint8)), pinlane.empty(300_000, np.uint8)
                pinlane.empty_cache()

        kept, in_place = pinlane.pin_memory(np.arange(9)), pinlane.pin_in_place(np.arange(9))
        threading.Thread(target=churn, daemon=True).start()
        for _ in range(20):
            if (pid := os.fork()) == 0:
                signal.alarm(60)
                assert pinlane.memory_stats().reserved_bytes == 0
                assert kept.sum() == 36 and not pinlane.is_pinned(kept)
                assert not pinlane.is_pinned(in_place)
                kept[:] = 0
                fresh = pinlane.empty(9, np.int64), pinlane.pin_in_place(in_place)
                assert pinlane.is_pinned(fresh)
                assert pinlane.memory_stats().reserved_bytes == locked_bytes()
                del kept, fresh, in_place
                pinlane.empty_cache()
                assert pinlane.memory_stats().reserved_bytes == locked_bytes() == 0
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        assert kept.sum() == 36 and pinlane.is_pinned([kept, in_place])
    """)


def test_a_loop_of_one_size_reuses_its_block_and_keeps_the_books(host):
    assert len({block(1000).ctypes.data for _ in range(5)}) == 1
    kept = block(1000, 3)
    other = block(1000, 4)
    assert pinlane.memory_stats().requested_bytes == 2000
    assert (kept == 3).all()
    assert (other == 4).all()
