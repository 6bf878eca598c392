import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinlane
from pinlane.accelerator import registry
from pinlane.errors import AcceleratorUnavailableError
from tests.memory.fakes import FakeTwoHooks
from tests.support import ROOT, run_python


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    yield
    registry.made.pop("mine", None)


def current():
    return pinlane.current_accelerator().name


def test_a_factory_runs_once_and_only_when_needed():
    made = []

    def factory():
        time.sleep(0.02)
        made.append(FakeTwoHooks())
        return made[-1]

    pinlane.register_accelerator("mine", factory)
    assert not made
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(registry.get, ["mine"] * 4)) == made * 4
    assert made[0].name == "mine"


def test_two_hooks_are_enough_to_pin():
    pinlane.register_accelerator("mine", FakeTwoHooks)
    with pinlane.use_accelerator("mine") as hooks:
        array = pinlane.empty(3, "f4")
        assert pinlane.current_accelerator() is hooks
        assert pinlane.is_pinned(array)
        assert hooks.runtime is None
    with pinlane.use_accelerator("host"):
        assert not pinlane.is_pinned(array)


def test_a_name_in_use_cannot_be_taken_over():
    pinlane.register_accelerator("mine", FakeTwoHooks)
    hooks = registry.get("mine")
    pinlane.register_accelerator("mine", FakeTwoHooks)
    for name in ("mine", "host"):
        with pytest.raises(ValueError, match=f"'{name}' is in use"):
            pinlane.register_accelerator(name, lambda: FakeTwoHooks())
    assert registry.get("mine") is hooks


@pytest.mark.parametrize(("name", "factory"), [("", FakeTwoHooks), (3, FakeTwoHooks), ("mine", 3)])
def test_bad_registrations_are_refused(name, factory):
    with pytest.raises(TypeError, match="must be"):
        pinlane.register_accelerator(name, factory)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: 1 / 0, "mine accelerator could not start: ZeroDivisionError"),
        (object, "must return a pinlane.AcceleratorHooks"),
        (pinlane.AcceleratorHooks, "is_pinned_ptr.*pinned_allocator"),
    ],
)
def test_a_broken_factory_never_falls_back_and_can_be_replaced(factory, message):
    pinlane.register_accelerator("mine", factory)
    with pytest.raises(AcceleratorUnavailableError, match=message), pinlane.use_accelerator("mine"):
        pass
    pinlane.register_accelerator("mine", FakeTwoHooks)
    assert isinstance(registry.get("mine"), FakeTwoHooks)


def test_scopes_nest_and_win_over_the_variable(monkeypatch):
    monkeypatch.setenv("PINLANE_ACCELERATOR", " sim ")
    with pinlane.use_accelerator("host"):
        with pytest.raises(KeyError), pinlane.use_accelerator("sim"):
            raise KeyError
        assert current() == "host"
    assert current() == "sim"


def test_an_unknown_name_lists_the_choices_and_names_the_variable(monkeypatch):
    monkeypatch.setenv("PINLANE_ACCELERATOR", "cdua")
    with pytest.raises(AcceleratorUnavailableError, match=r"PINLANE_ACCELERATOR=cdua.*cuda, rocm"):
        current()


def test_a_scope_belongs_to_its_thread_or_task(monkeypatch):
    monkeypatch.setenv("PINLANE_ACCELERATOR", "host")
    both_inside = threading.Barrier(2)

    def in_thread():
        with pinlane.use_accelerator("sim"):
            both_inside.wait(30)
            both_inside.wait(30)
            return current()

    async def in_task(name):
        with pinlane.use_accelerator(name):
            await asyncio.sleep(0)
            return current()

    async def tasks():
        return await asyncio.gather(in_task("sim"), in_task("host"))

    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(in_thread)
        both_inside.wait(30)
        mine = current()
        both_inside.wait(30)
    assert [other.result(), mine] == asyncio.run(tasks()) == ["sim", "host"]


def test_an_installed_package_adds_one_through_an_entry_point(tmp_path):
    info = tmp_path / "vendor-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[pinlane.accelerators]\nnpu = tests.memory.fakes:FakeTwoHooks\nbroken = absent:create\n"
    )
    code = "import pinlane; a = pinlane.empty(1, 'u1'); print(pinlane.current_accelerator().live)"
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "PINLANE_ACCELERATOR": "npu"}
    assert "4096" in run_python(code, env=env).stdout


def test_a_forked_child_cannot_reach_its_parents_driver():
    run_python("""
        import os, pinlane
        from tests.memory.fakes import FakeTwoHooks, using

        with using(FakeTwoHooks) as hooks:
            array = pinlane.empty(1, "u1")
            if (pid := os.fork()) == 0:
                assert not pinlane.is_pinned(array)
                del array
                pinlane.empty_cache()
                try:
                    pinlane.empty(1, "u1")
                except pinlane.AcceleratorUnavailableError as error:
                    os._exit(0 if "spawn" in str(error) and len(hooks.live) == 1 else 2)
                os._exit(3)
            assert os.waitpid(pid, 0)[1] == 0
    """)
