"""Warnings that point at the user's line, however deep in pinlane they arise."""

import sys
import warnings
from types import FrameType

# contextlib runs our context managers, and torch's DataLoader calls our iterators.
_OURS = ("pinlane.", "contextlib.", "torch.utils.data.dataloader.")


def warn(message: str, category: type[Warning] = UserWarning, through: str = "") -> None:
    """Warn at the nearest caller outside pinlane, and outside the package `through`."""
    skipped = (*_OURS, f"{through}.") if through else _OURS
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(skipped):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def deprecated(what: str, instead: str) -> None:
    """Warn that `what` is deprecated, and say what to do instead."""
    warn(f"{what} is deprecated: {instead}", FutureWarning)
