"""Python imports this as it starts under `pinlane run`, which puts this folder on PYTHONPATH.

It waits until the program has imported torch. Importing torch sooner would change programs that
set environment variables first, and would slow down helper processes that never need it.
"""

import atexit
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every process down
if TYPE_CHECKING:
    from typing import Any


class _AfterTorch:
    """A finder that lets the others find torch and pinlane, and acts once they have loaded."""

    def __init__(self, options: str) -> None:
        self._options = options
        self._unfinished = 0
        """Imports in progress. When pinlane is the one that imports torch, it must finish first."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch" and name.partition(".")[0] != "pinlane":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def load(self, loader: "Any", module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = loader
        self._unfinished += 1
        try:
            loader.exec_module(module)
        finally:
            self._unfinished -= 1
        if not self._unfinished and "torch" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            _start(self._options)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any", finder: _AfterTorch) -> None:
        self._loader = loader
        self._finder = finder

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        self._finder.load(self._loader, module)


def _start(options: str) -> None:
    try:
        from pinlane.cli.run.report import start
    except ModuleNotFoundError as error:  # the program has started another environment's Python
        sys.stderr.write(f"pinlane run: loaders stay with torch in {sys.executable}: {error}\n")
    else:
        start(options)


def _say_if_no_loader(pid: int, marker: str) -> None:
    """The marker is a file that is deleted by the first process to see a loader."""
    if os.getpid() != pid:
        return
    try:
        os.unlink(marker)
        sys.stderr.write(
            "pinlane run saw no loader: the program iterated no torch DataLoader, or only in a "
            "process that pinlane does not reach. Call pinlane.install() there.\n"
        )
    except (OSError, ValueError, AttributeError):  # the program may also have closed its stderr
        return


def _step_aside() -> None:
    """Leave `sys.path` as it would be, and import any `sitecustomize` that this one hides."""
    folder = os.path.dirname(__file__)
    ours = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if "PINLANE_RUN" in os.environ:
        sys.meta_path.insert(0, _AfterTorch(os.environ["PINLANE_RUN"]))
    if "PINLANE_RUN_FIRST" in os.environ:
        atexit.register(_say_if_no_loader, os.getpid(), os.environ.pop("PINLANE_RUN_FIRST"))
    _step_aside()
