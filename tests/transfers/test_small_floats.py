"""bfloat16 and float8 arrays of NumPy and JAX."""

import numpy as np
import pytest

import pinlane
from tests.backends.rigs import choice
from tests.support import run_python

pytestmark = pytest.mark.full  # ml_dtypes comes with JAX
rig = choice.rig


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_they_reach_the_device_and_come_back(rig, name):
    source = np.arange(6).reshape(2, 3).astype(getattr(pytest.importorskip("ml_dtypes"), name)).T
    moved = pinlane.to_device(source)
    assert not isinstance(moved, np.ndarray)
    back = pinlane.to_host(moved)
    assert (str(back.dtype).removeprefix("torch."), back.tolist()) == (name, source.tolist())
    assert pinlane.to_host(moved, out=np.zeros_like(source)).tolist() == source.tolist()


@pytest.mark.parametrize("accelerator", ["sim", "opencl"])
def test_they_need_no_torch(accelerator):
    pytest.importorskip("jax")
    code = """
        import sys
        sys.modules["torch"] = None
        import jax.numpy as jnp, numpy as np, pinlane

        for dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2):
            array = jnp.arange(6).astype(dtype)
            for source in (array, np.asarray(array), pinlane.from_dlpack(array)):
                moved = pinlane.to_device({"x": source})["x"]
                assert pinlane.current_accelerator().view_of(moved) is not None
                back = pinlane.to_host(moved)
                assert pinlane.is_pinned(back) and back.dtype == dtype
                assert pinlane.is_pinned(pinlane.pin_memory(source))
                assert jnp.from_dlpack(pinlane.from_dlpack(back)).tolist() == list(range(6))
        """
    run_python(code, env={"PINLANE_ACCELERATOR": accelerator})
