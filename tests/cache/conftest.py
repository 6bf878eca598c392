import itertools

import pytest

from pinlane.cache.access import CacheAccess
from pinlane.cache.settings import CacheSettings

_numbers = itertools.count(1)


@pytest.fixture
def size():
    """A size that no other test has asked for, so that its cache is empty."""
    return 64 * 2**20 + next(_numbers)


@pytest.fixture
def access(size):
    return CacheAccess(CacheSettings(size))
