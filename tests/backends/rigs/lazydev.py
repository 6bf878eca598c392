"""Real torch with a strict fake device, which has streams and events and defers its copies.

It needs g++, and cannot be uninstalled, so use it in a process of its own.
"""

from contextlib import nullcontext
from functools import cache
from pathlib import Path

import torch

from benchmarks.lockdev import add_device


@cache
def _install():
    return add_device(
        Path(__file__).with_name("lazydev.cpp"),
        "-O0",
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: stream,
        memory_reserved=lambda device: _install().lazydev_blocks_on(device),
    )


class Lazydev:
    name = "torch"

    def __init__(self):
        self.library = _install()

    def uploads(self):
        return self.library.lazydev_uploads()

    def gate(self, stream=None):
        return nullcontext()  # nothing runs anyway until something waits

    def new_stream(self):
        return torch.Stream()

    def use_stream(self, stream):
        return stream

    def on_stream(self, array, stream):
        return array

    def order(self, later, earlier):
        later.wait_stream(earlier)

    def finish(self):
        """A wait through the vendor's own API, which pinlane cannot see."""
        torch.accelerator.synchronize()
