"""`fuse_transforms` without its extra. The tests with it are in tests/vision."""

import sys

import pytest

import pinlane
from pinlane.vision import fuse


def test_without_numba_the_option_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(ModuleNotFoundError, match=r'Numba.*pip install "\.\[vision\]"'):
        pinlane.DataLoader(range(4), fuse_transforms=True)
    with pytest.raises(ModuleNotFoundError, match="Numba"):
        fuse(abs)


def test_the_option_is_true_or_false():
    with pytest.raises(ValueError, match="fuse_transforms must be True or False"):
        pinlane.DataLoader(range(4), fuse_transforms="no")
