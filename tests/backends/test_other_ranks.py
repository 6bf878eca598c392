"""A rank that works on device 1 makes no context on device 0, from any thread."""

import numpy as np
import pytest

import pinlane
from tests.backends.rigs import under
from tests.backends.test_gpu import in_thread
from tests.support import run_python


@pytest.mark.full
@pytest.mark.parametrize("sets_device", [False, True])
def test_waits_through_torch_keep_to_the_ranks_device(sets_device):
    code = f"""
        from tests.backends.rigs.lazydev import Lazydev
        from tests.gpu.contexts import work_on_device_one

        rig = Lazydev()
        work_on_device_one({sets_device})
        assert rig.library.lazydev_take_contexts() == 0b10
        """
    run_python(code, env={"PINLANE_ACCELERATOR": "torch"})


@under("cuda", "rocm")
def test_the_first_question_about_streams_is_asked_on_the_ranks_device(rig):
    rig.fake_torch_build()
    rig.set_device(1)
    pinlane.pin_memory(np.ones(8))
    in_thread(lambda: pinlane.current_accelerator().record_stream_fence().wait())
    assert rig.touched() == [1]
