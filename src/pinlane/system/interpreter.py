"""Refuses a subinterpreter, before NumPy can fail there with a worse message."""

import importlib
import sys


def require_main() -> None:
    """Raise ImportError unless this is the main interpreter."""
    name = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    try:
        interpreters = importlib.import_module(name)
    except ImportError:
        return
    if interpreters.get_current() != interpreters.get_main():
        raise ImportError(
            "pinlane cannot be imported in a subinterpreter: pinned memory, its limit and its "
            "owners belong to the whole process. Import it in the main interpreter "
            "(with mod_wsgi: WSGIApplicationGroup %{GLOBAL})."
        )
