"""Find and replace the leaves of any nest, and rebuild only the containers that lead to them.

A container other than a plain dict, list or tuple is opened through the protocol that `copy` and
`pickle` use, so user classes, their state and cycles need no registration. The keys of a mapping
are never replaced, since a tensor is looked up by its identity.
"""

import copyreg
import enum
import io
import logging
import sys
import types
from collections import UserList, deque
from collections.abc import Callable, ItemsView, Iterable, KeysView, Mapping, MappingView, Sequence
from functools import cache
from typing import Any, NamedTuple

Reduction = tuple[Any, ...]
"""What `__reduce__` returns: a callable, its arguments, state, list items and dict items."""

LEAF: Reduction = ("leaf",)
CLOSED: Reduction = ("closed",)
Opener = Callable[[Any], Reduction | None]
"""Tells a `Nest` how to treat an object: as a LEAF, as CLOSED (left alone), by a reduction that it
returns, or with None, by the object's own reduction."""

ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), range})
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_OPAQUE = (*_CODE, enum.Enum, bytearray, logging.Logger)
# Their state is an array, but no data: a copy would only repeat the original's random numbers.
_RANDOM_TYPES = {
    "numpy.random": ("Generator", "RandomState", "SeedSequence", "BitGenerator"),
    "torch": ("Generator",),
}
_COLLECTIONS: Any = (Mapping, list, tuple, set, frozenset, deque, UserList, MappingView)
# The first two are rebuilt over their sequence's copy, and a file yields no arrays.
_HARMLESS_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), io.IOBase)


class Keys(NamedTuple):
    """The keys of one mapping, which are never replaced wherever it stores them. Both by id."""

    kept: dict[int, Any]
    values: dict[int, Any]
    """The mapping's values. Inside those, an object that is also a key can be replaced."""


class _Opened(NamedTuple):
    """A reduction with all its fields."""

    create: Callable[..., Any]
    set_state: Callable[[Any, Any], None] | None
    keys: list[Any]
    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]
    values: list[Any]


class Nest:
    """An object taken apart. `leaves` has each distinct leaf once, in the order first met."""

    def __init__(self, root: Any, opener: Opener, closed: Iterable[int] = ()) -> None:
        """The objects whose ids are in `closed` are neither looked into nor replaced."""
        self.root = root
        self.leaves: list[Any] = []
        self.objects: list[Any] = []
        """What was met that is neither a leaf, a plain value, nor a plain dict, list or tuple."""
        self._opener = opener
        self._opened: dict[int, _Opened] = {}  # also keeps what the reductions made alive
        self._parents: dict[int, list[int]] = {key: [] for key in closed}
        self._keys_inside: dict[int, Keys] = {}
        self._visit((root,), 0, None)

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

    def refuse_iterators(self, function: str) -> None:
        """Raise TypeError if the root is an iterator, or a collection with one among its items.

        Its arrays cannot be reached without using it up. One that is only an attribute of some
        object is that object's own affair.
        """
        if not (self.objects and any(map(_is_iterator, self.objects))):
            return
        pending = [self.root]
        seen = {}
        while pending:
            if _is_iterator(obj := pending.pop()):
                raise TypeError(
                    f"{function}() cannot look into a {type(obj).__name__} without using it up. "
                    "Pass list() of it instead."
                )
            if id(obj) not in seen and isinstance(obj, _COLLECTIONS):
                seen[id(obj)] = obj
                pending += obj.values() if isinstance(obj, Mapping) else obj

    def _visit(self, parts: Iterable[Any], parent: int, keys: Keys | None) -> None:
        if keys is not None:
            self._keys_inside[parent] = keys
            parts = [child for child in parts if id(child) not in keys.kept]
        for child in parts:
            kind = type(child)
            if kind in ATOMS:
                continue
            key = id(child)
            if key in self._parents:
                self._parents[key].append(parent)
                continue
            self._parents[key] = [parent]
            inherited = None if keys is None or key in keys.values else keys
            if kind is dict:
                self._visit(child.values(), key, inherited)
            elif kind is list or kind is tuple:
                if not ATOMS.issuperset(map(type, child)):
                    self._visit(child, key, inherited)
            elif (reduction := self._opener(child)) is LEAF:
                self.leaves.append(child)
            elif reduction is not CLOSED:
                self.objects.append(child)
                self._open(child, reduction, inherited)

    def _open(self, obj: Any, reduction: Reduction | None, keys: Keys | None) -> None:
        if reduction is None:
            if (reduction := reduce(obj)) is None:
                return
            if isinstance(obj, Mapping):
                keys = _keys_of(obj) or keys
        fields: Reduction = (*reduction, None, None, None, None)
        create, arguments, state, items, pairs, set_state = fields[:6]
        names = []
        values = []
        for name, value in pairs or ():
            names.append(name)
            values.append(value)
        items = list(items or ())
        self._opened[id(obj)] = _Opened(create, set_state, names, arguments, state, items, values)
        self._visit((*arguments, state, *items, *values), id(obj), keys)

    def _rebuild(self, obj: Any, changed: set[int], made: dict[int, Any]) -> Any:
        key = id(obj)
        if key not in changed:
            return obj
        if key in made:
            return made[key]
        kind = type(obj)
        keys = self._keys_inside.get(key)

        def each(parts: Iterable[Any]) -> list[Any]:
            return [
                child if keys and id(child) in keys.kept else self._rebuild(child, changed, made)
                for child in parts
            ]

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
            opened = self._opened[key]
            arguments = each(opened.arguments)
            if key not in made:
                copy = made[key] = opened.create(*arguments)
                if opened.state is not None:
                    usual = getattr(type(copy), "__setstate__", _set_attributes)
                    (opened.set_state or usual)(copy, *each([opened.state]))
                for item in opened.items and each(opened.items):
                    copy.append(item)
                if opened.keys:
                    for name, value in zip(opened.keys, each(opened.values), strict=True):
                        copy[name] = value
        return made[key]


def children(obj: Any) -> dict[Any, Any]:
    """The items of a mapping or a sequence, or else an object's attributes, by their keys."""
    if isinstance(obj, Mapping):
        return dict(obj)
    if isinstance(obj, Sequence):
        return {} if isinstance(obj, str | bytes) else dict(enumerate(obj))
    if isinstance(obj, type):
        return {}
    slots = copyreg._slotnames(type(obj))  # type: ignore[attr-defined]
    return getattr(obj, "__dict__", {}) | {n: getattr(obj, n) for n in slots if hasattr(obj, n)}


def step_to(container: Any, key: Any) -> str:
    """How one of the `children` is written in a path, such as `.images` or `['ids']`."""
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return f".{container._fields[key]}"
    if not isinstance(container, Mapping | Sequence):
        return f".{key}"
    is_tensor = hasattr(key, "data_ptr")  # as in an optimizer's state
    return f"[tensor of shape {tuple(key.shape)}]" if is_tensor else f"[{key!r}]"


def reduce(obj: Any) -> Reduction | None:
    """Return the object's own reduction, or None if it has no parts, like a class or a lock."""
    kind: Any = type(obj)
    if isinstance(obj, _opaque_types()):
        return None
    if kind is types.MappingProxyType:
        return kind, (dict(obj),)
    if kind is types.MethodType:  # its own looks it up by name, which one bound by hand lacks
        return kind, (obj.__func__, obj.__self__)
    if isinstance(obj, MappingView):
        return _reduce_view(obj)
    try:
        reducer = copyreg.dispatch_table.get(kind)
        reduction = reducer(obj) if reducer else obj.__reduce_ex__(4)
    except Exception:
        if kind.__new__ is not object.__new__ or not hasattr(obj, "__dict__"):
            return None
        # It refuses to be pickled, but its attributes can still be reached.
        return object.__new__, (kind,), vars(obj), None, None, _set_attributes
    return None if isinstance(reduction, str) else reduction


def _reduce_view(view: Any) -> Reduction:
    """`keys()`, `values()` or `items()` of a mapping comes back as that view of a new dict."""
    if isinstance(view, ItemsView):
        return dict.items, (dict(view),)
    if isinstance(view, KeysView):
        return lambda keys: dict.fromkeys(keys).keys(), (list(view),)
    return dict.values, (dict(enumerate(view)),)


def _opaque_types() -> tuple[type, ...]:
    return _opaque_types_with(*map(sys.modules.get, _RANDOM_TYPES))


@cache
def _opaque_types_with(*modules: Any) -> tuple[type, ...]:
    """A module that nobody has imported is None here, and can have no instances yet."""
    pairs = zip(modules, _RANDOM_TYPES.values(), strict=True)
    return (*_OPAQUE, *(getattr(m, name) for m, names in pairs if m for name in names))


def _keys_of(mapping: Mapping[Any, Any]) -> Keys | None:
    """Return the keys to protect, which may be stored in a list too. None if all are plain."""
    try:
        if ATOMS.issuperset(map(type, mapping.keys())):
            return None
        values = {id(value): value for value in mapping.values()}
        return Keys({id(key): key for key in mapping if id(key) not in values}, values)
    except Exception:  # it cannot list them, as when its file has been closed
        return None


def _is_iterator(obj: Any) -> bool:
    return hasattr(type(obj), "__next__") and not isinstance(obj, _HARMLESS_ITERATORS)


def _set_attributes(obj: Any, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(obj).update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)
