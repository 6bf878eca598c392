"""What a backend gets for its two hooks, and for one fence more."""

import itertools

import numpy as np
import pytest
import torch

import pinlane
from pinlane.accelerator import registry
from pinlane.testing import Sim, check_accelerator
from tests.support import assert_same

MIB = 1 << 20
_numbers = itertools.count()


class TwoHooks(pinlane.AcceleratorHooks):
    """Its driver is a `Sim` of its own, which refuses to free what a copy still reads."""

    def __init__(self):
        self.driver = Sim()
        self.allocations = self.frees = 0

    def is_pinned_ptr(self, ptr):
        return self.driver.is_pinned_ptr(ptr)

    def pinned_allocator(self):
        return self

    def allocate(self, nbytes):
        self.allocations += 1
        return self.driver.allocate(nbytes)

    def free(self, ptr, nbytes):
        self.frees += 1
        self.driver.synchronize()
        self.driver.free(ptr, nbytes)


class Fenced(TwoHooks):
    def record_fence(self):
        return self.driver.record_fence()


@pytest.fixture(params=[TwoHooks, Fenced])
def hooks(request, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    pinlane.register_accelerator(name := f"vendor{next(_numbers)}", request.param)
    with pinlane.use_accelerator(name) as made:
        yield made


def test_it_conforms(hooks):
    assert ("fences" in check_accelerator(hooks)) is isinstance(hooks, Fenced)


def test_it_gets_pin_memory(hooks):
    batch = {"x": torch.arange(6).view(2, 3), "y": [np.ones(4)]}
    pinned = pinlane.pin_memory(batch)
    assert_same(pinned, batch)
    assert (pinlane.is_pinned(pinned), pinlane.is_pinned(batch)) == (True, False)
    assert hooks.driver.is_pinned_ptr(pinned["x"].data_ptr())


def test_it_gets_budgets(hooks):
    pinlane.set_memory_limit(3 * MIB)
    kept = pinlane.empty(2 * MIB, np.uint8)
    assert pinlane.memory_stats().reserved_bytes == 2 * MIB
    with pytest.raises(pinlane.OutOfPinnedMemoryError, match=hooks.name):
        pinlane.empty(2 * MIB, np.uint8)
    del kept
    assert pinlane.is_pinned(pinlane.empty(3 * MIB, np.uint8))


@pytest.mark.parametrize("workers", [0, 2])
def test_it_gets_the_loader_and_late_copies_are_safe(hooks, workers):
    data, copies = torch.randint(255, (24, MIB // 8), dtype=torch.uint8), []
    with pinlane.DataLoader(data, 2, num_workers=workers, pin_memory=True) as loader:
        for batch in loader:
            assert hooks.driver.is_pinned_ptr(batch.data_ptr())
            copies.append(hooks.driver.read_later(batch.data_ptr(), batch.nbytes))
    hooks.driver.synchronize()
    assert_same(np.concatenate(copies), data.numpy().ravel())


def test_it_is_cached_only_once_it_can_fence(hooks):
    for _ in range(10):
        pinlane.empty(MIB, np.uint8)
    pinlane.memory_stats()
    assert (hooks.allocations, hooks.frees) == ((1, 0) if isinstance(hooks, Fenced) else (10, 10))
