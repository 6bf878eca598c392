"""Counting references in a way that does not depend on the version of Python.

From Python 3.14, passing a local variable to `sys.getrefcount` may add no reference, so no constant
is right for every version. Here the object is always an item of a list, and the interpreter's own
share is measured through the very same code.
"""

import sys
from typing import Any


def _count(box: list[Any]) -> int:
    return sys.getrefcount(box[0])


_ALONE = _count([object()])


def references_outside(box: list[Any]) -> int:
    """Return how many references there are to `box[0]`, other than the list's own."""
    return _count(box) - _ALONE
