"""What changes inside a dataset without being in its state: generators and epoch counters."""

import random
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from pinlane.loader.contents import generators
from pinlane.loader.contents.walk import Find, Link, walk

GLOBALS: dict[str, Any] = {
    "python": random.random.__self__,  # type: ignore[attr-defined]
    "numpy": np.random.rand.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}
States = dict[str, Any]
"""Generators' states as plain data, under their paths or under the keys of `GLOBALS`."""

_COUNTER = re.compile(r"_*(((current|cur|next)_)?epoch(_count|_index|_idx|_id)?|passes)")
_MOST_WATCHED = 256
# Where a stream of `datasets` keeps its files and tables: hundreds of objects, and no generator.
_STORAGE = ("datasets.table", "datasets.info", "datasets.features", "huggingface_hub.", "fsspec.")
_is_data = frozenset(
    {type(None), bool, int, float, str, bytes, np.ndarray, torch.Tensor, *np.sctypeDict.values()}
).__contains__


class Holdings:
    """The generators and epoch counters inside a dataset or a sampler.

    Objects make generators late and replace them, so each use first checks whether to look again.
    """

    def __init__(self, root: object, name: str = "dataset", leave_out: object = None) -> None:
        self._root = root
        self._name = name
        self._leave_out = leave_out
        self._uses = 0
        self._first_looks = 1 if hasattr(type(root), "__iter__") else 2
        self._generators: dict[str, Any] = {}
        self._counters: dict[str, tuple[Any, str]] = {}
        self._watched: list[dict[Any, Any]] = []
        self._places: list[tuple[dict[Any, Any], Any]] = []
        self._signature: object = None

    def owned(self) -> dict[str, Any]:
        """Return the object's own generators by their paths."""
        self._uses += 1
        # The signature cannot see everything, such as a module's variable that is set late.
        is_due = self._uses <= self._first_looks or self._uses % 1024 == 16
        if is_due or self._signature != self._sign():
            self._look()
        return self._generators

    def save(self, with_globals: bool = False) -> States:
        found = GLOBALS | self.owned() if with_globals else self.owned()
        return {name: state_of(generator) for name, generator in found.items()}

    def load(self, states: Mapping[str, Any]) -> States:
        """Undo `save`, and return the states whose generators do not exist yet."""
        if not states:
            return {}
        found = GLOBALS | self.owned()
        for name in found.keys() & states.keys():
            set_to(found[name], states[name])
        return {name: state for name, state in states.items() if name not in found}

    def counters(self) -> dict[str, int]:
        """Return the numbers by which the object and its parts count their epochs."""
        self.owned()
        values = {path: getattr(*place, None) for path, place in self._counters.items()}
        return {path: value for path, value in values.items() if type(value) is int}

    def set_counters(self, saved: Mapping[str, int], between_epochs: bool = False) -> None:
        """Undo `counters`. Between epochs, a later epoch from the user's `set_epoch` stays."""
        for path, value in self.counters().items() if saved else ():
            holder, name = self._counters[path]
            wanted = saved.get(path, value)
            if wanted > value or not (between_epochs and hasattr(holder, "set_epoch")):
                setattr(holder, name, wanted)

    def count_on(self) -> None:
        """Add one to each counter that no `set_epoch` sets."""
        for path, value in self.counters().items():
            holder, name = self._counters[path]
            if not hasattr(holder, "set_epoch"):
                setattr(holder, name, value + 1)

    def mark(self) -> Callable[[], None]:
        """Return a function that undoes a trial reading, as far as that can be done."""
        table = getattr(self._root, "__dict__", {})
        classes = [vars(kind) for kind in reversed(type(self._root).__mro__)]
        kept = {k: v for part in (*classes, table) for k, v in part.items() if type(v) is int}
        counters = self.counters()
        generators = self.save(with_globals=True)

        def rewind() -> None:
            table.update({name: value for name, value in kept.items() if name in table})
            self.set_counters(counters)
            self.load(generators)

        return rewind

    def _look(self) -> None:
        watched: list[dict[Any, Any]] = []
        counters: dict[str, tuple[Any, str]] = {}

        def enter(find: Find) -> bool:
            value = find.value
            if generators.is_generator(value) or generators.is_global(value):
                return False
            if str(type(value).__module__).startswith(_STORAGE):
                return False
            if self._leave_out is not None and (
                value is self._leave_out or issubclass(type(value), torch.utils.data.Dataset)
            ):
                return False
            if (table := _table(value)) is not None:
                if len(watched) < _MOST_WATCHED and len(table) <= _MOST_WATCHED:
                    watched.append(table)
                if table is not value and _makes_passes(type(value)) and not find.is_static:
                    for name in _counter_names(value, table):
                        counters[f"{find.path}.{name}"] = (value, name)
            return True

        finds = list(walk(self._root, generators.is_generator, name=self._name, enter=enter))
        self._places = [
            (table, find.key)
            for find in finds
            if find.link in (Link.ATTRIBUTE, Link.ITEM) and (table := _table(find.holder))
        ]
        self._generators = {find.path: find.value for find in finds}
        self._counters = counters
        self._watched = watched
        self._signature = self._sign()

    def _sign(self) -> object:
        """Return a value that changes when an object is added or a generator is replaced."""
        objects = [len(t) - sum(map(_is_data, map(type, t.values()))) for t in self._watched]
        return objects, [id(table.get(key)) for table, key in self._places]


def global_states() -> States:
    return {name: state_of(generator) for name, generator in GLOBALS.items()}


def state_of(generator: Any) -> Any:
    """Return a generator's state as plain data."""
    return generators.as_plain(generators.get_state(generator))


def set_to(generator: Any, state: Any) -> None:
    """Undo `state_of`. An integer in place of a state is a seed."""
    if type(state) is int:
        generators.seeder(generator)(state)
    else:
        generators.set_state(generator, generators.from_plain(state))


def _table(value: Any) -> dict[Any, Any] | None:
    """Return a dict itself, or an object's attributes, without running the object's code."""
    if type(value) is dict:
        return value
    try:
        table = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return table if type(table) is dict else None


def _makes_passes(kind: type) -> bool:
    """Whether it is a dataset, a sampler or a WebDataset stage. A config's `epoch` is not ours."""
    return not issubclass(kind, Mapping) and any(
        hasattr(kind, name) for name in ("__iter__", "run", "set_epoch")
    )


def _counter_names(value: Any, table: dict[Any, Any]) -> list[str]:
    names = [
        name
        for name, held in list(table.items())
        if type(held) is int and type(name) is str and _COUNTER.fullmatch(name)
    ]
    # Mosaic's streams keep theirs in shared memory, behind a property.
    if getattr(getattr(type(value), "next_epoch", None), "fset", None):
        names.append("next_epoch")
    return names
