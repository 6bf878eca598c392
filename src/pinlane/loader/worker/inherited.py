"""What a forked worker inherits besides the dataset, found so that it can be sent to a node.

A node imports the program's modules afresh, so it would miss `config.SIZE = args.size`.
"""

import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from pinlane.loader.contents.walk import Find, Link, is_installed, parts_of, walk

_SETTINGS = (  # of libraries whose code the walk does not read
    ("PIL.Image", "MAX_IMAGE_PIXELS"),
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    ("torchvision", "_image_backend"),
)
# Variables that describe a machine, and secrets, which should not cross the network unasked.
_NOT_SENT = re.compile(
    r"(?i)HOME|USER|LOGNAME|HOSTNAME|PWD|TMPDIR|(LD_LIBRARY_|PYTHON)?PATH|RAY_.*|.*_VISIBLE_DEVICES"
    r"|.*(KEY|TOKEN|SECRET|PASS|CREDENTIAL).*"
)


class Place(NamedTuple):
    """Where a global variable or a class attribute is kept."""

    module: str
    owner: str
    """The qualified name of the class. Empty for a global."""
    name: str

    def holder(self) -> Any:
        """Return the module or the class. None if there is no such thing under that name."""
        found = sys.modules.get(self.module)
        for name in filter(None, self.owner.split(".")):
            found = getattr(found, name, None)
        return found


def named_by_code(roots: list[Any]) -> tuple[dict[Place, Any], dict[str, str]]:
    """Return the globals and class attributes, and the environment variables, that code names."""
    places = [Place(module, "", name) for module, name in _SETTINGS]
    texts: set[str] = set()
    for code in walk(roots, (type, types.FunctionType)):
        places += _places(code)
        if isinstance(code.value, types.FunctionType) and not _is_library(code.value.__module__):
            texts.update(_texts(code.value.__code__))
    values = {
        place: vars(holder)[place.name]
        for place in places
        if place.name in getattr(holder := place.holder(), "__dict__", ())
    }
    names = [name for name in os.environ if name in texts and not _NOT_SENT.fullmatch(name)]
    return values, {name: os.environ[name] for name in names}


def import_root(module: str) -> str:
    """Return the folder from which a module's package was imported."""
    package = sys.modules.get(module.partition(".")[0])
    own = [*getattr(package, "__path__", ()), getattr(package, "__file__", None) or ""]
    return str(os.path.dirname(own[0]))


def _places(code: Find) -> Iterator[Place]:
    for part in parts_of(code):
        if part.link is Link.GLOBAL:
            module, _, name = part.key.rpartition(".")
            place = Place(module, "", name)
        elif part.link is Link.ATTRIBUTE and isinstance(code.value, type):
            place = Place(code.value.__module__, code.value.__qualname__, part.key)
            if place.holder() is not code.value:  # it is pickled whole
                continue
        else:
            continue
        if place.module != "__main__" and _is_setting(place, part.value):
            yield place


def _is_setting(place: Place, value: Any) -> bool:
    if _is_library(place.module):  # the rest is its own state, such as caches and handles
        return place.name[0] != "_" and type(value) in (bool, int, float, str)
    if isinstance(value, types.FunctionType):  # one function may have been put in another's place
        return value.__module__ == "__main__" or "<" not in value.__qualname__
    return not (place.name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))


def _is_library(module: str | None) -> bool:
    return is_installed(str(module).partition(".")[0])


def _texts(code: types.CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _texts(constant)
        elif isinstance(constant, str):
            yield constant
