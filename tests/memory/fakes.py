"""Strict fakes of weaker backends. Each hides some capabilities of a `Sim`."""

import itertools
from contextlib import contextmanager

import pinlane
from pinlane.testing import Sim

_numbers = itertools.count()


class FakeTwoHooks(pinlane.AcceleratorHooks):
    """Nothing can wait for it, so its `free` does."""

    def __init__(self):
        self.sim = Sim()
        self.live = {}

    def is_pinned_ptr(self, ptr):
        return self.sim.is_pinned_ptr(ptr)

    def pinned_allocator(self):
        return self

    def allocate(self, nbytes):
        ptr = self.sim.allocate(nbytes)
        self.live[ptr] = nbytes
        return ptr

    def free(self, ptr, nbytes):
        self.before_free()
        self.sim.free(ptr, nbytes)  # raises while a copy is pending
        assert self.live.pop(ptr) == nbytes

    def before_free(self):
        self.sim.synchronize()


class FakeSyncOnly(FakeTwoHooks):
    synchronizations = 0

    def before_free(self):
        pass

    def synchronize(self, index=None):
        self.synchronizations += 1
        self.sim.synchronize()

    def register(self, ptr, nbytes):
        self.sim.register(ptr, nbytes)

    def unregister(self, ptr, nbytes):
        self.sim.unregister(ptr, nbytes)


class FakeFenced(FakeSyncOnly):
    def record_fence(self):
        return self.sim.record_fence()


class FakeCapturing(FakeFenced):
    """Counts the calls that would break a graph capture, and refuses them during one."""

    capturing = False
    fences = 0

    def is_capturing(self):
        return self.capturing

    def before_free(self):
        assert not self.capturing

    def synchronize(self, index=None):
        assert not self.capturing
        super().synchronize()

    def record_fence(self):
        assert not self.capturing
        self.fences += 1
        return super().record_fence()


@contextmanager
def using(factory):
    name = f"fake-{next(_numbers)}"
    pinlane.register_accelerator(name, factory)
    with pinlane.use_accelerator(name) as hooks:
        yield hooks


def address(array):
    return array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data


def reserved():
    return pinlane.memory_stats().reserved_bytes
