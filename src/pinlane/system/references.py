"""Counting references in a way that does not depend on the version of Python.

From Python 3.14, passing a local variable to `sys.getrefcount` may add no reference, so no constant
is right for every version. Here the object is always an item of a container, and the interpreter's
own share is measured through the very same code.
"""

import sys
from typing import Any

_own_references = 0


def references_outside(container: Any, key: Any = 0) -> int:
    """Return how many references there are to `container[key]`, other than that entry."""
    return sys.getrefcount(container[key]) - _own_references


_own_references = references_outside([object()])
