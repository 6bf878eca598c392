"""How a stream with a state of its own uses random generators, judged by its first two items.

A resumed stream runs the top of its `__iter__` again. If that shuffles the files, the generator
must stand where it stood when the pass began, or the position would point into another order. But
if the stream draws for each item, that same state would repeat the draws of the first items. So a
resumed stream reads one item with the generators of the pass's start, and what they do shows which
kind it is. One generator may serve both: then the order comes first, and that item's draws repeat.
"""

import contextlib
import copy
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from pinlane.loader.contents.generators import stream_mark
from pinlane.loader.fetch.stream import SampleStream
from pinlane.loader.replay.handover import Handover
from pinlane.loader.replay.holdings import (
    GLOBALS,
    Holdings,
    States,
    set_to,
    state_of,
)
from pinlane.loader.replay.worker_position import DatasetState
from pinlane.loader.sampling.seeds import derive

Habits = dict[str, dict[str, Any]]
"""For each generator that moved: the words that the "first" and "second" items took from it, and
its place "after" the first."""

_TWISTER = 624  # the words in one block of a Mersenne Twister
_PCG_STEPS = 2**48
_PCG_MULTIPLIERS = {
    "PCG64": 0x2360ED051FC65DA44385DF649FCCF645,
    "PCG64DXSM": 0xDA942042E4DD58B5,
}


class HabitWatcher:
    """Reads the first two items of a pass, and notes what they draw."""

    def __init__(self, holdings: Holdings, note: Callable[[Habits], None]) -> None:
        self._holdings = holdings
        self._note = note
        self._habits: Habits = {}
        self._places: dict[str, list[int]] = {}

    def __call__(self, stream: SampleStream) -> Any:
        # Within one batch, nothing has run since the first item.
        before = self._places if self._places and not stream.count else self._present_places()
        item = stream.next_item()
        habits = {name: dict(habit) for name, habit in self._habits.items()}
        self._places = {}
        for name, generator in (GLOBALS | self._holdings.owned()).items():
            after = self._places[name] = _place(generator)
            words = _words(before.get(name) or _origin(generator), after)
            if stream.taken == 1 and words:
                habits[name] = {"first": words, "after": after}
            elif stream.taken == 2 and (words or name in habits):
                habits.setdefault(name, {"first": 0, "after": before.get(name)})["second"] = words
        self._habits = habits
        self._note(habits)
        stream.watch_at = 2 if stream.taken == 1 else 0
        return item

    def _present_places(self) -> dict[str, list[int]]:
        return {name: _place(g) for name, g in (GLOBALS | self._holdings.owned()).items()}


class Resumption:
    """Reads the first item after a resume, and renews the generators that would repeat."""

    def __init__(
        self,
        holdings: Holdings,
        habits: Habits,
        handover: Handover,
        reopen: Callable[[], Iterator[Any]],
        position: int,
        sets_up: dict[str, bool],
    ) -> None:
        """Make it once the state is loaded. `reopen` loads it again; `position` counts items.

        `sets_up` is what `try_for_set_up` found.
        """
        self._sets_up = sets_up
        self._holdings = holdings
        self._habits = habits
        self._reopen = reopen
        self._position = position
        self._opened = {n: state_of(g) for n, g in self._generators().items()}
        self._handover = handover
        handover.done.update(habits)

    def __call__(self, stream: SampleStream) -> Any:
        self._holdings.load(self._opened)
        before = self._holdings.save(with_globals=True)
        try:
            item = stream.next_item()
        except Exception:  # most often there was nothing left, and the next pass needs them
            self._renew_unused()
            raise
        repeating = {n: g for n, g in self._generators().items() if self._repeats(n, g)}
        reads_on = any("second" not in self._habits[name] for name in repeating)
        if reads_on:
            self._watch_second_item(stream, repeating)
        given = {}
        for name, generator in repeating.items():
            self._handover.give(name, generator)
            given[name] = state_of(generator)
        # Where nothing was set up with a generator, even this item can have new draws.
        plain = {name: state for name, state in given.items() if self._only_for_items(name)}
        if plain or reads_on:
            stream.items = self._reopen()
            self._holdings.load(before | plain)
            item = stream.next_item()
            for name, generator in self._generators().items():
                is_remade = list(_place(generator)) == list(self._habits[name]["after"] or ())
                if name in given and (name not in plain or is_remade):
                    set_to(generator, given[name])
        for name, generator in self._generators().items():
            if name in GLOBALS and name in self._handover.states and not self._per_item(name):
                self._handover.give(name, generator)  # the trainer must not be left at the start
            self._handover.states.pop(name, None)
        return item

    def _watch_second_item(self, stream: SampleStream, generators: dict[str, Any]) -> None:
        """Complete the habits of a stream that was saved after its very first item."""
        rewind = self._holdings.mark()
        before = {name: _place(generator) for name, generator in generators.items()}
        with contextlib.suppress(Exception):  # the real reading will meet it again
            stream.next_item()
            self._habits = self._habits | {
                name: {"second": _words(before[name], _place(generator))} | self._habits[name]
                for name, generator in generators.items()
            }
        rewind()

    def _renew_unused(self) -> None:
        handover = self._handover
        found = self._generators()
        for name in self._habits:
            if name not in found and handover.salt:
                handover.states.setdefault(name, derive(handover.salt, name) & 0xFFFFFFFF)
            elif name in found and state_of(found[name]) == self._opened.get(name):
                handover.give(name, found[name])
            elif name in found:
                handover.states.pop(name, None)

    def _generators(self) -> dict[str, Any]:
        found = GLOBALS | self._holdings.owned()
        return {name: found[name] for name in self._habits if name in found}

    def _per_item(self, name: str) -> int:
        habit = self._habits[name]
        return int(habit["second" if "second" in habit else "first"])

    def _repeats(self, name: str, generator: Any) -> bool:
        """Not if the dataset has itself moved it on, or only sets up with it."""
        habit = self._habits[name]
        second = self._per_item(name)
        if not second or habit["after"] is None:
            return False
        block, offset, _ = _place(generator)
        beyond = offset - habit["after"][1]
        # Drawing an integer takes a varying number of words.
        is_near = abs(beyond) <= second + 2 and beyond != self._position * second
        return bool(block == habit["after"][0] and is_near)

    def _only_for_items(self, name: str) -> bool:
        if name in self._sets_up:
            return not self._sets_up[name]
        first = self._habits[name]["first"]
        second = self._habits[name].get("second", 0)
        is_exact = not self._handover.salt  # then a wrong "no" costs exactness
        return bool(first <= second or (is_exact and second and first <= second + 2))


def try_for_set_up(
    habits: Habits,
    holdings: Holdings,
    reopen: Callable[[DatasetState], Iterator[Any]],
    state_beside: Callable[[Iterator[Any]], DatasetState],
    saved: DatasetState,
) -> dict[str, bool]:
    """Tell for each generator whether a pass draws from it as it begins, as to shuffle its files.

    One item is read twice with the same generators: after the item before it, and as the first of
    a resumed pass. Only setting up can make their draws differ. The result is empty if `habits`
    leave no doubt, or if the first item makes a generator, since the trial could not be undone.
    """
    verdicts = {}
    is_unclear = any(habit["first"] and habit.get("second") != 0 for habit in habits.values())
    if is_unclear and not habits.keys() - GLOBALS.keys() - holdings.owned().keys():
        rewind = holdings.mark()
        with contextlib.suppress(Exception):  # nothing is left, or the real reading will meet it
            items = reopen(saved)
            next(items)
            state = copy.deepcopy(state_beside(items))
            before = holdings.save(with_globals=True)
            next(items, None)
            in_the_middle = holdings.save(with_globals=True)
            items = reopen(state)
            holdings.load(before)
            next(items, None)
            as_the_first = holdings.save(with_globals=True)
            verdicts = {
                name: bool(habit["first"]) and in_the_middle[name] != as_the_first[name]
                for name, habit in habits.items()
            }
        rewind()
    return verdicts


def set_up_states(habits: Habits, sets_up: dict[str, bool], names: set[str]) -> States:
    """Of these global generators, return the states of those that a pass sets up with."""
    return {
        name: state_of(GLOBALS[name])
        for name, habit in habits.items()
        if name in names and sets_up.get(name, habit["first"] > habit.get("second", 0))
    }


def read_with(states: States, read: Callable[[SampleStream], Any], stream: SampleStream) -> Any:
    """Read an item with some global generators in these states, and then put them back."""
    present = {name: state_of(GLOBALS[name]) for name in states}
    try:
        for name, state in states.items():
            set_to(GLOBALS[name], state)
        return read(stream)
    finally:
        for name, state in present.items():
            set_to(GLOBALS[name], state)


def _place(generator: Any) -> list[int]:
    """Return a name for its present block of numbers, its offset in that, and the block's size."""
    if isinstance(generator, random.Random):
        words = generator.getstate()[1]
        return [hash(words[:8]) & 0xFFFFFFFF, words[-1], _TWISTER]
    if isinstance(generator, torch.Generator):
        data = generator.get_state().numpy().tobytes()
        return [zlib.crc32(data[24:88]), int.from_bytes(data[16:20], "little"), _TWISTER]
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
    else:
        state = getattr(generator, "bit_generator", generator).state
    if state.get("bit_generator") == "MT19937":
        return [zlib.crc32(state["state"]["key"][:8]), int(state["state"]["pos"]), _TWISTER]
    if multiplier := _PCG_MULTIPLIERS.get(state.get("bit_generator")):
        steps = _pcg_steps(state["state"]["state"], multiplier, state["state"]["inc"])
        halves = 2 * steps - state["has_uint32"]
        return [state["state"]["inc"] & 0xFFFFFFFF, halves % _PCG_STEPS, _PCG_STEPS]
    return [zlib.crc32(stream_mark(generator).encode()), 0, 1]


def _origin(generator: Any) -> list[int]:
    """Return the place where a generator that has just been made began."""
    bits = getattr(generator, "bit_generator", generator)
    if isinstance(bits, np.random.PCG64 | np.random.PCG64DXSM):
        return _place(type(bits)(bits.seed_seq))  # type: ignore[arg-type]
    return [0, 0, 0]


def _words(before: list[int], after: list[int]) -> int:
    """Return how many words were drawn in between, leaving out whole blocks."""
    return 0 if before == after else (after[1] - before[1]) % after[2] or after[2]


def _pcg_steps(state: int, multiplier: int, increment: int) -> int:
    """Return the steps from state 0 to this one. Each bit of the count decides one of the state."""
    reached = steps = 0
    for bit in (1 << shift for shift in range(47)):
        if (reached ^ state) & bit:
            reached = (reached * multiplier + increment) % _PCG_STEPS
            steps |= bit
        increment = (multiplier + 1) * increment % _PCG_STEPS
        multiplier = multiplier * multiplier % _PCG_STEPS
    return steps
