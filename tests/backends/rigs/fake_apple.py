"""Strict fakes of what the mps backend calls. Nothing here has met a Mac."""

import contextlib
import ctypes
import itertools
import os
import sys
import types
from collections import deque
from pathlib import PurePosixPath

import numpy as np
import torch

from tests.backends.rigs import VIOLATION
from tests.backends.rigs.memory import bytes_of

UTF8, INT64 = 0x08000100, 4


class FakeMps:
    """A fake of `torch.mps`. Copies read their source, pinned or not, only when waited for."""

    def __init__(self):
        self._pid = os.getpid()
        self._pending = deque()
        self._queued = 0
        self.events = 0
        fake = self

        class Event:
            def __init__(self):
                fake._enter()
                fake.events += 1
                self._number = None

            def record(self):
                fake._enter()
                self._number = fake._queued

            def query(self):
                fake._enter()
                return self._number is not None and fake._reached(self._number)

            def synchronize(self):
                fake._run(self._number)

            def __del__(self):
                fake._enter()

        self.Event = Event

    def _enter(self, getpid=os.getpid):
        if getpid() != self._pid:
            print(f"{VIOLATION}: torch.mps in a forked child", file=sys.stderr)

    def _reached(self, number):
        return not self._pending or self._pending[0][0] > number

    def _run(self, number):
        self._enter()
        while not self._reached(number):
            _, address, target = self._pending.popleft()
            ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def read_later(self, array):
        address, like = bytes_of(array)
        self._queued += 1
        self._pending.append((self._queued, address, target := np.zeros_like(like)))
        return target

    def synchronize(self):
        self._run(self._queued)

    def recommended_max_memory(self):
        return 3 << 28

    def driver_allocated_memory(self):
        return 1 << 28


class FakeStreams:
    """What torch 2.15 adds to `torch.mps`: a pool of 32 streams, each with a queue of its own."""

    def __init__(self):
        self._streams = [types.SimpleNamespace(stream_id=n, queue=FakeMps()) for n in range(33)]
        self._current = self._streams[0]
        fake = self

        class Event:
            def record(self):
                self._event = fake._current.queue.Event()
                self._event.record()
                self.query, self.synchronize = self._event.query, self._event.synchronize

        vars(torch.mps).update(
            Event=Event,
            Stream=itertools.cycle(self._streams[1:]).__next__,
            stream=self._use,
            current_stream=lambda: self._current,
            default_stream=lambda: self._streams[0],
            synchronize=self.synchronize,
        )

    def read_later(self, array, stream=None):
        return (stream or self._current).queue.read_later(array)

    def synchronize(self):
        for stream in self._streams:
            stream.queue.synchronize()

    @contextlib.contextmanager
    def _use(self, stream):
        before, self._current = self._current, stream
        yield
        self._current = before


class FakeFrameworks:
    """A fake of IOKit and CoreFoundation behind real C function pointers, so that the backend's
    prototypes matter: its references need 64 bits. It counts what has not been released.
    """

    def __init__(self):
        self.properties = {"model": "Fake M9", "gpu-core-count": 38}
        """None means that there is no such service."""
        self.owned = {}
        self._references = itertools.count(1 << 40)
        pointer, word, long = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_long
        self._calls = {
            "IOKit": {
                "IOServiceMatching": (self._own, pointer, ctypes.c_char_p),
                "IOServiceGetMatchingService": (self._service, word, word, pointer),
                "IORegistryEntryCreateCFProperty": (self._get, pointer, word, *[pointer] * 2, word),
                "IOObjectRelease": (self._release, ctypes.c_int, word),
            },
            "CoreFoundation": {
                "CFStringCreateWithCString": (
                    self._string,
                    pointer,
                    pointer,
                    ctypes.c_char_p,
                    word,
                ),
                "CFStringGetCString": (self._text, ctypes.c_bool, pointer, pointer, long, word),
                "CFNumberGetValue": (self._number, ctypes.c_bool, pointer, long, pointer),
                "CFGetTypeID": (lambda value: id(type(self.owned[value])), long, pointer),
                "CFStringGetTypeID": (lambda: id(str), long),
                "CFNumberGetTypeID": (lambda: id(int), long),
                "CFRelease": (self._release, ctypes.c_int, pointer),
            },
        }

    def load(self, name):
        library = types.SimpleNamespace(callbacks=[])
        for symbol, (function, *prototype) in self._calls[name].items():
            library.callbacks.append(ctypes.CFUNCTYPE(*prototype)(function))
            address = ctypes.cast(library.callbacks[-1], ctypes.c_void_p).value
            setattr(library, symbol, ctypes.CDLL(None)._FuncPtr(address))  # without a prototype
        return library

    def _own(self, value):
        self.owned[reference := next(self._references)] = value
        return reference

    def _release(self, reference):
        del self.owned[reference]
        return 0

    def _service(self, port, matching):
        if self.owned.pop(matching) != b"AGXAccelerator" or self.properties is None:
            return 0
        self.owned[7] = self.properties
        return 7

    def _get(self, service, key, allocator, options):
        value = self.owned[service].get(self.owned[key])
        return None if value is None else self._own(value)

    def _string(self, allocator, text, encoding):
        assert encoding == UTF8
        return self._own(text.decode())

    def _text(self, value, buffer, size, encoding):
        assert encoding == UTF8
        text = self.owned[value].encode() + b"\0"
        return len(text) <= size and bool(ctypes.memmove(buffer, text, len(text)))

    def _number(self, value, kind, result):
        assert kind == INT64
        ctypes.c_int64.from_address(result).value = self.owned[value]
        return True


class FakeApple:
    name = "mps"

    def __init__(self):
        self.mps, self.frameworks = FakeMps(), FakeFrameworks()
        self.read_later, self.synchronize = self.mps.read_later, self.mps.synchronize
        for name in ("Event", "synchronize", "recommended_max_memory", "driver_allocated_memory"):
            assert hasattr(torch.mps, name)
            setattr(torch.mps, name, getattr(self.mps, name))
        vars(torch.mps).pop("Stream", None)  # as before torch 2.15; `FakeStreams` brings it back
        torch.backends.mps.is_available = torch.backends.mps.is_built = lambda: True
        torch.backends.mps.is_macos_or_newer = lambda major, minor: (major, minor) <= (15, 0)
        torch.accelerator.current_accelerator = lambda check_available=False: torch.device("mps")
        torch.accelerator.is_available = lambda: True
        ctypes.CDLL = self._library_loader(ctypes.CDLL)

    def _library_loader(self, real):
        def load(path, *arguments, **options):
            name = PurePosixPath(path or "").name
            if path == f"/System/Library/Frameworks/{name}.framework/{name}":
                return self.frameworks.load(name)
            return real(path, *arguments, **options)

        return load
