"""The current accelerator of this thread or task."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from pinlane.accelerator import registry
from pinlane.accelerator.detect import detect, detect_quietly, is_running
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import AcceleratorUnavailableError

# A name, not the hooks, so that a forked child never reaches its parent's driver objects.
_scoped: ContextVar[str | None] = ContextVar("pinlane_accelerator", default=None)
# Every allocation reads the variable, and `os.environ.get` would be an eighth of a cached one.
_environ = os.environ._data  # type: ignore[attr-defined]
_VARIABLE = os.environ.encodekey("PINLANE_ACCELERATOR")
_UNSET = os.environ.encodevalue("")
_decode = cache(os.environ.decodevalue)


def current_accelerator() -> AcceleratorHooks:
    """Return the accelerator that memory is pinned for.

    That is the innermost `use_accelerator`, else the one that PINLANE_ACCELERATOR names, else the
    one that is detected. Without a device it is "host".

    Returns:
        Its AcceleratorHooks, which has its `name`, and the vendor's own API as `runtime`.

    Raises:
        AcceleratorUnavailableError: The accelerator that was named cannot be used.

    Example:
        >>> name = pinlane.current_accelerator().name
    """
    name = _scoped.get() or _decode(_environ.get(_VARIABLE, _UNSET)) or detect()
    return registry.made.get(name) or named_accelerator() or registry.get(detect())


def running_accelerator() -> AcceleratorHooks | None:
    """Return the current accelerator, or None if getting it would start a driver."""
    if name := _scoped.get() or os.environ.get("PINLANE_ACCELERATOR", "").strip():
        return named_accelerator() if is_running(name) else None
    return registry.get(found) if (found := detect_quietly()) else None


def named_accelerator() -> AcceleratorHooks | None:
    """Return the accelerator that the user chose by name, if any. Runs no detection."""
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
    """Make an accelerator the current one inside a `with` block, for this thread or task.

    Args:
        name: A built-in name such as "cuda" or "host", or one that a plugin has registered.

    Returns:
        A context manager that yields its AcceleratorHooks.

    Raises:
        AcceleratorUnavailableError: It is unknown or cannot start. There is no fallback.

    Example:
        >>> with pinlane.use_accelerator("host"):
        ...     pinned = pinlane.pin_memory(np.ones(8))
    """
    hooks = registry.get(name)
    token = _scoped.set(name)
    try:
        yield hooks
    finally:
        _scoped.reset(token)
