"""Locking on a strict fake of kernel32. Wine runs the real calls, but has no quota to hit."""

import types

import pytest

import pinlane
from pinlane.system import windows
from pinlane.system.sizes import MIB


class FakeKernel32:
    """Locked pages must fit the minimum working set, and that must fit 64 MiB of RAM."""

    least, most, locked, error = 200 << 10, 1380 << 10, 0, 0

    def VirtualLock(self, address, size):
        if self.locked + size.value > self.least - (32 << 10):
            return self._fail(1453)
        self.locked += size.value
        return 1

    def GetProcessWorkingSetSize(self, process, least, most):
        least._obj.value, most._obj.value = self.least, self.most
        return 1

    def SetProcessWorkingSetSize(self, process, least, most):
        if least.value > min(most.value, 64 * MIB):
            return self._fail(87 if least.value > most.value else 1450)
        self.least, self.most = least.value, most.value
        return 1

    def _fail(self, code):
        self.error = code
        return 0


def test_the_working_set_grows_until_the_system_refuses(monkeypatch):
    kernel = FakeKernel32()
    monkeypatch.setattr(windows, "_kernel32", lambda: kernel)
    monkeypatch.setattr(
        windows, "_ctypes", types.SimpleNamespace(get_last_error=lambda: kernel.error)
    )
    for _ in range(3):
        windows.lock(4096, 20 * MIB)
    with pytest.raises(pinlane.OutOfPinnedMemoryError, match=r"20\.0 MiB \(Windows error 1450"):
        windows.lock(4096, 20 * MIB)
    assert kernel.locked == 60 * MIB
