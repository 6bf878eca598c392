import dataclasses
import os

import psutil
import pytest

import pinlane
from pinlane.backends import host_facts
from pinlane.system import limits
from tests.support import run_python

MIB = 1 << 20


class TwoHooks(pinlane.AcceleratorHooks):
    def is_pinned_ptr(self, ptr):
        return False

    def pinned_allocator(self):
        raise AssertionError("facts need no memory")


def test_the_host_is_a_device(host):
    info, (free, total) = pinlane.device_info(), pinlane.mem_get_info("cpu:0")
    assert info.architecture == os.uname().machine
    assert info.core_count == len(psutil.Process().cpu_affinity())
    assert 0 < free <= total == info.total_memory <= psutil.virtual_memory().total
    assert host.runtime is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.name = "other"
    with pytest.raises(pinlane.AcceleratorUnavailableError, match="sees 1 host device,"):
        pinlane.device_info(1)


def test_the_host_lists_this_process(host):
    found = pinlane.list_processes()
    own = next(process for process in found if process.pid == os.getpid())
    assert own.bytes == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)
    assert found.incomplete is None


def test_a_process_that_may_not_be_inspected_has_unknown_bytes(monkeypatch):
    def deny(process):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil._psplatform.Process, "memory_info", deny)
    assert pinlane.ProcessInfo(os.getpid(), None) in pinlane.list_processes("cpu")


def test_the_cpu_can_be_asked_about_whatever_the_accelerator(monkeypatch):
    monkeypatch.setenv("PINLANE_ACCELERATOR", "absent")
    assert pinlane.is_bf16_supported("cpu")


@pytest.mark.parametrize(
    ("cpuinfo", "native"),
    [
        ("model name\t: Old\nflags\t\t: avx2 avx512f\n", False),
        ("model name\t: New\nflags\t\t: avx2 amx_bf16\n", True),
        ("processor\t: 0\nFeatures\t: fp asimd bf16\n", True),
        ("cpu\t\t: POWER9\n", None),
    ],
)
def test_native_bf16_is_told_from_emulation(cpuinfo, native, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    monkeypatch.setattr(host_facts, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(host_facts, "_processor", host_facts._processor.__wrapped__)
    assert pinlane.device_info("cpu").native_bf16 is native
    assert pinlane.is_bf16_supported("cpu", including_emulation=False) is bool(native)
    assert pinlane.is_bf16_supported("cpu")


def v2(limit, usage, cache=0):
    return {"memory.max": limit, "memory.current": usage, "memory.stat": f"inactive_file {cache}"}


def v1(limit, usage):
    stat = "inactive_file 0\ntotal_inactive_file 0"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}


@pytest.mark.parametrize(
    ("own", "folders", "expected"),
    [
        ("0::/", {".": v2(64 * MIB, 40 * MIB, cache=8 * MIB)}, (32, 64)),
        ("0::/job/step", {"job": v2(64 * MIB, MIB), "job/step": v2("max", MIB)}, (63, 64)),
        ("0::/job/step", {"job": v2(64 * MIB, 60 * MIB), "job/step": v2(32 * MIB, 0)}, (4, 32)),
        ("0::/", {".": v2(64 * MIB, 65 * MIB)}, (0, 64)),
        ("3:cpu:/\n2:memory:/docker/a1", {"memory": v1(64 * MIB, 16 * MIB)}, (48, 64)),
        ("2:memory:/", {"memory": v1(2**63 - 4096, MIB)}, None),
        ("0::/", {".": v2("max", MIB)}, None),
    ],
)
def test_host_memory_keeps_within_cgroups(own, folders, expected, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(own)
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / folder / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    free, total = pinlane.mem_get_info("cpu")
    if expected is None:
        assert total == psutil.virtual_memory().total
    else:
        assert (free / MIB, total / MIB) == expected
    assert pinlane.device_info("cpu").total_memory == total


def test_a_back_end_with_only_the_two_hooks_says_that_it_does_not_know():
    pinlane.register_accelerator("undescribed", TwoHooks)
    assert pinlane.device_info("undescribed") == pinlane.DeviceInfo()
    assert not pinlane.is_bf16_supported("undescribed")
    with pytest.warns(UserWarning, match="does not describe its devices"):
        assert not pinlane.list_processes("undescribed")
    with pytest.raises(pinlane.AcceleratorUnavailableError, match="SupportsDeviceInfo"):
        pinlane.mem_get_info("undescribed")


@pytest.mark.parametrize("module", ["accelerator.facts", "backends.cuda", "backends.torch"])
def test_any_submodule_may_be_imported_first(module):
    run_python(f"""
        import sys, pinlane.{module}
        assert pinlane.device_info("cpu").core_count
        assert not {{"torch", "cuda", "pynvml"}} & set(sys.modules)
    """)
