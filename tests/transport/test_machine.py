"""Random programs against slot pools, with no processes: the test plays worker, user and device."""

import itertools
import os

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import pinlane
from pinlane.accelerator.fences import PASSED, fencing
from pinlane.system import forks, mappings
from pinlane.system.sizes import KIB, MIB
from pinlane.testing import Sim
from pinlane.transport import slots
from tests.memory.fakes import address, using
from tests.support import descriptors

POOL, INDEX = st.integers(0, 1), st.integers(0, 50)
SIZES = st.sampled_from([64, 5 * KIB, 70 * KIB, 2 * MIB])
LIMIT = 12 * MIB


class CountingSim(Sim):
    pinned_bytes = 0

    def register(self, ptr, nbytes):
        super().register(ptr, nbytes)
        self.pinned_bytes += nbytes

    def unregister(self, ptr, nbytes):
        super().unregister(ptr, nbytes)  # raises while a copy is pending
        self.pinned_bytes -= nbytes


class SlotMachine(RuleBasedStateMachine):
    """Each batch is filled with a tag, which the user and the device must read at any time."""

    def __init__(self, sim, current_stream):
        super().__init__()
        self.sim, self.current_stream = sim, current_stream
        self.before = descriptors(), len(mappings.live)
        self.tags = itertools.cycle(range(1, 256))
        self.streams = [sim.current_stream(), sim.new_stream()]
        self.pools = [self.new_pool(), self.new_pool()]
        self.granted, self.lent, self.copies = [], [], []
        self.never_again = set()
        pinlane.set_memory_limit(LIMIT)

    def new_pool(self):
        pool = slots.SlotPool(self.sim, pin=True, fenced=True, current_stream=self.current_stream)
        return pool, pool.closer()

    @rule(number=POOL)
    def grant(self, number):
        pool, _ = self.pools[number]
        grant = pool.grant()
        in_use = [other.slot for _, other in self.granted] + [slot for *_, slot in self.lent]
        assert grant.slot not in in_use
        assert grant.slot.id not in self.never_again
        os.pwrite(grant.slot.descriptor, bytes(64), 0)  # the worker may begin at once
        self.granted.append((pool, grant))

    @precondition(lambda self: self.granted)
    @rule(index=INDEX)
    def abandon(self, index):
        del self.granted[index % len(self.granted)]

    @rule(number=POOL, nbytes=SIZES, stream=POOL, keep=st.booleans())
    def next(self, number, nbytes, stream, keep):
        self.grant(number)
        pool, grant = self.granted.pop(0)
        if pool.closed:
            return
        slot, tag = grant.slot, next(self.tags)
        os.pwrite(slot.descriptor, bytes([tag]) * nbytes, 0)
        with self.sim.use_stream(self.streams[stream]):
            pool.begin_step()
            pool.map(slot, nbytes)
            try:
                if slot.registration is None:
                    pool.pinned.register(slot)
            except pinlane.OutOfPinnedMemoryError:
                return
            batch = pool.lend(grant, busy=0)
            self.copies.append((self.sim.read_later(address(batch), nbytes), tag))
        if keep:
            self.lent.append((batch, tag, slot))

    @precondition(lambda self: self.lent)
    @rule(index=INDEX)
    def drop(self, index):
        self.lent.pop(index % len(self.lent))

    @rule(stream=POOL)
    def finish_a_stream(self, stream):
        self.streams[stream].record().wait()

    @rule(number=POOL)
    def wait_for_the_device(self, number):
        pool, _ = self.pools[number]
        pool.wait_for_slot()
        pool.unregister_some()

    @rule(number=POOL, keep=st.booleans())
    def end_epoch(self, number, keep):
        self.pools[number][0].end_epoch(keep)

    @rule(number=POOL, close=st.booleans())
    def replace(self, number, close):
        if close:
            self.pools[number][0].close()
        self.pools[number] = self.new_pool()

    @rule()
    def fork(self):
        slots.before_fork()
        forks.children += 1
        self.never_again |= {slot.id for *_, slot in self.lent}

    @rule()
    def empty_cache(self):
        pinlane.empty_cache()

    @invariant()
    def kept_batches_are_intact(self):
        for batch, tag, _ in self.lent:
            assert batch[0] == batch[-1] == tag
            assert pinlane.is_pinned(batch)

    @invariant()
    def the_books_agree_with_the_driver(self):
        stats = pinlane.memory_stats()
        assert stats.reserved_bytes == self.sim.pinned_bytes <= LIMIT
        assert stats.requested_bytes == sum(batch.nbytes for batch, *_ in self.lent)

    def teardown(self):
        del self.pools, self.granted, self.lent
        self.sim.synchronize()
        pinlane.empty_cache()
        assert all((copy == tag).all() for copy, tag in self.copies), "the device read other data"
        assert self.sim.pinned_bytes == pinlane.memory_stats().reserved_bytes == 0
        assert (descriptors(), len(mappings.live)) == self.before


@pytest.mark.parametrize("current_stream", [False, True])
@pytest.mark.parametrize("small_bounds", [False, True])
def test_slots_never_lose_data_or_count(current_stream, small_bounds, monkeypatch):
    if small_bounds:
        monkeypatch.setattr(slots, "MAX_REUSABLE_LEASES", 2)
        monkeypatch.setattr(slots, "CACHE_SLOTS", 1)
    with using(CountingSim) as sim:
        run_state_machine_as_test(
            lambda: SlotMachine(sim, current_stream),
            settings=settings(max_examples=20, stateful_step_count=50),
        )


def test_without_the_fence_the_machine_sees_wrong_data(monkeypatch):
    with using(CountingSim) as sim:
        monkeypatch.setattr(fencing(sim), "record", lambda: PASSED)
        machine = SlotMachine(sim, current_stream=False)
        for _ in range(3):
            machine.next(0, 64, 0, keep=False)
        with pytest.raises(AssertionError, match="other data"):
            machine.teardown()
