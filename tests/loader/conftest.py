import pytest

from tests.loader.clock import FakeClock


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock(monkeypatch)
    yield clock
    clock.release()
