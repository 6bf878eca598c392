"""What this Python has: torch is optional, and Windows lacks the POSIX modules."""

import importlib.util
import sys


def has(module: str) -> bool:
    """Whether a top-level module can be imported. It is not imported here."""
    if module in sys.modules:
        return sys.modules[module] is not None
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # an import hook forbids it
        return False


def require_torch(name: str) -> None:
    """Raise an error that says what to install, if the public `name` is used without torch."""
    if not has("torch"):
        raise ModuleNotFoundError(f"{name} needs torch: pip install torch", name="torch")


def require_vision() -> None:
    """Raise an error that says what to install, unless fused transforms have what they need."""
    for module, name in (("numba", "Numba"), ("PIL", "Pillow")):
        if not has(module):
            raise ModuleNotFoundError(
                f"Fused transforms need {name}, which comes with pinlane's extra `vision`. In "
                'pinlane\'s folder, run: pip install ".[vision]"',
                name=module,
            )


def require_ray() -> None:
    """Raise an error that says what to install, unless Ray is there."""
    if not has("ray"):
        raise ModuleNotFoundError(
            "worker_method='ray' needs Ray, which comes with pinlane's extra `ray`. In pinlane's "
            'folder, run: pip install ".[ray]"',
            name="ray",
        )


POSIX = sys.platform != "win32" and has("fcntl") and has("resource")
"""False on Windows, where pinlane's workers cannot run."""
