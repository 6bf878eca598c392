"""A strict fake of torch 2.16's XPU build. Nothing here has met an Intel GPU.

Streams, events, late copies and the pinned pool are those of lazydev, under real torch. Registering
follows the documented rules of `torch.xpu._pin_memory_utils`.
"""

import ctypes
import mmap
import sys
import types

import torch

from pinlane.accelerator import registry
from tests.backends.rigs import VIOLATION
from tests.backends.rigs.lazydev import Lazydev


class FakeXpu(Lazydev):
    name = "xpu"

    def __init__(self):
        super().__init__()
        self.registered = {}
        self.registrations = 0
        self.refuses = False
        self._started = False
        module = sys.modules["torch.xpu._pin_memory_utils"] = types.ModuleType("fake")
        module.pin_memory, module.unpin_memory = self._pin, self._unpin
        for name, function in {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "init": lambda: setattr(self, "_started", True),
            "is_current_stream_capturing": lambda: False,
            "current_stream": torch.accelerator.current_stream,
            "get_device_properties": lambda device: types.SimpleNamespace(name="Fake Arc"),
            "mem_get_info": lambda device: (1 << 28, 1 << 30),
            "is_bf16_supported": lambda including_emulation=True: True,
            "memory_reserved": lambda device: 1 if device == 0 else 0,
        }.items():
            assert hasattr(torch.xpu, name)
            setattr(torch.xpu, name, function)
        registry.get("xpu").torch_device_type = "lazydev"  # where its copies go

    def is_registered(self, tensor):
        return any(0 <= tensor.data_ptr() - ptr < size for ptr, size in self.registered.items())

    def read_later(self, tensor):
        return tensor.to("lazydev", non_blocking=True)

    def synchronize(self):
        self.finish()

    def _pin(self, ptr, size):
        self._require(self._started, "registering before torch.xpu.init()")
        self._require(
            size and not ptr % mmap.PAGESIZE and not size % mmap.PAGESIZE, "part of a page"
        )
        overlaps = any(ptr < at + n and at < ptr + size for at, n in self.registered.items())
        self._require(not overlaps, "two registrations of one page")
        if self.refuses:
            raise RuntimeError("UR_RESULT_ERROR_UNSUPPORTED_FEATURE")
        self.registered[ptr] = size
        self.registrations += 1
        self.library.lazydev_register(ctypes.c_void_p(ptr), ctypes.c_size_t(size))

    def _unpin(self, ptr):
        self._require(self.registered.pop(ptr, None), "unregistering an unknown address")
        self.library.lazydev_unregister(ctypes.c_void_p(ptr))

    def _require(self, condition, problem):
        if not condition:
            print(f"{VIOLATION}: {problem}", file=sys.stderr)
            raise RuntimeError(problem)
