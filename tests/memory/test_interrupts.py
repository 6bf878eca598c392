"""Ctrl-C at any call of the allocator or of in-place pins: it arrives, and the books stay true."""

import gc

import numpy as np
import pytest

import pinlane
from pinlane.memory import pools
from pinlane.system import mappings
from pinlane.system.sizes import MIB
from pinlane.testing import Sim
from tests.interrupts import at_every_call
from tests.memory.fakes import address, reserved, using


class SyncOnly(Sim):
    record_fence = record_stream_fence = None


def allocate_and_drop(sim, copies):
    pools.active.set(pinlane.MemPool(limit=3 * MIB))
    for tag, nbytes in enumerate((100, 100, MIB, 2 * MIB), 1):
        array = pinlane.empty(nbytes, np.uint8)
        array[:] = tag
        copies.append((sim.read_later(address(array), 100), tag))
        del array
    pinlane.empty_cache()


def pin_and_unpin(sim, copies):
    array = pinlane.pin_in_place(np.full(10_000, 1, np.uint8))
    copies.append((sim.read_later(address(array), 100), 1))
    pinlane.unpin(array)
    pinlane.pin_in_place(array)
    del array
    pinlane.empty_cache()


@pytest.mark.parametrize("fake", [Sim, pytest.param(SyncOnly, marks=pytest.mark.full)])
@pytest.mark.parametrize("program", [allocate_and_drop, pin_and_unpin])
def test_interrupt_at_any_call(fake, program):
    copies, mapped = [], len(mappings.live)

    def check():
        pinlane.empty_cache()
        if reserved():  # the traceback's frames may be in a cycle
            gc.collect()
            pinlane.empty_cache()
        assert (reserved(), len(mappings.live)) == (0, mapped)
        assert not sim._pinned.find(0, 2**63)
        sim.synchronize()
        assert all((copy == tag).all() for copy, tag in copies)
        copies.clear()

    with using(fake) as sim:
        assert at_every_call(lambda: lambda: program(sim, copies), check) > 300
