"""What a `RaceError` says."""

import sys
import traceback
from types import FrameType

from pinlane.arrays.layout import AddressRange
from pinlane.errors import RaceError
from pinlane.system.sizes import format_size

FRAMES = 12

Stack = traceback.StackSummary


def stack() -> Stack:
    """The innermost calls, down to the last one that is neither pinlane's nor torch's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and module_of(frame).split(".")[0] in (
        "pinlane",
        "torch",
        "contextlib",
    ):
        frame = frame.f_back
    frames = traceback.walk_stack(frame or sys._getframe())
    found = Stack.extract(frames, limit=FRAMES, lookup_lines=False)
    found.reverse()
    return found


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def race(
    what: str, host: AddressRange, began: Stack, second: tuple[str, Stack], missing: str
) -> RaceError:
    """The error for a race on `host`. `second` is the heading and stack of the later access."""
    return RaceError(
        f"{what} ({format_size(host.nbytes)} at {host.start:#x}).\n\n"
        f"The copy began here:\n{''.join(began.format())}\n"
        f"{second[0]}:\n{''.join(second[1].format())}\n"
        f"Missing: {missing}."
    )
