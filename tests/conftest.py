import functools
import gc
import multiprocessing
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

import pinlane
from tests import support

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Python 3.14 has another default, under which a test's local functions could not reach a worker.
multiprocessing.set_start_method("fork", force=True)
# A shell starts background jobs with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def _freeze(modules):
    """After each import, so that later collections skip torch's half a million objects."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_memory_left_over(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PINLANE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(support, "earlier_children", set(multiprocessing.active_children()))
    yield
    monkeypatch.undo()
    gc.collect()
    _freeze(len(sys.modules))
    pinlane.set_memory_limit(None)
    pinlane.empty_cache()


@pytest.fixture
def host():
    with pinlane.use_accelerator("host") as hooks:
        yield hooks


@pytest.fixture
def sim():
    with pinlane.use_accelerator("sim") as hooks:
        yield hooks
        hooks.synchronize()


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as failed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report
