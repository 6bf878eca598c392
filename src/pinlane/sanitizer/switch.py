"""Turning the sanitizer on and off. While it is off, nothing of it is installed."""

import atexit
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pinlane.sanitizer.watcher import Sanitizer
from pinlane.system import forks
from pinlane.system.warn import warn
from pinlane.transfers import in_flight

_lock = threading.RLock()
_scopes: dict[object, Sanitizer | None] = {}
"""Every open scope of every thread. The latest decides."""


@contextmanager
def sanitize(enabled: bool = True) -> Iterator[None]:
    """Raise `RaceError` where the host races with a copy, or two streams with each other.

    Copies are watched in every thread, and torch's operations in this one.

    Args:
        enabled: False switches the sanitizer off for a block, even under `PINLANE_SANITIZE=1`.

    Raises:
        RaceError: At the access, or else at the next copy, wait or the end of the block.

    Example:
        >>> with pinlane.sanitize():
        ...     train(steps=10)
    """
    with ExitStack() as undo:
        sanitizer = _open_scope(undo, enabled)
        yield
        if sanitizer is not None:
            sanitizer.examine()
            sanitizer.poll()
            sanitizer.report()


def _open_scope(undo: ExitStack, enabled: bool) -> Sanitizer | None:
    token = object()
    with _lock:
        sanitizer = next(filter(None, _scopes.values()), Sanitizer()) if enabled else None
        in_flight.watcher = _scopes[token] = sanitizer
    undo.callback(_close_scope, token)
    if enabled and sys.modules.get("torch"):
        _watch_torch(undo)
    elif enabled:
        finder = _AfterTorchImport(lambda: _watch_torch(undo))
        sys.meta_path.insert(0, finder)
        undo.callback(sys.meta_path.remove, finder)
    return sanitizer


def _close_scope(token: object) -> None:
    with _lock:
        del _scopes[token]
        in_flight.watcher = next(reversed(_scopes.values()), None)


def _watch_torch(undo: ExitStack) -> None:
    from pinlane.sanitizer import torch_ops

    undo.enter_context(torch_ops.watching())


class _AfterTorchImport:
    """An import hook. torch's modes belong to a thread, so it acts only in the one that made it."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then
        self._thread = threading.get_ident()
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._searching or threading.get_ident() != self._thread:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                self._then()

            spec.loader.exec_module = exec_module
        return spec


@forks.in_child
def _abandon() -> None:
    global _lock
    _lock = threading.RLock()
    for sanitizer in filter(None, _scopes.values()):
        forks.kept_alive.append(vars(sanitizer).copy())
        vars(sanitizer).update(vars(Sanitizer()))


def _follow_environment() -> None:
    value = os.environ.get("PINLANE_SANITIZE", "").strip().lower()
    if value in ("1", "true", "yes", "on"):
        undo = ExitStack()
        _open_scope(undo, enabled=True)
        if threading.current_thread() is threading.main_thread():  # the one that runs `atexit`
            atexit.register(undo.close)
        forks.kept_alive.append(undo)
    elif value not in ("", "0", "false", "no", "off"):
        warn(f"PINLANE_SANITIZE must be 1 or 0; got {value!r}. The sanitizer stays off.")


_follow_environment()
