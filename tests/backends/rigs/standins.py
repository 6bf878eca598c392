"""What a user's program does with a GPU, done through each vendor's API on its stand-in."""

import ctypes
import sys
import threading
import types
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p

import numpy as np

from tests.backends.rigs.memory import bytes_of

NON_BLOCKING, GLOBAL_CAPTURE, PORTABLE = 1, 0, 1


class StandIn:
    def __init__(self, library):
        self.library = library
        self._targets = []  # device memory, which a pending copy must not lose

    def count(self, what, *arguments):
        """One of the `standin_*` functions of standin.h."""
        return getattr(self.library, f"standin_{what}")(*arguments)

    def touched(self):
        return [device for device in range(8) if self.count("touched", device)]

    def is_registered(self, array):
        return bool(self.count("is_registered", c_void_p(bytes_of(array)[0])))

    def read_later(self, array, stream=0):
        """Like `array.to(device, non_blocking=True)`: it returns at once and keeps no source."""
        address, like = bytes_of(array)
        self._targets.append(target := np.zeros_like(like))
        assert self.copy(target.ctypes.data, address, target.nbytes, stream) == 0
        return target

    @contextmanager
    def capture(self, *, blocking=False):
        """Capture a graph on a new stream in the strictest mode. Fails if anything spoilt it."""
        stream = self.stream(blocking=blocking)
        assert self.begin_capture(stream) == 0
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if isinstance(cuda, FakeTorchCuda):
            with cuda.stream(stream, capturing=True):
                yield
        else:
            yield
        assert self.end_capture(stream) == 0, "the capture was invalidated"

    @contextmanager
    def endless_kernel(self):
        """Keep a stream of its own busy for as long as the block lasts."""
        self.library.standin_launch_endless_kernel(c_void_p(self.stream()))
        try:
            yield
        finally:
            self.library.standin_end_kernels()

    def fake_torch_build(self):
        """Make the CPU build of torch look like one for this GPU."""
        import torch

        from pinlane.system import torch_private

        torch.version.cuda, torch.version.hip = self.torch_versions
        torch.cuda = fake = FakeTorchCuda(self, torch.cuda)
        torch.empty = torch_private.unpatched_empty = fake.with_pinned_pool(torch, torch.empty)
        torch.accelerator.current_accelerator = lambda check_available=False: (
            None if check_available and not fake.is_available() else torch.device("cuda")
        )
        return fake


class CudaStandIn(StandIn):
    name = "cuda"
    torch_versions = ("13.0", None)

    @property
    def api(self):
        from cuda.bindings import driver

        return driver

    def start(self):
        return self.api.cuInit(0)[0]

    def set_device(self, index):
        self.start()
        assert self.api.cuCtxSetCurrent(self.api.cuDevicePrimaryCtxRetain(index)[1])[0] == 0

    def thread_device(self):
        has_context = int(self.api.cuCtxGetCurrent()[1])
        return int(self.api.cuCtxGetDevice()[1]) if has_context else 0

    def stream(self, *, blocking=False):
        return int(self.api.cuStreamCreate(0 if blocking else NON_BLOCKING)[1])

    def allocate(self, nbytes):
        return self.api.cuMemHostAlloc(nbytes, PORTABLE)[1]

    def register(self, address, nbytes):
        return self.api.cuMemHostRegister(address, nbytes, PORTABLE)[0]

    def unregister(self, address):
        return self.api.cuMemHostUnregister(address)[0]

    def copy(self, target, source, nbytes, stream=0):
        return self.api.cuMemcpyHtoDAsync(target, source, nbytes, stream)[0]

    def synchronize(self):
        return self.api.cuCtxSynchronize()[0]

    def begin_capture(self, stream):
        mode = self.api.CUstreamCaptureMode(GLOBAL_CAPTURE)
        return self.api.cuStreamBeginCapture(stream, mode)[0]

    def end_capture(self, stream):
        return self.api.cuStreamEndCapture(stream)[0]


class HipStandIn(StandIn):
    name = "rocm"
    torch_versions = (None, "7.1")

    def _get(self, kind, function, *arguments):
        result = kind()
        assert getattr(self.library, function)(byref(result), *arguments) == 0
        return result.value

    def start(self):
        return self.library.hipGetDeviceCount(byref(ctypes.c_int()))

    def set_device(self, index):
        assert self.library.hipSetDevice(index) == 0
        self.stream()  # HIP calls a device active once it has a queue

    def thread_device(self):
        return self._get(ctypes.c_int, "hipGetDevice")

    def stream(self, *, blocking=False):
        return self._get(c_void_p, "hipStreamCreateWithFlags", 0 if blocking else NON_BLOCKING)

    def allocate(self, nbytes):
        return self._get(c_void_p, "hipHostMalloc", c_size_t(nbytes), PORTABLE)

    def register(self, address, nbytes):
        return self.library.hipHostRegister(c_void_p(address), c_size_t(nbytes), PORTABLE)

    def unregister(self, address):
        return self.library.hipHostUnregister(c_void_p(address))

    def copy(self, target, source, nbytes, stream=0):
        arguments = c_void_p(target), c_void_p(source), c_size_t(nbytes), c_void_p(stream)
        return self.library.hipMemcpyHtoDAsync(*arguments)

    def synchronize(self):
        return self.library.hipDeviceSynchronize()

    def begin_capture(self, stream):
        return self.library.hipStreamBeginCapture(c_void_p(stream), GLOBAL_CAPTURE)

    def end_capture(self, stream):
        return self.library.hipStreamEndCapture(c_void_p(stream), byref(c_void_p()))


class FakeTorchCuda:
    """A fake of `torch.cuda` over a stand-in: lazy start, and a current stream for each thread."""

    def __init__(self, rig, real):
        self._rig, self._real = rig, real
        self._initialized = False
        self._has_streams = False
        self.pool_allocations = 0
        self._thread = threading.local()

    def __getattr__(self, name):
        return getattr(self._real, name)

    def with_pinned_pool(self, torch, empty):
        """Like torch's, the pool calls the driver on a device in use, or else on the first.
        It never reuses a block.
        """

        def allocate(*size, pin_memory=False, **options):
            like = empty(*size, **options)
            if not pin_memory:
                return like
            self.init()
            self._rig.set_device(min(self._rig.touched() or [self._rig.thread_device()]))
            self.pool_allocations += 1
            block = (ctypes.c_char * like.nbytes).from_address(self._rig.allocate(like.nbytes))
            return torch.frombuffer(block, dtype=like.dtype).view(like.shape)

        return allocate

    def is_available(self):
        return self._rig.start() == 0  # the real one starts the driver too

    def init(self):
        assert self.is_available()
        self._initialized = True

    def is_initialized(self):
        return self._initialized

    def current_device(self):
        self.init()
        return self._rig.thread_device()

    def current_stream(self, device):
        self.init()
        if not self._has_streams:  # torch asks the current device for its range of priorities
            self._has_streams = True
            self._rig.library.standin_touch(self._rig.thread_device())
        streams = getattr(self._thread, "streams", {})
        return types.SimpleNamespace(cuda_stream=streams.get(device, 0))

    def is_current_stream_capturing(self):
        return getattr(self._thread, "capturing", False)

    @contextmanager
    def stream(self, stream, *, capturing=False):
        self._thread.streams, self._thread.capturing = {self.current_device(): stream}, capturing
        try:
            yield
        finally:
            self._thread.streams, self._thread.capturing = {}, False
