"""Which steps were fused and why others were not, and the switch that turns fusing off."""

import mmap

from pinlane.system.warn import warn

Note = tuple[str, str]
"""The name of a step, and why it ran as written. No reason means that it was fused."""

UNPROVED = "the kernel does not give the bits of the installed Pillow"
DIFFERED = "the kernel's result for a sample differed from the pipeline's own"
_REASONS = ("", UNPROVED, DIFFERED)
_MOST_NOTES = 64

_switch = mmap.mmap(-1, 1)  # shared with forked workers, so that one of them stops them all
_has_warned = False


def why_off() -> str:
    """Why fusing has been turned off. Empty while it is on."""
    return _REASONS[_switch[0]]


def turn_off(reason: str, quietly: bool = False) -> None:
    """Run every step as written from now on, and warn once."""
    global _has_warned
    _switch[0] = _REASONS.index(reason)
    if not (quietly or _has_warned):
        _has_warned = True
        warn(
            f"Fused transforms are off, because {reason}. The pipelines now run as they are "
            "written. This can come from a patched transform, or from a build of Pillow that "
            "pinlane does not know, such as Pillow-SIMD.",
            RuntimeWarning,
        )


class FusionReport:
    """The notes of one loader or one fused pipeline. Any thread may add to it."""

    def __init__(self) -> None:
        self._notes: dict[Note, None] = {}

    def add(self, name: str, reason: str = "") -> None:
        if len(self._notes) < _MOST_NOTES or reason in _REASONS[1:]:
            self._notes[name, reason] = None

    def notes(self) -> tuple[Note, ...]:
        return tuple(self._notes.copy())

    def merge(self, notes: tuple[Note, ...]) -> None:
        """Take over a worker's notes. If it has turned fusing off, do so here too."""
        for name, reason in notes:
            self.add(name, reason)
            if reason in _REASONS[1:]:
                turn_off(reason)

    def __str__(self) -> str:
        names: dict[str, list[str]] = {"": []}
        for name, reason in self.notes():
            names.setdefault(reason, []).append(name)
        return " ".join(
            f"{', '.join(group)} ran as written, because {reason}."
            if reason
            else f"Fused: {', '.join(group)}."
            for reason, group in names.items()
            if group
        )
