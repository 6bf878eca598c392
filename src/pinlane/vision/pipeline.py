"""Running a pipeline's steps, with each stretch of known ones as one call of the kernel."""

import itertools
from typing import Any

from PIL import Image

from pinlane.vision import proof, report, tail
from pinlane.vision.deferred import DeferredImage, PassOrder, why_not_deferred
from pinlane.vision.report import FusionReport
from pinlane.vision.steps import kind_of, name_of

_UNRECORDED = "it pads, or its filter is neither bilinear nor bicubic"
_CHECK_EVERY = 251  # a prime, so that pipelines that take turns are all checked
_images = itertools.count()
_tensors = itertools.count()


class Run:
    """One call of a pipeline."""

    def __init__(self, notes: FusionReport, quietly: bool = False) -> None:
        """`quietly` leaves it to whoever reads the notes to warn of a difference."""
        self._notes = notes
        self._quietly = quietly

    def through(self, steps: list[Any], value: Any, place: tail.Place | None = None) -> Any:
        """Return what the steps make of `value`. A tail that comes last may write to `place`."""
        order = proof.prove()
        at = 0
        while at < len(steps):
            step = steps[at]
            kind = kind_of(step)
            reason = kind.reason if order else report.why_off()
            if order and not reason and type(value) is not DeferredImage:
                value, reason = self._deferred(value, order, kind.role)
            if kind.role == "tail" and not reason:
                value, count, reason = self._tail(steps[at:], value, place)
                if count:
                    at += count
                    continue
            if reason:
                self._notes.add(name_of(step), reason)
                value = step(_real(value))
            else:
                value = step(value)
                self._notes.add(name_of(step), "" if type(value) is DeferredImage else _UNRECORDED)
            at += 1
        return _real(value)

    def _deferred(self, value: Any, order: PassOrder, role: str) -> tuple[Any, str]:
        """The input for a known step, and the reason if the step cannot be fused."""
        if role == "tail" and not isinstance(value, Image.Image):
            return value, ""
        reason = why_not_deferred(value)
        return value if reason else DeferredImage(value, order, self._finish), reason

    def _tail(self, rest: list[Any], value: Any, place: tail.Place | None) -> tuple[Any, int, str]:
        """Run the tail that `rest` begins with. Also returns how many steps ran, or why none."""
        kinds = list(itertools.takewhile(lambda kind: kind.role == "tail", map(kind_of, rest)))
        steps = rest[: len(kinds)]
        table = tail.table_for(steps, kinds, value)
        if isinstance(table, str):
            return value, 0, table
        result = table.apply(value, place if len(steps) == len(rest) else None)
        for step in steps:
            self._notes.add(type(step).__name__)
        if next(_tensors) % _CHECK_EVERY == 0:
            theirs = value.by_pillow() if type(value) is DeferredImage else value
            for step in steps:
                theirs = step(theirs)
            if not tail.are_same(result, theirs):
                result = self._differs(theirs)
        return result, len(steps), ""

    def _finish(self, deferred: DeferredImage) -> Any:
        if not deferred.is_resized:
            return deferred.by_pillow()  # which only copies
        image = deferred.by_kernel()
        if next(_images) % _CHECK_EVERY == 0:
            theirs = deferred.by_pillow()
            if image.tobytes() != theirs.tobytes():
                return self._differs(theirs)
        return image

    def _differs(self, theirs: Any) -> Any:
        self._notes.add("The pipeline", report.DIFFERED)
        report.turn_off(report.DIFFERED, self._quietly)
        return theirs


def _real(value: Any) -> Any:
    return value.real() if type(value) is DeferredImage else value
