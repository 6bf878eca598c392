"""Keeps a script that seeds once, and is then resumed, from repeating its earlier epochs.

Its global generators are back where they were in the first epoch. A state therefore remembers
where they stood at the start of each epoch. If one stands there again after a resume, it is moved
to where the resumed epoch's draws had left it.
"""

import functools
import marshal
from collections import Counter

from pinlane.loader.contents.generators import get_state, set_state
from pinlane.loader.replay.holdings import GLOBALS
from pinlane.loader.replay.randomness import RngState, capture
from pinlane.loader.resume.position import Rewind
from pinlane.loader.sampling.seeds import derive, may_swap_globals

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


class ReplayedDraws:
    """A context in which a resumed sampler goes on with the global generators of its replay.

    With the trainer's, one that draws as it goes would give an order that no later replay finds.
    """

    def __init__(self, at_iter: RngState | None, rewind: Rewind, trainers: RngState) -> None:
        """Make it just after the replay. `trainers` are the states that come back afterwards."""
        self._instead = now = rewind.instead
        others = _marks(at_iter or trainers).items() | _marks(trainers).items()
        self._states = {name: get_state(GLOBALS[name]) for name, _ in _marks(now).items() - others}

    def __enter__(self) -> None:
        if may_swap_globals():
            self._swap()

    def __exit__(self, kind: object, *details: object) -> None:
        if may_swap_globals():
            if kind is StopIteration:  # where the next epoch of the unbroken run begins
                self._instead.update({n: s for n, s in capture().items() if n in self._states})
            self._swap()

    def _swap(self) -> None:
        for name, state in self._states.items():
            self._states[name] = get_state(GLOBALS[name])
            set_state(GLOBALS[name], state)


def _marks(state: RngState) -> dict[str, int]:
    parts = {"python": state["python"], "numpy": state["numpy"], "torch": state["torch"][0]}
    return {name: _mark(marshal.dumps(part, 2)) for name, part in parts.items()}


@functools.lru_cache(4)  # most generators have not moved since the last epoch
def _mark(packed: bytes) -> int:
    return derive(marshal.loads(packed)) >> 10
