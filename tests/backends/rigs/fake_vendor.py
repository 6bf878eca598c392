"""A pytest plug-in: a fake backend that can lend, on the fake torch device, under the name "mps".

It lets the lending tests of tests/gpu run without a GPU. The fake device does not know what this
backend registers, so it copies from there at once: this checks the tests' code, not their races.
"""

import torch

import pinlane
from pinlane.accelerator import registry
from pinlane.accelerator.fences import EventFence
from pinlane.backends.torch import TorchPool
from pinlane.system.ranges import Ranges
from tests.backends.rigs.lazydev import Lazydev


class FakeVendor(TorchPool):
    def __init__(self):
        super().__init__(torch, "lazydev")
        self._registered = Ranges()

    def is_pinned_ptr(self, ptr):
        return self._registered.find(ptr) is not None or super().is_pinned_ptr(ptr)

    def register(self, ptr, nbytes):
        if self._registered.find(ptr, nbytes):
            raise pinlane.PinlaneError("registered twice")
        self._registered.add(ptr, nbytes)

    def unregister(self, ptr, nbytes):
        self._registered.remove(ptr, nbytes)

    def record_stream_fence(self):
        return EventFence(torch.accelerator.current_stream().record_event())

    record_fence = record_stream_fence


Lazydev()
registry.BUILT_IN["mps"] = f"{__name__}:FakeVendor"
