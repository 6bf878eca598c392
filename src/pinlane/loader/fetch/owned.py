"""Seeding the generators that a dataset or a `collate_fn` owns, anew for each call of it.

A generator's numbers depend on the call's seed and on where the generator is kept. Generators that
are first seen in the same state get the same numbers: that is how people keep an image and its mask
in step.
"""

import bisect
import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info

from pinlane.errors import PinlaneError
from pinlane.loader.contents import choices, generators
from pinlane.loader.contents.walk import Find, Link, is_library_class
from pinlane.loader.fetch.shared_generators import SharedGenerators
from pinlane.loader.sampling.seeds import derive
from pinlane.system.warn import warn

_MOST_GENERATORS = 1024  # Seeding one takes up to ten microseconds, for each sample.
_CHECK_AGAIN = 8  # Look for new generators after call 1, 8, 64 and so on.


@dataclass(eq=False)
class _Twins:
    """Generators that give the same numbers."""

    salt: int
    finds: list[Find] = field(default_factory=list)
    seeders: list[Callable[[int], object]] = field(default_factory=list)

    def seed(self, seed: int) -> None:
        for seed_one in self.seeders:
            seed_one(seed)


@dataclass(eq=False)
class _Part:
    """The generators of one dataset. Each dataset inside a ConcatDataset is a part of its own."""

    root: Any
    finds: list[Find] = field(default_factory=list)
    streams: list[_Twins] = field(default_factory=list)
    choices: dict[Find, dict[int, list[_Twins]]] = field(default_factory=dict)
    """For each list to pick from, the streams inside each of its items, by the item's id."""
    calls: int = 0
    check_at: int = 1
    key: int | None = None
    """Of the epoch in which it was last checked."""


class OwnedSeeds:
    """Seeds the generators of an object that one thread calls."""

    def __init__(
        self,
        root: object,
        name: str,
        may_repeat: bool,
        shared: SharedGenerators | None = None,
        enter: Callable[[Find], bool] | None = None,
    ) -> None:
        """With `may_repeat`, a call that made a generator is run again with that one seeded."""
        self._root = root
        self._name = name
        self._may_repeat = may_repeat
        self._shared = shared
        self._enter = enter
        self._parts: dict[int, _Part] = {}
        self._marks: dict[int, tuple[Any, str]] = {}  # each generator, and its first state
        self._library_classes: set[type] = set()
        self._in_libraries: dict[int, Find] = {}  # the generators that those lead to
        self._has_any = False
        self._saved: dict[int, tuple[Any, Any]] | None = None
        self._watched: dict[_Part, list[Callable[[], None]]] = {}
        self._picked: set[object] = set()
        self._seed = 0

    @classmethod
    def of_collation(cls, collate_fn: object) -> "OwnedSeeds":
        """It may edit its samples, so it never runs twice. It may be a method of the trainer's."""

        def enter(find: Find) -> bool:
            return not issubclass(type(find.value), ConcatDataset | DataLoader)

        return cls(collate_fn, "collate_fn", may_repeat=False, enter=enter)

    def is_idle(self, key: int) -> bool:
        """Whether there is nothing to seed or look for, so that a batch needs no `call`."""
        part = self._parts.get(id(self._root))
        if self._has_any or part is None or part.key != key or part.calls + 1 >= part.check_at:
            return False
        if self._shared is not None and self._shared.is_watching():
            return False
        part.calls += 1
        return True

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Calls go inside. Afterwards the trainer's own objects are as they were before."""
        self._saved = {} if get_worker_info() is None else None
        try:
            yield
        finally:
            for part in list(self._watched):
                self._release(part)
            for generator, state in (self._saved or {}).values():
                generators.set_state(generator, state)
            self._saved = None

    def seed_for(self, key: int, seed: int, index: Any) -> _Part:
        """Seed the generators that a fetch of `index` may use, in the epoch with this key."""
        part = self._part(index)
        if self._shared is not None:
            self._shared.before_fetch(key, seed)
        self._seed_part(part, seed)
        return part

    def call(self, function: Callable[[], Any], key: int, seed: int, index: Any = None) -> Any:
        """Run `function`, which fetches `index`, in the epoch with this key."""
        part = self.seed_for(key, seed, index)
        result = function()
        part.calls += 1
        is_first = part.key != key
        if not is_first and part.calls < part.check_at:
            return result
        # Datasets make things on first use, in `set_epoch`, or when they find themselves forked.
        part.key = key
        if part.calls >= part.check_at:
            part.check_at *= _CHECK_AGAIN
        known = {find.path for find in part.finds}
        if not (new := self._survey(part)):
            return result
        unknown = [find.path for find in new if find.path not in known]
        if unknown and not (is_first and self._may_repeat):
            warn(
                f"The generator {unknown[0]} was made while loading, and was used before it could "
                "follow the seed. So some batches differ from run to run. Make it in __init__."
            )
        if not self._may_repeat:
            return result
        self._seed_part(self._part(index), seed)
        return function()

    def _part(self, index: Any) -> _Part:
        """Only the dataset that has the index is seeded, however many others there are."""
        root = _dataset_with(self._root, index)
        if root is not self._root and not self._has_any and id(self._root) not in self._parts:
            self._has_any = bool(self._find(self._root))
        if not self._has_any:
            root = self._root
        if (part := self._parts.get(id(root))) is None:
            part = _Part(root)
            self._survey(part)
            self._parts[id(root)] = part
        return part

    def _find(self, root: object) -> list[Find]:
        """Reading a library's code takes most of a walk's time, so each class is read once."""
        classes: set[type] = set()

        def is_shared(find: Find) -> bool:
            return self._shared is not None and self._shared.holds(find)

        def enter(find: Find) -> bool:
            if is_library_class(find):
                classes.add(find.value)
            is_read = find.link is Link.CLASS and find.value in self._library_classes
            return not (is_read or is_shared(find)) and (self._enter is None or self._enter(find))

        found = {}
        for find in generators.find(root, self._name, enter):
            if any(map(is_library_class, find.chain())):
                self._in_libraries.setdefault(id(find.value), find)
            else:
                found[id(find.value)] = find
        self._library_classes |= classes
        return [find for find in (self._in_libraries | found).values() if not is_shared(find)]

    def _survey(self, part: _Part) -> list[Find]:
        """Find the part's generators, and give each its stream. Returns the new ones."""
        self._release(part)
        finds = list(self._find(part.root))
        before = {id(find.value) for find in part.finds}
        if before == {id(find.value) for find in finds}:
            return []
        self._has_any = True
        if len(finds) > _MOST_GENERATORS and not isinstance(_inner(part.root), ConcatDataset):
            raise PinlaneError(
                f"seed= would have to seed {len(finds)} generators for each sample, such as "
                f"{finds[-1].path}, and the limit is {_MOST_GENERATORS}. Share one generator, or "
                "make one for each sample: np.random.default_rng(sample_seed())."
            )
        streams: dict[str, _Twins] = {}
        alike = collections.Counter[str]()
        # The order of a walk changes when the objects gain attributes, as MONAI's do in a call.
        for find in sorted(finds, key=lambda find: (self._place(find), _list_indices(find))):
            if id(find.value) not in self._marks:
                self._marks[id(find.value)] = find.value, generators.twin_mark(find)
            place = self._place(find)
            alike[place] += 1
            stream = _Twins(derive(place, alike[place]) & 0xFFFFFFFF)
            stream = streams.setdefault(self._marks[id(find.value)][1], stream)
            stream.finds.append(find)
            stream.seeders.append(generators.seeder(find.value))
        part.finds = finds
        part.streams = list(streams.values())
        part.choices = _choices(part.streams)
        return [find for find in finds if id(find.value) not in before]

    def _seed_part(self, part: _Part, seed: int) -> None:
        if part not in self._watched:
            if self._saved is not None:
                for generator in (find.value for find in part.finds):
                    if id(generator) not in self._saved:
                        self._saved[id(generator)] = generator, generators.get_state(generator)
            self._watched[part] = [
                choices.watch(find, functools.partial(self._on_pick, find, items))
                for find, items in part.choices.items()
            ]
        self._seed = seed
        self._picked.clear()
        for stream in part.streams:
            stream.seed(seed ^ stream.salt)

    def _on_pick(self, choice: Find, items: dict[int, list[_Twins]], item: object) -> None:
        """The first item that a call picks gives the same numbers, whichever item it is."""
        if choice not in self._picked and id(item) in items:
            self._picked.add(choice)
            for number, stream in enumerate(items[id(item)]):
                if stream not in self._picked:
                    self._picked.add(stream)
                    salt = derive("picked", self._place(choice), number) & 0xFFFFFFFF
                    stream.seed(self._seed ^ salt)

    def _place(self, find: Find) -> str:
        # A worker wraps the `collate_fn`, so there its generators have longer paths.
        return _path_without_numbers(find) if self._name == "dataset" else self._name

    def _release(self, part: _Part) -> None:
        for undo in reversed(self._watched.pop(part, [])):
            undo()


def _path_without_numbers(find: Find) -> str:
    """Integer keys are left out, since they may be the ids of workers or threads."""
    steps = []
    for step in find.chain():
        steps.append("" if type(step.key) is int else str(step.key))
        if step.link in (Link.CLASS, Link.GLOBAL):
            steps[-1] = steps[-1].rpartition(".")[2]  # a script's module has several names
            break
    return " ".join(steps)


def _list_indices(find: Find) -> list[int]:
    steps = (step for step in find.chain() if issubclass(type(step.holder), list | tuple))
    return [step.key for step in steps if type(step.key) is int]


def _choices(streams: list[_Twins]) -> dict[Find, dict[int, list[_Twins]]]:
    """The lists to pick from. A stream that is also reached in another way is in none."""
    is_choice = functools.cache(choices.is_choice)
    found: dict[Find, dict[int, list[_Twins]]] = {}
    for stream in streams:
        picks = [
            [(step.parent, step) for step in find.chain() if step.parent and is_choice(step.parent)]
            for find in stream.finds
        ]
        for choice, item in (pick for each in picks for pick in each if all(picks)):
            found.setdefault(choice, {}).setdefault(id(item.value), []).append(stream)
    return found


def _inner(dataset: Any) -> Any:
    return _inner(dataset.dataset) if _fetches_like(dataset, Subset) else dataset


def _dataset_with(dataset: Any, index: Any) -> Any:
    """The dataset that a ConcatDataset will pass the index on to. Otherwise `dataset` itself."""
    inner = dataset
    found = dataset
    with contextlib.suppress(TypeError, LookupError):  # the fetch itself reports a bad index
        while index is not None:
            if _fetches_like(inner, Subset):
                index = inner.indices[index]
                inner = inner.dataset
            elif _fetches_like(inner, ConcatDataset):
                index += len(inner) if index < 0 else 0
                number = bisect.bisect_right(inner.cumulative_sizes, index)
                index = index - (inner.cumulative_sizes[number - 1] if number else 0)
                inner = found = inner.datasets[number]
            else:
                break
    return found


def _fetches_like(dataset: object, kind: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__
