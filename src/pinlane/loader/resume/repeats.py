"""Keeps a script that seeds once, and is then resumed, from repeating its earlier epochs.

Its global generators are back where they were in the first epoch. A state therefore remembers
where they stood at the start of each epoch. If one stands there again after a resume, it is moved
to where the resumed epoch's draws had left it.
"""

from collections import Counter

from pinlane.loader.replay.randomness import RngState
from pinlane.loader.resume.position import Rewind
from pinlane.loader.sampling.seeds import derive

_KEPT = 512  # marks of the first epochs, and as many of the latest


def with_epoch(earlier: tuple[int, ...], at_iter: RngState) -> tuple[int, ...]:
    """The marks of earlier epochs, and those of one that begins with these generators."""
    marks = [*earlier, *(mark for mark in _marks(at_iter).values() if earlier.count(mark) < 2)]
    del marks[_KEPT:-_KEPT]
    return tuple(marks)


def watch(marks: tuple[int, ...], after_replay: RngState) -> Rewind:
    """Ignore repeated marks: that generator is unused, or is seeded anew on purpose."""
    return Rewind({mark for mark, count in Counter(marks).items() if count == 1}, after_replay)


def avoid(rewind: Rewind, at_iter: RngState) -> RngState:
    """Return `at_iter`, with each generator that would repeat an earlier epoch moved on."""
    rewound = [name for name, mark in _marks(at_iter).items() if mark in rewind.marks]
    state = at_iter | {name: rewind.instead[name] for name in rewound}
    return state | {"torch": [state["torch"][0], *at_iter["torch"][1:]]}


def _marks(state: RngState) -> dict[str, int]:
    parts = {"python": state["python"], "numpy": state["numpy"], "torch": state["torch"][0]}
    return {name: derive(part) >> 10 for name, part in parts.items()}
