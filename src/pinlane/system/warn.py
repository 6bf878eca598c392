"""Warnings that point at the user's line, however deep in pinlane they arise."""

import sys
import warnings
from types import FrameType

# contextlib runs our context managers, and torch's DataLoader calls our iterators.
_OURS = ("pinlane.", "contextlib.", "torch.utils.data.dataloader.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(_OURS):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def deprecated(what: str, instead: str) -> None:
    warn(f"{what} is deprecated: {instead}", FutureWarning)
