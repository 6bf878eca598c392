"""The stand-ins must refuse what real drivers refuse, or the tests above them prove nothing."""

import pytest

from tests.backends.rigs import VIOLATION, run_on

pytestmark = pytest.mark.full

SETUP = """
import os, threading
import numpy as np
import pinlane
from pinlane.system.mappings import Mapping
rig.set_device(0)
memory, target = Mapping(16384), np.zeros(16384, np.uint8)
base = memory.address
"""

FAULTS = {
    "overlaps pinned memory": """
rig.register(base, 8192)
assert rig.register(base + 4096, 8192) == 712""",
    "no bytes": "assert rig.register(base, 0)",
    "not its base": "rig.register(base, 8192); assert rig.unregister(base + 4096)",
    "crosses the edge": """
rig.register(base, 4096); rig.register(base + 4096, 4096)
assert rig.copy(target.ctypes.data, base, 8192)""",
    "a copy still reads it": """
rig.register(base, 4096); rig.copy(target.ctypes.data, base, 4096)
assert rig.unregister(base)""",
    "Synchronize: invalidated a capture": """
rig.begin_capture(stream := rig.stream())
assert rig.synchronize() and rig.end_capture(stream)""",
    "Register.*: invalidated a capture": """
rig.begin_capture(stream := rig.stream())
thread = threading.Thread(target=lambda: (rig.set_device(0), rig.register(base, 4096)))
thread.start(); thread.join()
assert rig.end_capture(stream)""",
    "in a forked child": """
if not os.fork():
    os._exit(int(rig.synchronize()))
assert os.wait()[1]""",
}
CUDA_FAULTS = {
    "no current context": "rig.api.cuCtxSetCurrent(0); assert rig.register(base, 4096) == 201",
    "cuCtxRecordEvent: invalidated a capture": """
rig.begin_capture(stream := rig.stream())
event, context = rig.api.cuEventCreate(2)[1], rig.api.cuCtxGetCurrent()[1]
assert rig.api.cuCtxRecordEvent(context, event)[0] == 900 and rig.end_capture(stream)""",
}


@pytest.mark.parametrize(
    ("name", "fault"),
    [("cuda", f) for f in FAULTS | CUDA_FAULTS] + [("rocm", f) for f in FAULTS],
)
def test_a_fault_fails_its_call_and_its_test(name, fault):
    with pytest.raises(AssertionError, match=rf"^{VIOLATION}: .*{fault}"):
        run_on(name, SETUP + (FAULTS | CUDA_FAULTS)[fault])


@pytest.mark.parametrize("name", ["cuda", "rocm"])
def test_a_copy_reads_pinned_memory_only_when_waited_for(name):
    code = """
source = np.asarray(memory)
staged = rig.read_later(source)
rig.register(base, 16384)
late = rig.read_later(source, rig.stream())
source[:] = 1
rig.synchronize()
assert not staged.any() and late.all()
"""
    run_on(name, SETUP + code)


@pytest.mark.parametrize("name", ["cuda", "rocm"])
@pytest.mark.parametrize("call", ["unregister(base, 4096)", "free(block, 4096)", "synchronize()"])
def test_unpinning_waits_for_every_stream(name, call):
    code = f"""
hooks = pinlane.current_accelerator()
hooks.register(base, 4096)
block = hooks.allocate(4096)
thread = threading.Thread(target=lambda: hooks.{call})
with rig.endless_kernel():
    thread.start()
    thread.join(0.3)
    assert thread.is_alive()
thread.join()
"""
    run_on(name, SETUP + code)
