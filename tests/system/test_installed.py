"""pinlane without torch, and the advice that depends on the system."""

import errno
import sys
import tomllib

import pytest

import pinlane
from pinlane.system import limits, mappings
from tests.support import ROOT, run_python


def test_without_torch_help_works_and_the_rest_says_what_to_install():
    run_python("""
        import importlib, pydoc, sys
        import pytest
        sys.modules["torch"] = None
        import pinlane

        assert "pin_memory(obj" in pydoc.plain(pydoc.render_doc(pinlane))
        for part in ("", ".fake", ".precision", ".sparse", ".tunable"):
            with pytest.raises(ModuleNotFoundError, match="compute needs torch: pip install torch"):
                importlib.import_module(f"pinlane.compute{part}")
        with pytest.raises(ModuleNotFoundError, match="DataLoader needs torch: pip install torch"):
            pinlane.DataLoader
    """)


def test_with_torch_every_public_name_is_listed():
    assert dir(pinlane) == sorted(pinlane.__all__)


def test_the_rocm_extra_exists_and_brings_no_amdsmi():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "amdsmi" not in str([project["dependencies"], project["optional-dependencies"]])
    assert "rocm" in project["optional-dependencies"]


@pytest.mark.parametrize(
    ("system", "limit", "advice"),
    [("darwin", None, "vm.user_wire_limit"), ("darwin", 1 << 20, "ulimit"), ("linux", 9, "ulimit")],
)
def test_a_refused_lock_names_the_limit_that_applies(system, limit, advice, monkeypatch):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(limits, "memlock_limit", lambda: limit)
    monkeypatch.setattr(mappings.libc, "mlock", lambda address, nbytes: -1)
    monkeypatch.setattr(mappings.ctypes, "get_errno", lambda: errno.EAGAIN)
    with pytest.raises(pinlane.OutOfPinnedMemoryError, match=advice) as refusal:
        mappings.lock(4096, 4096)
    assert ("ulimit" in str(refusal.value)) == (advice == "ulimit")
