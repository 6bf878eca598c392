"""What a loader keeps when it is not running."""

import psutil
import pytest

import pinlane
from pinlane import DataLoader
from pinlane.system.sizes import MIB
from pinlane.transport import slots
from tests.loader.datasets import Table, filled
from tests.memory.fakes import reserved
from tests.support import descriptors

pytestmark = pytest.mark.usefixtures("sim")

SLOT_BYTES = 81_920


def finish(loader, how):
    for position, batch in enumerate(loader):
        assert (batch == position).all()
        if how == "break" and position == 5:
            break


def slot_bytes(pid):
    return sum(part.size for part in psutil.Process(pid).memory_maps() if "memfd:pin" in part.path)


@pytest.mark.parametrize("how", ["end", "break"])
@pytest.mark.parametrize("pin", [False, True])
def test_finished_loaders_share_their_slots(how, pin):
    before = descriptors()
    loaders = [DataLoader(Table(9, filled), num_workers=1, pin_memory=pin) for _ in range(12)]
    for loader in loaders:
        finish(loader, how)
    assert descriptors() - before <= 8
    assert reserved() <= 8 * SLOT_BYTES
    pinlane.empty_cache()
    assert (descriptors(), reserved()) == (before, 0)


def test_training_and_validation_take_turns_without_a_driver_call():
    loaders = [DataLoader(Table(9, filled), num_workers=2, pin_memory=True) for _ in range(2)]
    calls = []
    for loader in loaders * 4:
        finish(loader, "end")
        stats = pinlane.memory_stats()
        calls.append((stats.driver_allocations, stats.driver_frees))
    assert len(set(calls[3:])) == 1


@pytest.mark.parametrize(("bound", "value"), [("CACHE_SLOTS", 3), ("CACHE_BYTES", 3 * SLOT_BYTES)])
def test_the_cache_is_bounded(bound, value, monkeypatch):
    monkeypatch.setattr(slots, bound, value)
    loader = DataLoader(Table(20, filled), num_workers=1, prefetch_factor=12, pin_memory=True)
    finish(loader, "end")
    assert 0 < reserved() <= 3 * SLOT_BYTES


@pytest.mark.parametrize("how", ["end", "break"])
def test_workers_forked_later_do_not_map_another_loaders_slots(how):
    others = slot_bytes(None)  # a cache is a nameless file too, and lasts as long as its process
    first = DataLoader(Table(9, lambda i: filled(i, MIB)), num_workers=2, pin_memory=True)
    finish(first, how)
    assert slot_bytes(None) >= others + 16 * MIB
    with DataLoader(range(4), num_workers=1, persistent_workers=True) as second:
        list(second)
        assert slot_bytes(second.stats().workers[0].pid) < others + MIB
