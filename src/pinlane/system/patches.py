"""Wrapping another library's functions, and putting them back."""

import functools
from collections.abc import Callable
from typing import Any


class Patches:
    """A set of wrapped attributes that are restored together."""

    def __init__(self) -> None:
        self._placed: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the original and its wrapper

    def wrap(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        """Send calls of `owner.name` to `hook(original, ...)`, unless it is wrapped already."""
        if (owner, name) in self._placed:
            return
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*arguments: Any, **named: Any) -> Any:
            return hook(original, *arguments, **named)

        self._placed[owner, name] = original, wrapper
        setattr(owner, name, wrapper)

    def restore(self) -> None:
        """Put the originals back. A wrapper that another library has since wrapped stays."""
        for (owner, name), (original, wrapper) in list(self._placed.items()):
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)
                del self._placed[owner, name]
