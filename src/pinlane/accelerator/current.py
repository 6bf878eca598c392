"""The accelerator in force for this thread or task."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pinlane.accelerator import registry
from pinlane.accelerator.detect import detect, detect_quietly, is_running
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import AcceleratorUnavailableError

# A name, not the hooks, so that a forked child never reaches its parent's driver objects.
_scoped: ContextVar[str | None] = ContextVar("pinlane_accelerator", default=None)


def current_accelerator() -> AcceleratorHooks:
    """The accelerator that memory is pinned for."""
    return named_accelerator() or registry.get(detect())


def running_accelerator() -> AcceleratorHooks | None:
    """The current accelerator, or None where having it would take starting a driver."""
    if name := _scoped.get() or os.environ.get("PINLANE_ACCELERATOR", "").strip():
        return named_accelerator() if is_running(name) else None
    return registry.get(found) if (found := detect_quietly()) else None


def named_accelerator() -> AcceleratorHooks | None:
    """The accelerator that the user chose, if any. Detects nothing."""
    if scoped := _scoped.get():
        return registry.get(scoped)
    if name := os.environ.get("PINLANE_ACCELERATOR", "").strip():
        try:
            return registry.get(name)
        except AcceleratorUnavailableError as error:
            raise AcceleratorUnavailableError(f"PINLANE_ACCELERATOR={name}: {error}") from error
    return None


@contextmanager
def use_accelerator(name: str) -> Iterator[AcceleratorHooks]:
    """Pin for the accelerator called `name`, in this thread or task. Never falls back."""
    hooks = registry.get(name)
    token = _scoped.set(name)
    try:
        yield hooks
    finally:
        _scoped.reset(token)
