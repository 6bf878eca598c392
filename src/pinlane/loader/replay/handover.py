"""Keeps a resumed dataset from repeating the random draws that it made before the resume."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pinlane.loader.contents.generators import get_state, seeder, set_state, stream_mark
from pinlane.loader.replay.holdings import GLOBALS, Holdings, States, set_to, state_of
from pinlane.loader.sampling.seeds import derive

_BATCHES = 256  # how long to wait for the dataset to use a generator


@dataclass
class Handover:
    """New states for generators, each given when the dataset is first seen to use it.

    It cannot all be done at the start. A dataset may make a generator only in its first fetch, or
    build a table with it then. And the trainer's global generators must be left alone unless the
    dataset draws from them.
    """

    states: States = field(default_factory=dict)
    salt: int = 0
    """If set, a generator of the dataset's that has no state here is seeded with it."""
    done: set[str] = field(default_factory=set)
    batches_left: int = _BATCHES

    def is_pending(self) -> bool:
        return self.batches_left > 0 and bool(self.states or self.salt)

    def is_untouched(self) -> bool:
        return self.batches_left == _BATCHES

    def keep_only_globals(self) -> None:
        self.states = {name: state for name, state in self.states.items() if name in GLOBALS}

    def give_owned(self, holdings: Holdings) -> None:
        """Give their states to those of the dataset's own generators that exist."""
        if self.states.keys() - GLOBALS.keys():
            for name, generator in holdings.owned().items():
                if name in self.states:
                    self.give(name, generator)

    def give_all(self, holdings: Holdings) -> None:
        """Do it all now, where fetches cannot be watched or repeated."""
        self.batches_left = 0
        for name, generator in (GLOBALS | holdings.owned()).items():
            if name in self.states or (self.salt and name not in GLOBALS):
                self.give(name, generator)

    def give(self, name: str, generator: Any) -> None:
        self.done.add(name)
        if name in self.states:
            set_to(generator, self.states.pop(name))
        elif self.salt:  # generators that are in step stay so, as for an image and its mask
            seeder(generator)(derive(self.salt, stream_mark(generator)) & 0xFFFFFFFF)

    def fetch(self, holdings: Holdings, can_repeat: bool, make: Callable[[], Any]) -> Any:
        """Return the batch that `make` gives, and hand over the generators that it uses."""
        if not self.is_pending():
            return make()
        self.batches_left -= 1
        lent = {name: get_state(GLOBALS[name]) for name in GLOBALS.keys() & self.states.keys()}
        try:
            for name in lent:
                set_to(GLOBALS[name], self.states[name])
            return self._fetch(holdings, can_repeat, make)
        finally:
            for name, trainers in lent.items():
                if state_of(GLOBALS[name]) == self.states.get(name):
                    set_state(GLOBALS[name], trainers)
                else:
                    self.states.pop(name, None)

    def _fetch(self, holdings: Holdings, can_repeat: bool, make: Callable[[], Any]) -> Any:
        if not (self.salt or self.states.keys() - GLOBALS.keys()):
            return make()
        before = holdings.save(with_globals=True)
        batch = make()
        due = {
            name: generator
            for name, generator in holdings.owned().items()
            if name in self.states
            or (self.salt and name not in self.done and state_of(generator) != before.get(name))
        }
        for name, generator in due.items():
            self.give(name, generator)
        if not (due and can_repeat):
            return batch
        del batch
        holdings.load({name: state for name, state in before.items() if name not in due})
        return make()
