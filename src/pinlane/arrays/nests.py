"""Find and replace the leaves of any nest, and rebuild only the containers that lead to them.

A container other than a plain dict, list or tuple is opened through the protocol that `copy` and
`pickle` use, so user classes, their state and cycles need no registration.
"""

import copyreg
import enum
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

Reduction = tuple[Any, ...]
"""What `__reduce__` returns: a callable, its arguments, state, list items and dict items."""

LEAF: Reduction = ("leaf",)
CLOSED: Reduction = ("closed",)
Opener = Callable[[Any], Reduction | None]
"""Gives LEAF, CLOSED (leave it be), a recipe of its own, or None for the usual protocol."""

_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), range})
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_OPAQUE = (*_CODE, enum.Enum, bytearray)
_OPAQUE_NAMES = frozenset({"Generator", "RandomState", "SeedSequence", "Logger"})


class Nest:
    """An object taken apart. `leaves` has each distinct leaf once, in the order first met."""

    def __init__(self, root: Any, opener: Opener) -> None:
        self.root = root
        self.leaves: list[Any] = []
        self._opener = opener
        self._recipes: dict[int, Reduction] = {}  # also keeps what the recipes made alive
        self._parents: dict[int, list[int]] = {}
        self._visit((root,), 0)

    def replace(self, leaves: Sequence[Any]) -> Any:
        """The nest with these in place of its own leaves. Parts with no change are shared."""
        pairs = zip(self.leaves, leaves, strict=True)
        made = {id(old): new for old, new in pairs if new is not old}
        changed: set[int] = set()
        frontier = list(made)
        while frontier:
            if (key := frontier.pop()) not in changed:
                changed.add(key)
                frontier += self._parents.get(key, ())
        return self._rebuild(self.root, changed, made)

    def _visit(self, children: Iterable[Any], parent: int) -> None:
        for child in children:
            kind = type(child)
            if kind in _ATOMS:
                continue
            key = id(child)
            if key in self._parents:
                self._parents[key].append(parent)
                continue
            self._parents[key] = [parent]
            if kind is dict:
                self._visit(child.values(), key)
            elif kind is list or kind is tuple:
                if not _ATOMS.issuperset(map(type, child)):
                    self._visit(child, key)
            elif (recipe := self._opener(child)) is LEAF:
                self.leaves.append(child)
            elif recipe is CLOSED:
                continue
            elif recipe := _complete(recipe or reduce(child)):
                self._recipes[key] = recipe
                self._visit(recipe[1:5], key)

    def _rebuild(self, obj: Any, changed: set[int], made: dict[int, Any]) -> Any:
        key = id(obj)
        if key not in changed:
            return obj
        if key in made:
            return made[key]
        kind = type(obj)

        def each(children: Iterable[Any]) -> Iterator[Any]:
            return (self._rebuild(child, changed, made) for child in children)

        # A mutable container is recorded before it is filled, so that cycles close.
        if kind is dict:
            made[key] = {}
            made[key].update(zip(obj, each(obj.values()), strict=True))
        elif kind is list:
            made[key] = []
            made[key].extend(each(obj))
        elif kind is tuple:
            made.setdefault(key, tuple(each(obj)))
        else:
            create, arguments, *contents, set_state = self._recipes[key]
            arguments = tuple(each(arguments))
            if key not in made:
                made[key] = create(*arguments)
                _fill(made[key], set_state, *each(contents))
        return made[key]


def reduce(obj: Any) -> Reduction | None:
    """The object's own recipe; None for what has no parts, such as a class or a lock."""
    kind: Any = type(obj)
    if isinstance(obj, _OPAQUE) or kind.__name__ in _OPAQUE_NAMES:
        return None
    if kind is types.MappingProxyType:
        return kind, (dict(obj),)
    try:
        reducer = copyreg.dispatch_table.get(kind)
        recipe = reducer(obj) if reducer else obj.__reduce_ex__(4)
    except Exception:
        if kind.__new__ is not object.__new__ or not hasattr(obj, "__dict__"):
            return None
        # It refuses to be pickled, but its attributes can still be reached.
        return object.__new__, (kind,), vars(obj), None, None, _set_attributes
    return None if isinstance(recipe, str) else recipe


def _complete(recipe: Reduction | None) -> Reduction | None:
    if recipe is None:
        return None
    create, arguments, state, items, pairs, set_state = (*recipe, None, None, None, None)[:6]
    return create, arguments, state, list(items or ()), list(pairs or ()), set_state


def _fill(obj: Any, set_state: Any, state: Any, items: list[Any], pairs: list[Any]) -> None:
    if state is not None:
        (set_state or getattr(type(obj), "__setstate__", _set_attributes))(obj, state)
    for item in items:
        obj.append(item)
    for key, value in pairs:
        obj[key] = value


def _set_attributes(obj: Any, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(obj).update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)
