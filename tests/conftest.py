import gc
import os

import pytest
from hypothesis import HealthCheck, settings

import pinlane

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish(session):
    gc.freeze()  # the collections below then skip torch's half a million objects


@pytest.fixture(autouse=True)
def _no_memory_left_over(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PINLANE_")]:
        monkeypatch.delenv(name)
    yield
    monkeypatch.undo()
    gc.collect()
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
