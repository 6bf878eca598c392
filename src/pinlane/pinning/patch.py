"""`patch_torch`: torch's own pinning methods, answered by the current accelerator."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from pinlane.arrays import leaves
from pinlane.pinning import pin
from pinlane.system import forks
from pinlane.system.warn import deprecated

_lock = threading.RLock()
_scopes = 0
_undo = ExitStack()


@contextmanager
def patch_torch() -> Iterator[None]:
    """Send `Tensor.pin_memory()` and `Tensor.is_pinned()` through the current accelerator's hooks.

    The patch is the whole process's, and lasts until the last open scope has ended.
    """
    global _scopes
    with _lock:
        if not _scopes:
            _patch("pin_memory", pin.pin_memory)
            _patch("is_pinned", pin.is_pinned)
        _scopes += 1
    try:
        yield
    finally:
        with _lock:
            _scopes -= 1
            if not _scopes:
                _undo.close()


def _patch(name: str, ours: Callable[[torch.Tensor], Any]) -> None:
    original = getattr(torch.Tensor, name)
    ours = torch.compiler.disable(ours)  # or torch.compile would trace into the allocator

    @functools.wraps(original)
    def method(self: torch.Tensor, device: object = None) -> Any:
        given = () if device is None else (device,)
        if has_torch_function_unary(self):  # subclasses and modes see the call first, as before
            return handle_torch_function(method, (self,), self, *given)
        if not self.is_cpu or leaves.is_fake(self):
            return original(self, *given)
        if given:
            deprecated(f"The device argument of {name}()", "leave it out.")
        return ours(self)

    if name in vars(torch.Tensor):  # somebody else's patch
        _undo.callback(setattr, torch.Tensor, name, original)
    else:
        _undo.callback(delattr, torch.Tensor, name)
    setattr(torch.Tensor, name, method)


@forks.in_child
def _unlock() -> None:
    global _lock
    _lock = threading.RLock()
