import os
import sys
import types

import numpy as np
import pytest

import pinlane
from pinlane.accelerator import detect, registry
from pinlane.system import forks
from pinlane.system.mappings import Mapping
from pinlane.testing.sim import Sim
from tests.backends.rigs import under


class OnlyByName(Sim):
    only_by_name = True


@pytest.fixture
def machine(monkeypatch):
    """Set which backends work, and which accelerator a fake of torch reports."""

    def setup(working, kind=None, hip=None):
        def current_accelerator(check_available):
            if isinstance(kind, Exception):
                raise kind
            return kind and types.SimpleNamespace(type=kind)

        def make(name):
            if name not in working:
                raise pinlane.AcceleratorUnavailableError(name)
            return working[name]()

        torch = types.SimpleNamespace(
            accelerator=types.SimpleNamespace(current_accelerator=current_accelerator),
            version=types.SimpleNamespace(hip=hip),
        )
        monkeypatch.setitem(sys.modules, "torch", torch)
        monkeypatch.setattr(registry, "get", make)
        monkeypatch.setattr(detect, "_found", (0, None))

    return setup


@pytest.mark.parametrize(
    ("kind", "hip", "working", "expected"),
    [
        (None, None, {"cuda": Sim}, "host"),
        ("cuda", None, {"cuda": Sim, "rocm": Sim}, "cuda"),
        ("cuda", "7.1", {"cuda": Sim, "rocm": Sim}, "rocm"),
        ("cuda", None, {"torch": Sim}, "torch"),
        ("xpu", None, {"xpu": OnlyByName, "torch": Sim}, "torch"),
        ("npu", None, {"npu": Sim, "torch": Sim}, "npu"),
        ("hpu", None, {"cuda": Sim, "torch": Sim}, "torch"),
        ("hpu", None, {}, "host"),
        (RuntimeError("broken driver"), None, {"cuda": Sim}, "host"),
    ],
)
def test_detection_follows_torch(machine, kind, hip, working, expected):
    machine(working, kind, hip)
    assert detect.detect() == expected


def test_a_worker_asks_nobody(machine, monkeypatch):
    machine({"cuda": Sim}, "cuda")
    monkeypatch.setattr(forks, "generation", 1)
    monkeypatch.setattr(forks, "is_worker", True)
    assert detect.detect() == "host"


@under("cuda", "rocm", PINLANE_ACCELERATOR="")
def test_a_gpu_is_found_without_torch_and_without_a_context(rig):
    assert pinlane.current_accelerator().name == rig.name
    assert rig.touched() == []
    import torch  # noqa: F401

    assert pinlane.current_accelerator().name == "host", "this torch has no accelerator"


@under("cuda", "rocm", PINLANE_ACCELERATOR="")
def test_a_gpu_is_found_through_torch_without_a_context(rig):
    cuda = rig.fake_torch_build()
    assert pinlane.current_accelerator().name == rig.name
    assert (rig.touched(), cuda.is_initialized()) == ([], False)
    if not os.fork():
        sys.modules["newly_imported"] = sys
        os._exit(detect.detect() != rig.name)
    assert os.wait()[1] == 0


@under("cuda", "rocm", PINLANE_ACCELERATOR="", STANDIN_DEVICES="0")
def test_a_driver_without_devices_leaves_the_host(rig):
    assert pinlane.current_accelerator().name == "host"


@pytest.mark.parametrize("how", ["named", "detected", "through torch"])
@under("cuda", "rocm")
def test_is_pinned_never_starts_a_driver(rig, how):
    if how != "named":
        del os.environ["PINLANE_ACCELERATOR"]
    if how == "through torch":
        rig.fake_torch_build()
    assert not pinlane.is_pinned(np.ones(8))
    assert not rig.count("started")
    assert pinlane.is_pinned(pinlane.pin_memory(np.ones(8)))
    assert rig.count("started")


@under("cuda", PINLANE_ACCELERATOR="")
def test_is_pinned_asks_a_driver_that_others_started(rig):
    rig.set_device(0)
    memory = Mapping(4096)
    rig.register(memory.address, 4096)
    assert pinlane.is_pinned(np.asarray(memory))
