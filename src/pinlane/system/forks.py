"""What this process knows about forks: its own ancestry, and the children it has made."""

import os
from collections.abc import Callable

generation = 0
"""How many forks lie between the first process and this one.

An object that remembers another number was inherited from a parent process.
"""

children = 0
"""Forks made by this process. Shared memory in use across a change is visible to a child."""

is_worker = False
"""True in a DataLoader worker."""

kept_alive: list[object] = []
"""What a forked child has inherited and must never free: a destructor would call the parent's
driver, or change a file that the parent still uses."""

register: Callable[..., None] = getattr(os, "register_at_fork", lambda **handlers: None)
"""`os.register_at_fork`, which does nothing on Windows."""


def in_child(handler: Callable[[], None]) -> Callable[[], None]:
    """Run `handler` in every forked child, to abandon inherited state without a driver call."""
    register(after_in_child=handler)
    return handler


@in_child
def _descend() -> None:
    global generation
    generation += 1


def _count_child() -> None:
    global children
    children += 1


# Both sides, so that a lease made by another thread between the two also sees a change.
register(before=_count_child, after_in_parent=_count_child)
