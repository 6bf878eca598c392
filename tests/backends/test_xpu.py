"""On real dpctl with Intel's CPU runtime, and on a fake of torch's XPU build."""

import sys

import pytest

import pinlane
from pinlane.backends import xpu
from tests.backends.rigs.choice import rerun
from tests.backends.rigs.gated import SYCL_ON_THE_CPU
from tests.support import run_python


@pytest.mark.full
def test_on_real_sycl():
    rerun(
        "xpu",
        "tests/backends/on_sycl.py",
        "tests/backends/test_devices_with_loader.py",
        "tests/transfers/test_transfers.py",
        "tests/transfers/test_into.py",
        "tests/transfers/test_staging.py",
    )


@pytest.mark.full
def test_a_cpu_device_is_used_only_by_name_and_asking_makes_no_context():
    result = run_python(
        """
        import sys, numpy as np, pinlane
        assert pinlane.current_accelerator().name == "host"
        with pinlane.use_accelerator("xpu") as hooks:
            assert not pinlane.is_pinned(np.ones(2))
            pinlane.synchronize()
            assert pinlane.device_info().core_count
            assert hooks._context is None
            kept = pinlane.to_device(np.ones(1 << 20))
        assert "torch" not in sys.modules
        """,
        env=SYCL_ON_THE_CPU,
    )
    assert result.stderr == ""


@pytest.mark.full
def test_without_a_device_it_says_what_to_install():
    code = "import pinlane; pinlane.use_accelerator('xpu').__enter__()"
    result = run_python(code, env={"ONEAPI_DEVICE_SELECTOR": "!*:*"}, check=False)
    assert "SYCL finds no device" in result.stderr


def test_without_dpctl_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "dpctl", None)
    with pytest.raises(pinlane.AcceleratorUnavailableError, match="pip install dpctl"):
        xpu.create()


def test_where_a_fake_torch_drives_the_device_its_pool_is_used_without_dpctl(monkeypatch):
    import torch

    monkeypatch.setitem(sys.modules, "dpctl", None)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("xpu"))
    assert xpu.create().torch_device_type == "xpu"
