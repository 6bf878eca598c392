"""Accelerators with arrays of their own, whose streams a test can hold back.

A gate stays shut until its block ends or something blocks on it, so a real driver behaves like
`sim`: a copy that nobody waits for has not run.
"""

import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np

from pinlane.accelerator import registry
from tests.backends.rigs.memory import bytes_of

SYCL_ON_THE_CPU = {"OCL_ICD_FILENAMES": str(Path(sys.prefix, "lib", "libintelocl.so"))}
"""Must be in the environment before dpctl loads."""

PATIENCE_SECONDS = 1.0  # a wait that takes this long is behind another stream's gate


class Sim:
    name = "sim"

    def __init__(self):
        self.hooks = registry.get(self.name)
        self.new_stream, self.use_stream = self.hooks.new_stream, self.hooks.use_stream

    def gate(self, stream=None):
        return nullcontext()

    def on_stream(self, array, stream):
        return self.hooks.array_of(self.hooks.view_of(array)[0], stream)

    def order(self, later, earlier):
        later.wait_for(earlier.record())

    def finish(self):
        """A wait through the vendor's own API, which pinlane cannot see."""
        self.hooks.current_stream().record().wait()

    def read_later(self, array):
        """Like `array.to(device, non_blocking=True)`: it returns at once and keeps no source.

        The result holds the array's values once the stream has been waited for.
        """
        address, like = bytes_of(array)
        stream, target = self.hooks.current_stream(), np.zeros_like(like)
        memory = stream.upload(address, like.nbytes)
        stream.download(memory, 0, target.ctypes.data, like.nbytes)
        _in_use.append((memory, target))
        return target


_in_use = []


class _Gated(Sim):
    def __init__(self):
        super().__init__()
        self._shut = []

    @contextmanager
    def gate(self, stream=None):
        """Hold back whatever is queued on a stream from now on."""
        self.shut(stream)
        try:
            with self.opening_on_waits():
                yield
        finally:
            self.open()

    def shut(self, stream=None):
        stream = stream or self.hooks.current_stream()
        self._shut.append((stream, self._bar(stream.queue)))

    def open(self, stream=None):
        for entry in [entry for entry in self._shut if stream in (None, entry[0])]:
            self._shut.remove(entry)
            entry[1]()

    @contextmanager
    def opening_on_waits(self):
        kind = type(self.hooks.current_stream())
        record = kind.record
        with mock.patch.object(kind, "record", lambda s: _Opening(self, s, record(s))):
            yield

    def finish(self):
        self.open()
        self._finish(self.hooks.runtime)


class _Opening:
    """The driver's own fence, but waiting for it opens the gates in front of it."""

    def __init__(self, rig, stream, fence):
        self._rig, self._fence = rig, fence
        self._own = [entry for entry in rig._shut if entry[0] is stream]
        self.event, self.done = fence.event, fence.done

    def wait(self):
        for entry in self._own:
            if entry in self._rig._shut:
                self._rig._shut.remove(entry)
                entry[1]()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._rig._shut and not self.done():
            time.sleep(0.001)
            if time.monotonic() > deadline:
                self._rig.open()
        self._fence.wait()


class OpenCL(_Gated):
    """Real PoCL."""

    name = "opencl"

    def _bar(self, queue):
        import pyopencl as cl

        event = cl.UserEvent(queue.context)
        cl.enqueue_barrier(queue, wait_for=[event])
        return lambda: event.set_status(cl.command_execution_status.COMPLETE)

    def _finish(self, queue):
        queue.finish()


class Sycl(_Gated):
    """Real dpctl on Intel's CPU runtime. Needs a process started with SYCL_ON_THE_CPU."""

    name = "xpu"

    def _bar(self, queue):
        # dpctl has no user events, but it drops these arguments in a host task, which can block.
        opened, caller, too_soon = threading.Event(), threading.get_ident(), [True]

        class Bar:
            def __del__(self):
                too_soon.append(True) if threading.get_ident() == caller else opened.wait()

        while too_soon:  # the task ran before this thread had dropped its own reference
            too_soon.clear()
            task = queue._submit_keep_args_alive(Bar(), [queue.submit_barrier()])
        queue.submit_barrier([task])
        return opened.set

    def _finish(self, queue):
        queue.wait()
