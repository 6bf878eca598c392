"""Finds objects inside a dataset, and says where each is kept.

The walk only reads. It runs no property, `__getattr__`, `__iter__` or `__repr__` of the user's.
"""

import asyncio
import collections
import dis
import enum
import functools
import gc
import heapq
import itertools
import logging
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_MOST_OBJECTS = 20_000  # The walk ends after this many objects in a row that lead to nothing.
_MOST_ITEMS = 4096  # Of a long container, only this many items are looked at,
_MOST_ALIKE = 64  # and only this many of one type are entered.
_MOST_ITEMS_AFTER_A_FIND = 65_536

_PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, *np.sctypeDict.values()}
)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_ITERATORS: tuple[type, ...] = (
    map,
    filter,
    zip,
    enumerate,
    type(iter([])),
    type(iter(())),
    type(iter(int, 0)),
)
# These lead to the whole program, or hold only numbers.
_CLOSED = (
    types.ModuleType,
    types.FrameType,
    types.CodeType,
    types.TracebackType,
    logging.Filterer,
    threading.Thread,
    asyncio.AbstractEventLoop,
    enum.Enum,
    torch.Tensor,
)
# Code that names nothing of the dataset's. Objects of its classes are still entered.
_UNREAD = sys.stdlib_module_names | {
    *("torch", "torchvision", "numpy", "pinlane", "pandas", "scipy", "pyarrow", "PIL", "h5py"),
    *("datasets", "transformers"),
}
_MODULE_DICT = vars(types.ModuleType)["__dict__"]
_NOT_FOR_FETCHING = frozenset({"__init__", "__post_init__", "__new__", "__del__", "__repr__"})


class Link(enum.Enum):
    """How a holder keeps an object. The value is how that is written in a path."""

    ROOT = "{}"
    ATTRIBUTE = ".{}"
    """In `__dict__` or a slot. Also a partial's `func` and a bound method's `__self__`."""
    ITEM = "[{!r}]"
    """In a list, tuple, deque or dict, or in an array of objects at that flat index."""
    MEMBER = ".<item {}>"
    """In a set or an iterator, or under a key that is not plain. The key is its position."""
    CLOSURE = ".<closure {}>"
    LOCAL = ".<local {}>"
    """A variable of a suspended generator."""
    CLASS = ".<class {}>"
    """The class of an object, or a base of a class."""
    GLOBAL = "{!s}"
    """A module's variable that a function names. The key is the full dotted name."""


@dataclass(slots=True, eq=False)
class Find:
    """An object, and the way to it from the root."""

    value: Any
    parent: "Find | None"
    link: Link
    key: Any

    @property
    def holder(self) -> Any:
        """The object that keeps this one under `key`, or None for the root."""
        return None if self.parent is None else self.parent.value

    def chain(self) -> Iterator["Find"]:
        """Yield this find, then its parent, and so on up to the root."""
        step: Find | None = self
        while step is not None:
            yield step
            step = step.parent

    @property
    def path(self) -> str:
        """Such as `dataset.transform.transforms[2].R`, or `my_module.RNG` for a global."""
        parts = []
        for step in self.chain():
            if step.link is Link.CLASS:
                parts.append(f"{_module_name(step.value.__module__)}.{step.key}")
                break
            parts.append(step.link.value.format(step.key))
            if step.link is Link.GLOBAL:
                break
        return "".join(reversed(parts))

    @property
    def is_static(self) -> bool:
        """Whether it was reached through a class or a module, which copies of the root share."""
        return any(step.link in (Link.CLASS, Link.GLOBAL) for step in self.chain())


def walk(
    root: object,
    wanted: type | tuple[type, ...] | Callable[[Any], bool],
    *,
    name: str = "dataset",
    enter: Callable[[Find], bool] | None = None,
    repeats: bool = False,
) -> Iterator[Find]:
    """Yield the wanted objects that `root` holds, itself included, but no numbers or strings.

    The order is the same in every process. Objects with few siblings come first, so a large table
    of records cannot use up the walk before it reaches the transforms. A long container is only
    sampled, unless the sample holds something wanted: then 65,536 items are gone through.

    Args:
        root: Where to begin.
        wanted: The types to find, or a test of an object.
        name: What paths call the root.
        enter: Says whether to look inside an object. By default wanted ones are entered too.
        repeats: Yield an object once for each place that keeps it, not only for the first.
    """
    order = itertools.count()
    queue = [(1, next(order), Find(root, None, Link.ROOT, name))]
    seen: dict[int, Any] = {}  # Holding the objects keeps their ids from being reused.
    sampled: dict[Find, tuple[int, set[Any]]] = {}
    budget = _MOST_OBJECTS

    def add(children: list[Find], crowd: int) -> None:
        for child in children:
            if repeats or id(child.value) not in seen:
                heapq.heappush(queue, (crowd * (len(children) + 1), next(order), child))

    while queue and budget > 0:
        crowd, _, find = heapq.heappop(queue)
        value = find.value
        is_new = id(value) not in seen
        if not (is_new or repeats):
            continue
        seen[id(value)] = value
        budget -= is_new
        if issubclass(type(value), wanted) if isinstance(wanted, type | tuple) else wanted(value):
            yield find
            for step in find.chain() if is_new else ():
                if step in sampled:
                    its_crowd, taken = sampled.pop(step)
                    rest = _items(step, _MOST_ITEMS_AFTER_A_FIND)
                    add([c for c in rest if (c.link, c.key) not in taken], its_crowd)
            if is_new:
                budget = _MOST_OBJECTS
        if is_new and not issubclass(type(value), _CLOSED) and (enter is None or enter(find)):
            if length := _length(value):
                items = _sample(_items(find, _MOST_ITEMS))
                if length > _MOST_ALIKE:
                    sampled[find] = crowd, {(item.link, item.key) for item in items}
                add(items, crowd)
            add([c for c in parts_of(find) if type(c.value) not in _PLAIN], crowd)


def is_library_class(find: Find) -> bool:
    """Whether this is the class of an object, and comes from an installed package."""
    return find.link is Link.CLASS and is_installed(_package(find.value))


def attributes(value: object) -> dict[str, Any]:
    """Return what an object keeps in its `__dict__` and slots, without running its code."""
    found: dict[str, Any] = {}
    kind: type = type(value)
    if issubclass(kind, threading.local):
        found.update(threading.local.__getattribute__(value, "__dict__"))  # type: ignore[arg-type]
    for name, descriptor in _descriptors(kind):
        try:
            held = descriptor.__get__(value)
        except AttributeError:  # an empty slot
            continue
        found.update(held if name == "__dict__" else {name: held})
    return found


@functools.lru_cache(1024)
def _descriptors(kind: type) -> list[tuple[str, Any]]:
    """The built-in descriptors of a class's slots and `__dict__`."""
    found = {
        name: member
        for base in kind.__mro__
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
        or (type(member) is types.GetSetDescriptorType and name in ("__dict__", "__self__"))
    }
    hidden = ("__globals__", "__builtins__", "__closure__", "__weakref__", "__objclass__")
    return [(name, member) for name, member in found.items() if name not in hidden]


def _container_type(value: object) -> Any:
    """The built-in container that this is. Its methods are safe to call; a subclass's are not."""
    kind = type(value)
    return next(k for k in _CONTAINERS if issubclass(kind, k))


def _length(value: Any) -> int:
    if issubclass(type(value), np.ndarray):
        array = np.asarray(value)
        return int(array.size) if array.dtype == object else 0
    return int(_container_type(value).__len__(value)) if issubclass(type(value), _CONTAINERS) else 0


def _items(find: Find, limit: int) -> list[Find]:
    """The first items of a container, and the last of a sequence."""
    value = find.value
    if not (length := _length(value)):
        return []
    kind = np.ndarray if issubclass(type(value), np.ndarray) else _container_type(value)
    # Each copy is one call, so that another thread cannot change the container half way.
    pairs: Iterable[tuple[Any, Any]]
    if kind is dict:
        pairs = list(itertools.islice(dict.items(value), limit))
    else:
        source = np.asarray(value).flat if kind is np.ndarray else kind.__iter__(value)
        pairs = enumerate(list(itertools.islice(source, limit)))
        if length > limit and kind in (list, tuple):
            pairs = [*pairs, (length - 1, kind.__getitem__(value, -1))]
    has_keys = kind not in (set, frozenset)
    return [
        Find(item, find, Link.ITEM, key)
        if has_keys and type(key) in _PLAIN
        else Find(item, find, Link.MEMBER, place)
        for place, (key, item) in enumerate(pairs)
        if type(item) not in _PLAIN
    ]


def _sample(items: list[Find]) -> list[Find]:
    """Keep the first few items of each type, and the last item."""
    if len(items) <= _MOST_ALIKE:
        return items
    counts = collections.defaultdict[type, Iterator[int]](itertools.count)
    return [i for i in items[:-1] if next(counts[type(i.value)]) < _MOST_ALIKE] + items[-1:]


def parts_of(find: Find) -> Iterator[Find]:
    """Everything that an object holds, other than a container's items."""
    value = find.value
    kind = type(find.value)
    if kind in _CONTAINERS or kind is np.ndarray:
        return
    if issubclass(kind, type):
        yield from _parts_of_class(find)
        return
    for name, held in attributes(value).items():
        if type(held) not in _PLAIN:
            yield Find(held, find, Link.ATTRIBUTE, name)
    if kind is types.FunctionType:
        yield from _parts_of_function(find)
    elif kind is types.GeneratorType and value.gi_frame is not None:
        for name, held in dict(value.gi_frame.f_locals).items():
            yield Find(held, find, Link.LOCAL, name)
        # The generator's function, and the iterators of its loops, have no names.
        unnamed = (types.FunctionType, types.GeneratorType, *_ITERATORS)
        hidden = [held for held in gc.get_referents(value) if type(held) in unnamed]
        yield from (Find(held, find, Link.MEMBER, place) for place, held in enumerate(hidden))
    elif kind in _ITERATORS or kind.__module__ == "itertools":
        for place, held in enumerate(gc.get_referents(value)):
            yield Find(held, find, Link.MEMBER, place)
    elif _package(kind) not in _UNREAD:
        yield Find(kind, find, Link.CLASS, kind.__qualname__)


def _parts_of_class(find: Find) -> Iterator[Find]:
    if _package(find.value) in _UNREAD:
        return
    for name, held in list(vars(find.value).items()):
        is_internal = name.startswith("__") and type(held) is not types.FunctionType
        if not is_internal and name not in _NOT_FOR_FETCHING:
            yield Find(held, find, Link.ATTRIBUTE, name)
    for base in find.value.__bases__:
        yield Find(base, find, Link.CLASS, base.__qualname__)


def _parts_of_function(find: Find) -> Iterator[Find]:
    function = find.value
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield Find(cell.cell_contents, find, Link.CLOSURE, name)
        except ValueError:  # not assigned yet
            continue
    yield Find(function.__defaults__, find, Link.ATTRIBUTE, "__defaults__")
    yield Find(function.__kwdefaults__, find, Link.ATTRIBUTE, "__kwdefaults__")
    module = str(function.__globals__.get("__name__"))
    if (package := module.partition(".")[0]) in _UNREAD:
        return
    global_names, all_names = _names(code)
    scopes = [(module, function.__globals__, global_names)]
    for module, variables, names in scopes:
        for name in names:
            if (held := variables.get(name)) is None:  # most often a built-in
                continue
            if issubclass(type(held), types.ModuleType):  # as in `utils.RNG`
                inner = _MODULE_DICT.__get__(held)
                its_name = str(inner.get("__name__"))
                is_known = any(its_name == scope[0] for scope in scopes)
                if not is_known and its_name.partition(".")[0] not in _UNREAD:
                    scopes.append((its_name, inner, all_names))
                continue
            is_code = type(held) is types.FunctionType or issubclass(type(held), type)
            if is_code and is_installed(_package(held)) and not _is_followed(held, find, package):
                continue
            yield Find(held, find, Link.GLOBAL, f"{_module_name(module)}.{name}")


def _is_followed(code: Any, caller: Find, package: str) -> bool:
    """Inside an installed package, calls are followed one step, and only within that package."""
    return _package(code) == package and not any(s.link is Link.GLOBAL for s in caller.chain())


@functools.lru_cache(8192)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that code reads, and all the names that it uses. Nested functions count."""
    global_names = []
    all_names = list(code.co_names)
    load_global = dis.opmap["LOAD_GLOBAL"]
    high = 0  # `dis.get_instructions` would take twenty times as long.
    for operation, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if operation == load_global:
            global_names.append(code.co_names[(high | low) >> 1])
        high = (high | low) << 8 if operation == dis.EXTENDED_ARG else 0
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            global_names += _names(constant)[0]
            all_names += _names(constant)[1]
    return list(dict.fromkeys(global_names)), list(dict.fromkeys(all_names))


def _package(code: Any) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


@functools.lru_cache(1024)
def is_installed(package: str) -> bool:
    file = str(attributes(sys.modules.get(package)).get("__file__"))
    return package in _UNREAD or "site-packages" in file or "dist-packages" in file


def _module_name(name: str) -> str:
    return "__main__" if name == "__mp_main__" else name  # its name in a spawned worker
