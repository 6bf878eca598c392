"""Random programs against the allocator, pools and in-place pins."""

import contextlib
import contextvars
import itertools
import mmap
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import pinlane
from pinlane.backends.host import Host
from pinlane.system.sizes import KIB, MIB
from tests.memory.fakes import FakeFenced, FakeSyncOnly, FakeTwoHooks, address, reserved, using
from tests.support import locked_bytes

LIMIT = 4 * MIB
SIZES = st.integers(0, 5000) | st.sampled_from([256 * KIB, 256 * KIB + 1, 700 * KIB, MIB + 1])


class AllocatorMachine(RuleBasedStateMachine):
    """Each array is filled with a tag, which the device must read whenever it gets round to it."""

    def __init__(self, hooks):
        super().__init__()
        self.hooks, self.tags = hooks, itertools.cycle(range(1, 256))
        self.live, self.copies = [], []
        self.pool = pinlane.MemPool(limit=2 * MIB)
        pinlane.set_memory_limit(LIMIT)

    @rule(nbytes=SIZES, pooled=st.booleans())
    def allocate(self, nbytes, pooled):
        scope = pinlane.use_mem_pool(self.pool) if pooled else contextlib.nullcontext()
        try:
            with scope:
                array = pinlane.empty(nbytes, np.uint8)
        except pinlane.OutOfPinnedMemoryError:
            assert self.live, "refused although everything could have been given back"
            return
        assert address(array) % 64 == 0
        array[:] = tag = next(self.tags)
        self.live.append((array, tag))

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 50), copy_first=st.booleans())
    def drop(self, index, copy_first):
        array, tag = self.live.pop(index % len(self.live))
        if copy_first and array.size:
            self.copies.append((self.hooks.sim.read_later(address(array), array.nbytes), tag))

    @rule()
    def let_the_device_finish(self):
        self.hooks.sim.synchronize()
        assert all((device == tag).all() for device, tag in self.copies)
        self.copies.clear()

    @rule()
    def replace_the_pool(self):
        self.pool = pinlane.MemPool(limit=2 * MIB)

    @rule()
    def empty_cache(self):
        pinlane.empty_cache()
        assert all(segment["allocated_size"] for segment in pinlane.snapshot()["segments"])

    @invariant()
    def live_arrays_are_intact(self):
        for array, tag in self.live:
            assert (array == tag).all()
            assert pinlane.is_pinned(array)

    @invariant()
    def the_books_agree_with_the_driver(self):
        stats, segments = pinlane.memory_stats(), pinlane.snapshot()["segments"]
        assert stats.reserved_bytes == sum(self.hooks.live.values()) <= LIMIT
        assert {s["address"]: s["total_size"] for s in segments} == self.hooks.live
        assert stats.requested_bytes == sum(array.nbytes or 64 for array, _ in self.live)
        assert stats.requested_bytes == sum(s["requested_size"] for s in segments)
        assert sum(s["total_size"] for s in self.pool.snapshot()["segments"]) <= 2 * MIB

    def teardown(self):
        self.live.clear()
        pinlane.empty_cache()
        self.let_the_device_finish()
        assert not self.hooks.live


@pytest.mark.parametrize("fake", [FakeFenced, FakeSyncOnly, FakeTwoHooks])
def test_the_allocator_never_loses_data_or_count(fake):
    with using(fake) as hooks:
        run_state_machine_as_test(
            lambda: AllocatorMachine(hooks),
            settings=settings(max_examples=12, stateful_step_count=40),
        )


class WatchedHost(Host):
    """The real thing, asking the kernel after every lock."""

    peak = 0

    def register(self, ptr, nbytes):
        super().register(ptr, nbytes)
        self.peak = max(self.peak, locked_bytes())


def random_steps(seed, pool, page_sharers):
    """Returns the arrays that it still holds."""
    rng, held = random.Random(seed), []
    for _ in range(120):
        nbytes, step = int(2 ** rng.uniform(4, 20.5)), rng.random()
        scope = rng.choice([None, None, pool, pinlane.MemPool()])
        if step < 0.4 and held:
            array, tag = held.pop(rng.randrange(len(held)))
            assert (array == tag).all()
            if step < 0.1:
                pinlane.unpin(array)
        elif step > 0.97:
            pinlane.empty_cache()
        else:
            with (
                contextlib.suppress(pinlane.OutOfPinnedMemoryError),
                pinlane.use_mem_pool(scope) if scope else contextlib.nullcontext(),
            ):
                if step < 0.7:
                    array = pinlane.empty(nbytes, np.uint8)
                elif step < 0.85:
                    array = pinlane.pin_in_place(np.empty(nbytes, np.uint8))
                else:
                    array = pinlane.pin_in_place(page_sharers())
                array[:] = tag = rng.randrange(256)
                held.append((array, tag))
    return held


@settings(max_examples=6)
@given(seed=st.integers(0, 2**32), limit=st.sampled_from([2 * MIB, 3 * MIB + 5000, 6 * MIB]))
def test_threads_never_exceed_the_limit_and_the_books_agree_with_the_kernel(seed, limit):
    import torch

    arena, offsets = np.frombuffer(mmap.mmap(-1, MIB), np.uint8), itertools.count(0, 1500)

    def page_sharers():
        at = next(offsets)
        return torch.from_numpy(arena[at : at + 1500]).numpy()  # a storage of its own

    pinlane.empty_cache()
    before, interval, pool = locked_bytes(), sys.getswitchinterval(), pinlane.MemPool(limit=MIB)
    pinlane.set_memory_limit(limit)
    sys.setswitchinterval(1e-5)
    try:
        with using(WatchedHost) as hooks, ThreadPoolExecutor(4) as threads:
            runs = [
                threads.submit(contextvars.copy_context().run, random_steps, n, pool, page_sharers)
                for n in range(seed, seed + 4)
            ]
            held = [pair for run in runs for pair in run.result()]
            assert all(pinlane.is_pinned(array) and (array == tag).all() for array, tag in held)
    finally:
        sys.setswitchinterval(interval)
    assert limit // 2 < hooks.peak - before <= limit
    assert reserved() == locked_bytes() - before
    assert reserved() == sum(s["total_size"] for s in pinlane.snapshot()["segments"])
    assert sum(s["total_size"] for s in pool.snapshot()["segments"]) <= MIB
    del held, runs
    pinlane.empty_cache()
    assert reserved() == locked_bytes() - before == 0
