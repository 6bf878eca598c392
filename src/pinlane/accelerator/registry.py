"""Accelerators by name, made on first use."""

import pkgutil
import threading
from collections.abc import Callable
from functools import cache

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import AcceleratorUnavailableError
from pinlane.system import forks

Factory = Callable[[], AcceleratorHooks]

BUILT_IN = {
    "cuda": "pinlane.backends.cuda:create",
    "rocm": "pinlane.backends.rocm:create",
    "xpu": "pinlane.backends.xpu:create",
    "mps": "pinlane.backends.mps:create",
    "opencl": "pinlane.backends.opencl:create",
    "torch": "pinlane.backends.torch:create",
    "host": "pinlane.backends.host:Host",
    "sim": "pinlane.testing.sim:Sim",
}

_lock = threading.RLock()
_registered: dict[str, Factory] = {}
made: dict[str, AcceleratorHooks] = {}
_lost_in_fork: set[str] = set()


def register_accelerator(name: str, factory: Factory) -> None:
    """Add an accelerator that `use_accelerator` and PINLANE_ACCELERATOR can name.

    Args:
        name: Its name.
        factory: A class or function that returns its AcceleratorHooks. It is called once, when
            the accelerator is first needed.

    Raises:
        TypeError: `name` is not a non-empty string, or `factory` is not callable.
        ValueError: The name belongs to a built-in accelerator, or to one that is in use.

    Example:
        >>> pinlane.register_accelerator("mydevice", MyDevice)
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"An accelerator's name must be a non-empty string; got {name!r}")
    if not callable(factory):
        raise TypeError(f"factory must be a class or function that returns hooks; got {factory!r}")
    with _lock:
        if name in BUILT_IN or (name in made and _registered.get(name) is not factory):
            raise ValueError(f"The accelerator name {name!r} is in use. Choose another.")
        _registered[name] = factory


def names() -> list[str]:
    """Return every known name: built in, registered, or from an installed plugin."""
    return list(dict.fromkeys([*BUILT_IN, *_registered, *_entry_points()]))


def is_made(name: str) -> bool:
    """Whether the accelerator has been created in this process."""
    return name in made


def get(name: str) -> AcceleratorHooks:
    """Return the accelerator called `name`, or raise an error that says why it is unusable."""
    if (hooks := made.get(name)) is not None:
        return hooks
    with _lock:
        if name not in made:
            made[name] = _make(name)
        return made[name]


def _make(name: str) -> AcceleratorHooks:
    entry = BUILT_IN.get(name) or _registered.get(name) or _entry_points().get(name)
    if entry is None:
        raise AcceleratorUnavailableError(
            f"There is no accelerator called {name!r}. Choose from: {', '.join(names())}."
        )
    if name in _lost_in_fork:
        raise forked_error(name)
    try:
        factory = pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
        if forks.is_worker and forks.generation and not getattr(factory, "fork_safe", False):
            raise forked_error(name)
        hooks = factory()
    except AcceleratorUnavailableError:
        raise
    except Exception as error:
        raise AcceleratorUnavailableError(
            f"The {name} accelerator could not start: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(hooks, AcceleratorHooks):
        raise AcceleratorUnavailableError(
            f"The factory of {name!r} must return a pinlane.AcceleratorHooks; got {hooks!r}"
        )
    hooks.name = name
    return hooks


def forked_error(name: str) -> AcceleratorUnavailableError:
    """Return the error for using a driver in a forked process."""
    return AcceleratorUnavailableError(
        f"The {name} accelerator cannot be used in a forked process. In a DataLoader worker, "
        "leave pinning to pin_memory=True; elsewhere use the 'spawn' start method."
    )


@cache
def _entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    return {point.name: point.value for point in entry_points(group="pinlane.accelerators")}


@forks.in_child
def _abandon() -> None:
    """In a forked child, forget the parent's accelerators without calling their drivers."""
    global _lock
    _lock = threading.RLock()
    _lost_in_fork.update(name for name, hooks in made.items() if not hooks.fork_safe)
    forks.kept_alive.extend(made.values())
    made.clear()
