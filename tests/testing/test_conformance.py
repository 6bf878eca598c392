"""`check_accelerator`: every backend passes, and every check can fail."""

import ctypes
import dataclasses
import mmap
import re
import threading
import types

import numpy as np
import pytest

import pinlane
from pinlane.accelerator.fences import PASSED
from pinlane.backends.host import Host
from pinlane.system.mappings import Mapping, libc
from pinlane.testing import Sim, check_accelerator
from pinlane.testing.sim_streams import SimStream
from tests.backends.rigs import gated, under
from tests.support import locked_bytes, run_python


class NoAddress(Sim):
    def allocate(self, nbytes):
        return ctypes.c_void_p(64)


class SameAddress(Sim):
    def allocate(self, nbytes):
        return next(iter(self._mappings), None) or super().allocate(1 << 20)

    def free(self, ptr, nbytes):
        pass


class Misaligned(Sim):
    def allocate(self, nbytes):
        return super().allocate(nbytes + 8) + 8

    def free(self, ptr, nbytes):
        super().free(ptr - 8, nbytes + 8)


class DropsItsMemory(Sim):
    def allocate(self, nbytes):
        return Mapping(nbytes).address

    def free(self, ptr, nbytes):
        pass


class KnowsOnlyBases(Sim):
    def is_pinned_ptr(self, ptr):
        return ptr in self._mappings


class AlwaysPinned(Sim):
    def is_pinned_ptr(self, ptr):
        return True


class RemembersFreed(Sim):
    last_freed = None

    def is_pinned_ptr(self, ptr):
        return ptr == self.last_freed or super().is_pinned_ptr(ptr)

    def free(self, ptr, nbytes):
        super().free(ptr, nbytes)
        self.last_freed = ptr


class ForgetsAll(Sim):
    def free(self, ptr, nbytes):
        self._pinned = type(self._pinned)()


class WrongError(Sim):
    def allocate(self, nbytes):
        if nbytes > 1 << 40:
            raise RuntimeError("error 2")
        return super().allocate(nbytes)


class NeverFull(Sim):
    def allocate(self, nbytes):
        return 64 if nbytes > 1 << 40 else super().allocate(nbytes)

    def free(self, ptr, nbytes):
        return None if ptr == 64 else super().free(ptr, nbytes)


class NeedsAContext(Sim):
    def is_pinned_ptr(self, ptr):
        return threading.current_thread() is threading.main_thread() and super().is_pinned_ptr(ptr)


class WipesOnRegister(Sim):
    def register(self, ptr, nbytes):
        ctypes.memset(ptr, 0, nbytes)
        super().register(ptr, nbytes)


class UnsharesOnRegister(Sim):
    def register(self, ptr, nbytes):
        values, fixed = ctypes.string_at(ptr, nbytes), 0x10
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | fixed
        assert libc.mmap(ptr, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == ptr
        ctypes.memmove(ptr, values, nbytes)
        super().register(ptr, nbytes)


class WholePagesOnly(Sim):
    def register(self, ptr, nbytes):
        if ptr % mmap.PAGESIZE:
            raise ValueError("unaligned")
        super().register(ptr, nbytes)


class NeverUnregisters(Sim):
    def unregister(self, ptr, nbytes):
        return super().unregister(ptr, nbytes) if ptr in self._mappings else None


class HalfCapable(Host):
    def new_stream(self, index=None):
        return SimStream(self)


class FencesOneStream(Sim):
    def record_fence(self):
        return self.record_stream_fence()


class DoneTooSoon(Sim):
    def record_fence(self):
        return types.SimpleNamespace(done=lambda: True, wait=super().record_fence().wait)


class NeverDone(Sim):
    def record_fence(self):
        return types.SimpleNamespace(done=lambda: False, wait=super().record_fence().wait)


class EmptyStreamFence(Sim):
    def record_stream_fence(self):
        return PASSED


class SynchronizesOneStream(Sim):
    def synchronize(self, index=None):
        self.record_stream_fence().wait()


class IgnoresOffsets(Sim):
    class Stream(SimStream):
        def download(self, memory, offset, ptr, nbytes):
            super().download(memory, 0, ptr, nbytes)

    def _make_stream(self, index, *, default):
        return self.Stream(self)


class IgnoresOrder(IgnoresOffsets):
    class Stream(SimStream):
        def wait_for(self, fence):
            pass


class LosesOffsets(Sim):
    def array_of(self, view, stream):
        return super().array_of(dataclasses.replace(view, offset=0), stream)


class ClaimsAnyArray(Sim):
    def view_of(self, obj):
        return super().view_of(obj) or (None, self.current_stream())


class AlwaysCapturing(Sim):
    def is_capturing(self):
        return True


class NoDevices(Host):
    def device_count(self):
        return 0


class PlainList(Sim):
    def list_processes(self, index):
        return []


class TotalFirst(Sim):
    def mem_get_info(self, index):
        return 16, 4


BROKEN = {
    HalfCapable: "capabilities: .* SupportsCopies. Add: current_stream, array_of, view_of",
    NoAddress: "allocation: .* must return an address as an int",
    SameAddress: "allocation: .* overlaps a block",
    Misaligned: "allocation: .* not aligned to 64",
    DropsItsMemory: "allocation: The host can write only 0",
    KnowsOnlyBases: "pinned_pointers: .* false of byte 32 of the 64",
    AlwaysPinned: "ordinary_pointers: .* true of ordinary memory",
    RemembersFreed: "freeing: .* given back to the system",
    ForgetsAll: "freeing: .* unpinned another",
    WrongError: "out_of_memory: .* got RuntimeError: error 2",
    NeverFull: "out_of_memory: .* returned an address",
    NeedsAContext: "other_threads: .* another thread's allocate",
    WipesOnRegister: "registering: .* changed the memory's contents",
    UnsharesOnRegister: "registering: .* no longer shows what a worker writes",
    WholePagesOnly: "registering: ValueError: unaligned",
    NeverUnregisters: "registering: .* still true after unregister",
    IgnoresOffsets: "copies: .* offset 4099 .* other bytes",
    IgnoresOrder: "stream_order: .* overtook",
    LosesOffsets: "arrays: .* must give the same view",
    ClaimsAnyArray: "arrays: .* None for a NumPy array",
    FencesOneStream: r"fences: wait\(\) .* on a side stream",
    DoneTooSoon: r"fences: .* was done\(\) while a copy",
    NeverDone: r"fences: .* not done\(\) after its wait",
    EmptyStreamFence: "stream_fences: .* on the current stream",
    SynchronizesOneStream: "synchronizing: .* on a side stream",
    AlwaysCapturing: "graph_capture: .* outside a capture",
    NoDevices: "device_facts: .* at least 1",
    PlainList: "device_facts: .* must return a ProcessList",
    TotalFirst: r"device_facts: .* got \(16, 4\)",
}


@pytest.mark.parametrize("backend", BROKEN)
def test_a_broken_back_end_is_told_what_is_wrong(backend):
    with pytest.raises(AssertionError, match=f"\n- {BROKEN[backend]}"):
        check_accelerator(backend())


def test_every_check_has_a_back_end_that_fails_it():
    class Complete(Sim):
        def is_capturing(self):
            return False

    assert set(check_accelerator(Complete())) == {text.split(":")[0] for text in BROKEN.values()}


def test_all_failures_are_listed_at_once():
    class Twice(TotalFirst, WrongError):
        pass

    with pytest.raises(AssertionError, match="<accelerator Twice> fails 2 of") as caught:
        check_accelerator(Twice())
    assert re.findall(r"- (\w+):", str(caught.value)) == ["out_of_memory", "device_facts"]


@pytest.mark.parametrize("wrong", [Sim, "sim", None])
def test_only_an_instance_is_taken(wrong):
    with pytest.raises(TypeError, match="takes an instance"):
        check_accelerator(wrong)


def test_it_needs_neither_pytest_nor_torch_nor_assert():
    code = """
        import sys
        from pinlane.testing import Sim, check_accelerator
        check_accelerator(Sim())
        print(sorted({"pytest", "torch"} & set(sys.modules)))
        Sim.is_pinned_ptr = lambda self, ptr: True
        check_accelerator(Sim())
        """
    result = run_python(code, env={"PYTHONOPTIMIZE": "1"}, check=False)
    assert result.stdout == "[]\n"
    assert "- ordinary_pointers:" in result.stderr


def test_host_conforms_and_nothing_stays_locked(host):
    before = locked_bytes()
    assert {"registering", "fences", "device_facts"} < set(check_accelerator(host))
    assert locked_bytes() == before


def test_sim_conforms(sim):
    assert {"registering", "fences", "copies"} < set(check_accelerator(sim))


def copies_of(rig):
    """`start_copy` for a rig whose device is driven from outside the backend."""

    def start(array, side_stream):
        stream = [rig.stream()] if side_stream and rig.name != "mps" else []
        target = rig.read_later(array, *stream)
        return lambda: (rig.synchronize(), target)[1]

    if rig.name != "mps":
        rig.set_device(0)
    return start


@under("cuda", "rocm", "mps")
def test_the_gpu_back_ends_conform_and_would_not_without_their_waits(rig):
    hooks = pinlane.current_accelerator()
    ran = check_accelerator(hooks, start_copy=copies_of(rig))
    assert {"registering", "stream_fences", "synchronizing", "device_facts"} < set(ran)
    assert ("fences" in ran) is (rig.name != "rocm")
    hooks.synchronize = lambda index=None: None
    with pytest.raises(AssertionError, match=r"1 of \d+ checks:\n- synchronizing"):
        check_accelerator(hooks, start_copy=copies_of(rig))


@under("cuda", STANDIN_VERSION="12040")
def test_an_older_cuda_driver_conforms(rig):
    ran = check_accelerator(pinlane.current_accelerator(), start_copy=copies_of(rig))
    assert "fences" not in ran


@under("torch")
def test_the_torch_back_end_conforms(rig):
    assert "synchronizing" in check_accelerator(pinlane.current_accelerator())


def conforms_behind_gates(rig):
    def start(array, side_stream):
        stream = rig.new_stream() if side_stream else rig.hooks.current_stream()
        rig.shut(stream)
        with rig.use_stream(stream):
            target = rig.read_later(array)
        return lambda: (stream.record().wait(), np.array(target))[1]

    assert {"copies", "stream_order", "arrays"} < set(check_accelerator(rig.hooks))
    with rig.opening_on_waits():
        check_accelerator(rig.hooks, start_copy=start)


@pytest.mark.full
@pytest.mark.parametrize("rig", ["OpenCL", "Sycl"])
def test_the_real_drivers_conform(rig):
    code = f"""
        from tests.backends.rigs import gated
        from tests.testing.test_conformance import conforms_behind_gates
        conforms_behind_gates(gated.{rig}())
        """
    run_python(code, env=gated.SYCL_ON_THE_CPU if rig == "Sycl" else None)


@pytest.mark.parametrize(
    ("method", "check"), [("record_fence", "fences"), ("synchronize", "synchronizing")]
)
def test_a_wait_that_never_returns_names_its_check(method, check):
    release = threading.Event()
    never = types.SimpleNamespace(done=release.is_set, wait=release.wait)
    hooks = Host()
    setattr(hooks, method, release.wait if method == "synchronize" else lambda: never)
    try:
        with pytest.raises(AssertionError, match=rf"(?s)- {check}: .* within 1 seconds.*Not run"):
            check_accelerator(hooks, timeout=1)
    finally:
        release.set()
