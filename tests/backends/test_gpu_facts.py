"""Device facts of the cuda and rocm backends, on their stand-in drivers."""

import ctypes
import sys
import types

import pytest

import pinlane
from pinlane import DeviceInfo, ProcessInfo
from tests.backends.rigs import APART, run_on, under
from tests.support import run_python

GPUS = "cuda", "rocm"


@under(*GPUS)
def test_devices_are_described_without_a_context(rig):
    first, second = {"cuda": ("sm_80", "sm_75"), "rocm": ("gfx942", "gfx1030")}[rig.name]
    assert pinlane.device_info() == DeviceInfo("Stand-in GPU 0", first, 100, 16 << 30, True, True)
    assert pinlane.device_info(1) == DeviceInfo(
        "Stand-in GPU 1", second, 101, 32 << 30, True, False
    )
    assert pinlane.is_bf16_supported(1)
    assert not pinlane.is_bf16_supported(1, including_emulation=False)
    with pytest.raises(pinlane.AcceleratorUnavailableError, match=f"sees 2 {rig.name} devices"):
        pinlane.device_info(2)
    assert rig.touched() == []


@under(*GPUS)
def test_a_device_without_an_index_is_the_current_one(rig):
    import torch

    rig.fake_torch_build()
    rig.set_device(0)
    rig.set_device(1)
    for device in (None, "cuda", rig.name, torch.device("cuda"), "cuda:1"):
        assert pinlane.mem_get_info(device) == (31 << 30, 32 << 30)
    assert pinlane.mem_get_info(torch.device("cuda", 0)) == (15 << 30, 16 << 30)
    assert rig.thread_device() == 1


@under(*GPUS)
def test_the_runtime_is_the_vendors_own_api(rig):
    runtime = pinlane.current_accelerator().runtime
    if rig.name == "cuda":
        assert runtime.cuDeviceGetCount() == (0, 2)
    else:
        assert (runtime.hipSetDevice(1), rig.thread_device()) == (0, 1)


@under("cuda")
def test_nvml_lists_each_process_once_and_is_shut_down(rig):
    expected = [ProcessInfo(7, None), ProcessInfo(42, 5 << 30), ProcessInfo(99, 1 << 20)]
    assert list(pinlane.list_processes(1)) == expected
    assert not pinlane.list_processes(0)
    assert ctypes.CDLL("libnvidia-ml.so.1").standin_users() == 0


@under("cuda", STANDIN_NVML_DENIED="1")
def test_a_refusal_by_nvml_keeps_what_was_listed(rig):
    with pytest.warns(UserWarning, match="incomplete.*Insufficient Permissions"):
        found = pinlane.list_processes(1)
    assert [process.pid for process in found] == [7, 42]
    assert "nvidia-smi" in found.incomplete


@under("cuda")
def test_without_nvml_the_list_says_what_to_install(rig):
    sys.modules["pynvml"] = None
    with pytest.warns(UserWarning, match="pip install nvidia-ml-py"):
        assert not pinlane.list_processes()


@pytest.mark.full
def test_the_real_amdsmi_without_its_library_prints_nothing_and_nvml_is_not_tried():
    code = f"""
        import sys, pinlane, pytest
        sys.path.append({APART!r})
        with pytest.warns(UserWarning, match="KeyError.*amd-smi-lib"):
            assert not pinlane.list_processes()
        assert "pynvml" not in sys.modules
    """
    assert run_on("rocm", code).stdout == ""


class FakeAmdSmi(types.ModuleType):
    """A fake of amdsmi, whose first GPU has other users' jobs."""

    class AmdSmiException(Exception):
        pass

    users = 0

    def amdsmi_init(self):
        self.users += 1

    def amdsmi_shut_down(self):
        self.users -= 1

    def amdsmi_get_processor_handle_from_bdf(self, bdf):
        assert self.users
        return {"0000:A0:00.0": "shared", "0000:A1:00.0": "ours"}[bdf]

    def amdsmi_get_gpu_process_list(self, handle):
        assert self.users
        if handle == "shared":
            raise self.AmdSmiException("Error code:\n\t10 | AMDSMI_STATUS_NO_PERM")
        return [{"pid": 42, "mem": 9, "memory_usage": {"gtt_mem": 4, "vram_mem": 5}}]


@under("rocm")
def test_amd_smi_lists_processes_or_says_why_not(rig):
    sys.modules["amdsmi"] = smi = FakeAmdSmi("amdsmi")
    assert list(pinlane.list_processes(1)) == [ProcessInfo(42, 5)]
    with pytest.warns(UserWarning, match="NO_PERM.*other users"):
        assert not pinlane.list_processes(0)
    assert smi.users == 0


@pytest.mark.parametrize(
    ("name", "hidden", "advice"),
    [
        ("cuda", "cuda.bindings", "pip install cuda-bindings"),
        ("mps", "torch", "pip install torch"),
        ("torch", "torch", "pip install torch"),
    ],
)
def test_a_missing_binding_is_named(name, hidden, advice):
    code = f"""
        import sys, pinlane
        sys.modules[{hidden!r}] = None
        pinlane.device_info({name!r})
    """
    error = run_python(code, check=False).stderr.splitlines()[-1]
    assert "AcceleratorUnavailableError" in error
    assert advice in error


@pytest.mark.full
@pytest.mark.parametrize(("name", "cause"), [("cuda", "NVIDIA driver"), ("rocm", "HIP")])
def test_a_missing_driver_is_named(name, cause):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}  # on a machine that has one
    result = run_python(f"import pinlane; pinlane.device_info({name!r})", env=hidden, check=False)
    error = result.stderr.splitlines()[-1]
    assert "AcceleratorUnavailableError" in error
    assert cause in error
