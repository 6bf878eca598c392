"""`pinlane doctor`."""

import itertools
import json
import os
import types

import pytest
import torch
from click.testing import CliRunner

import pinlane
from pinlane.accelerator import registry
from pinlane.cli.doctor import advice as doctor_advice
from pinlane.cli.main import main
from pinlane.system import limits
from pinlane.testing import Sim
from pinlane.testing.sim_streams import SimStream
from tests.backends.rigs import under
from tests.support import run_python

MIB = 1 << 20
_numbers = itertools.count()


def doctor(*options, status=0, **env):
    env = {"COLUMNS": "200"} | env
    result = CliRunner().invoke(main, ["doctor", *options], env=env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in options else result.stdout


@pytest.fixture(autouse=True)
def _no_real_driver_in_this_process(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "names", lambda: ["mps", "host", "sim", *registry._registered])


def use(monkeypatch, backend):
    pinlane.register_accelerator(name := f"patient{next(_numbers)}", backend)
    monkeypatch.setenv("PINLANE_ACCELERATOR", name)


def test_without_torch_every_back_end_fits_on_one_screen():
    code = """
        import sys

        class NoTorch:
            def find_spec(self, name, path=None, target=None):
                if name == "torch":
                    raise ModuleNotFoundError("No module named 'torch'", name=name)

        sys.meta_path.insert(0, NoTorch())
        from pinlane.cli.main import main
        main(["doctor"])
        """
    screen = run_python(code, env={"COLUMNS": "80", "PINLANE_ACCELERATOR": "host"}).stdout
    lines = screen.splitlines()
    assert len(lines) < 24
    assert set(registry.BUILT_IN) < {line.partition(" ")[0] for line in lines}
    assert all(text in screen for text in ("torch absent", "passed", "install torch"))


def test_a_back_end_that_is_not_usable_says_why_and_on_request_what_to_do(monkeypatch):
    def create():
        raise pinlane.AcceleratorUnavailableError("No [red] driver. Install one.")

    pinlane.register_accelerator("absent", create)
    assert "no: No [red] driver. " in doctor()
    assert "Install one." not in doctor()
    assert "Install one." in doctor("--verbose")


def test_the_host_is_tested_without_a_bandwidth(host):
    report = doctor("--json")
    assert (report["accelerator"], report["versions"]["torch"]) == ("host", torch.__version__)
    assert report["self_test"]["passed"]
    assert report["self_test"]["pinned_gb_per_s"] is report["loader"]["device"] is None


def test_a_device_is_timed_from_pinned_and_from_pageable_memory(sim, monkeypatch):
    sources, upload = [], SimStream.upload

    def noting(stream, ptr, nbytes):
        sources.append(sim.is_pinned_ptr(ptr))
        return upload(stream, ptr, nbytes)

    monkeypatch.setattr(SimStream, "upload", noting)
    assert "GB/s pinned" in doctor()
    assert sources == [True] * 6 + [False] * 5


class Corrupts(Sim):
    def _make_stream(self, index, *, default):
        stream = SimStream(self)
        stream.download = lambda memory, offset, ptr, nbytes: None
        return stream


class CannotTell(Sim):
    def is_pinned_ptr(self, ptr):
        return False


class Crashes(Sim):
    def allocate(self, nbytes):
        raise OSError("bus fault")


@pytest.mark.parametrize(
    ("backend", "error"),
    [(Corrupts, "bytes that came back differ"), (CannotTell, "is_pinned"), (Crashes, "bus fault")],
)
def test_a_failed_self_test_sets_the_exit_status(monkeypatch, backend, error):
    use(monkeypatch, backend)
    assert error in doctor("--json", status=1)["self_test"]["error"]
    assert "failed" in doctor(status=1)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("PINLANE_ACCELERATOR", "nonesuch"),
        ("PINLANE_MEMORY_LIMIT", "lots"),
        ("PINLANE_MEMORY_LIMIT", "4KiB"),
    ],
)
def test_a_bad_variable_is_named_and_the_rest_is_still_shown(monkeypatch, variable, value):
    monkeypatch.setattr("pinlane.memory.budget.budget._limit_known", False)
    report = doctor("--json", status=1, **{variable: value})
    assert variable in report["self_test"]["error"]
    assert len(report["backends"]) == 3


class Noting(Sim):
    """Remembers what the loader registers, as apart from what is allocated."""

    refuses = False

    def __init__(self):
        super().__init__()
        self.slots = 0

    def pinned_allocator(self):
        return Sim.pinned_allocator(self.__dict__.setdefault("driver", Sim()))

    def is_pinned_ptr(self, ptr):
        return super().is_pinned_ptr(ptr) or self.pinned_allocator().is_pinned_ptr(ptr)

    def register(self, ptr, nbytes):
        if self.refuses:
            raise OSError("not supported")
        self.slots += 1
        super().register(ptr, nbytes)


class Unfenced(Noting):
    record_fence = None


class Refusing(Noting):
    refuses = True


@pytest.mark.filterwarnings("ignore:The driver of .* refused")
@pytest.mark.parametrize(
    ("backend", "lends", "advice"),
    [
        (Noting, [True, True, True], None),
        (Unfenced, [False, True, True], 'device= or fence="current_stream"'),
        (Refusing, [False, False, False], "refused to register shared memory (OSError"),
    ],
)
def test_the_route_told_is_the_route_taken(monkeypatch, backend, lends, advice):
    use(monkeypatch, backend)
    report, hooks = doctor("--json"), pinlane.current_accelerator()
    options = {
        "pin_memory": {},
        "current_stream": {"fence": "current_stream"},
        "device": {"device": 0},
    }
    for (key, extra), expected in zip(options.items(), lends, strict=True):
        hooks.slots = 0
        with pinlane.DataLoader(
            torch.ones(2, MIB), num_workers=1, pin_memory=True, **extra
        ) as data:
            list(data)
        assert (report["loader"][key] == "lend") is bool(hooks.slots) is expected
    assert advice is None or any(advice in line for line in report["advice"])


def test_limits_are_shown_with_what_to_change(host, monkeypatch):
    monkeypatch.setattr(limits, "memlock_limit", lambda: 8 * MIB)
    monkeypatch.setattr(limits, "is_memlock_exempt", lambda: False)
    monkeypatch.setattr(limits, "cgroup_memory", lambda: (4096 * MIB, MIB))
    monkeypatch.setattr(os, "uname", lambda: types.SimpleNamespace(release="6.6-microsoft-WSL2"))
    pinlane.set_memory_limit("64MiB")
    screen = doctor()
    assert "memlock 8.0 MiB, cgroup 4.0 GiB, pinlane 64.0 MiB, WSL" in screen
    assert all(t in screen for t in ("ulimit -l", "raise PINLANE_MEMORY_LIMIT", "prefetch_factor"))
    monkeypatch.setattr(limits, "is_memlock_exempt", lambda: True)
    assert "ulimit -l" not in doctor()


def test_the_exemption_from_memlock_is_what_the_kernel_does():
    run_python(
        """
        import resource

        from pinlane.system import limits, mappings

        resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 4096))
        memory = mappings.Mapping(1 << 20)
        locked = mappings.libc.mlock(memory.address, memory.nbytes) == 0
        assert limits.is_memlock_exempt() is locked
        """
    )


def test_a_gpu_that_goes_unused_is_pointed_out(host, monkeypatch):
    monkeypatch.setattr(doctor_advice, "DEVICE_FILES", {"mps": "/dev/null", "sim": "/nowhere"})
    unusable, unused = doctor("--json")["advice"][:2]
    assert unusable.startswith("/dev/null exists, but mps is not usable. torch finds no Metal")
    assert unused.endswith("set PINLANE_ACCELERATOR=sim.")


@under("cuda", "rocm")
def test_on_a_gpu_it_names_the_device_and_keeps_to_it(rig):
    rig.set_device(1)
    report = doctor("--json")
    [backend] = [backend for backend in report["backends"] if backend["name"] == rig.name]
    assert backend == {"name": rig.name, "usable": True, "detail": pinlane.device_info().name}
    assert report["loader"]["pin_memory"] == ("lend" if rig.name == "cuda" else "copy_to_allocator")
    assert report["loader"]["current_stream"] == "lend"
    assert f"Copies to {rig.name} devices go through torch" in report["advice"][0]
    assert rig.touched() == [1]


@pytest.mark.full
@pytest.mark.parametrize("name", ["opencl", "torch"])
def test_the_self_test_copies_through_a_driver_and_through_torch(name):
    code = f"""
        from tests.cli.test_doctor import doctor
        if {name!r} == "torch":
            from tests.backends.rigs.lazydev import Lazydev
            Lazydev()
        report = doctor("--json")
        assert report["self_test"]["pinned_gb_per_s"] > 0
        print(report["loader"]["pin_memory"])
        """
    route = run_python(code, env={"PINLANE_ACCELERATOR": name}).stdout.strip()
    assert route == {"opencl": "lend", "torch": "copy_to_torch_pool"}[name]
