"""Noticing which item a dataset picks from a list, as in `self.generators[worker_id]`.

Each worker picks another item, and yet all must draw the same numbers for a sample. The items
cannot all get one seed, since another dataset uses them side by side. So during a fetch the list
is replaced by one that reports the first pick, and the picked item is seeded again.
"""

import functools
from collections.abc import Callable
from typing import Any

from pinlane.loader.contents.generators import is_generator
from pinlane.loader.contents.walk import Find, Link, attributes

_MOST_ITEMS = 1024  # The container is copied for each batch.


def is_choice(find: Find) -> bool:
    """Whether this is a plain container of like items under integer keys."""
    if type(find.value) not in (list, tuple, dict) or _variables(find) is None:
        return False
    if len(find.value) > _MOST_ITEMS:
        return False
    is_dict = type(find.value) is dict
    items = [i for i in (find.value.values() if is_dict else find.value) if i is not None]
    if is_dict and not all(type(key) is int for key in find.value):
        return False
    return len(set(map(type, items))) == 1 and (len(items) > 1 or is_generator(items[0]))


def watch(find: Find, on_pick: Callable[[object], None]) -> Callable[[], None]:
    """Have `on_pick` called with each item that is taken by key. Returns what undoes this."""
    original = _get(find)
    kind: Any = type(original)
    if kind not in (list, tuple, dict):
        return lambda: None
    watched = _watching(kind)(original)
    watched.on_pick = on_pick
    before = _identities(watched)
    _put(find, watched)

    def undo() -> None:
        if _identities(watched) != before:  # the dataset has changed it
            original.clear()
            (original.extend if kind is list else original.update)(watched)
        if _get(find) is watched:
            _put(find, original)

    return undo


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


@functools.cache
def _watching(kind: Any) -> Any:
    def reporting(method: Any) -> Any:
        def take(self: Any, *arguments: Any) -> Any:
            item = method(self, *arguments)
            self.on_pick(item)
            return item

        return take

    names = ("__getitem__", "get", "setdefault") if kind is dict else ("__getitem__",)
    methods = {name: reporting(getattr(kind, name)) for name in names}
    return type(
        kind.__name__, (kind,), methods | {"__reduce_ex__": lambda s, _: (kind, (kind(s),))}
    )


def _variables(find: Find) -> tuple[Any, str] | None:
    """The dict or object in which the container can be replaced, and its name there."""
    if find.link is Link.GLOBAL:
        name = find.key.rpartition(".")[2]
        return (find.holder.__globals__, name) if name in find.holder.__globals__ else None
    if find.link is Link.CLOSURE:
        place = find.holder.__code__.co_freevars.index(find.key)
        return find.holder.__closure__[place], "cell_contents"
    is_ours = find.link is Link.ATTRIBUTE and not find.key.startswith("__")
    return (
        (find.holder, find.key) if is_ours and type(find.holder) is not functools.partial else None
    )


def _get(find: Find) -> Any:
    holder, name = _variables(find) or ({}, "")
    if find.link is Link.CLOSURE:
        return getattr(holder, name)
    if issubclass(type(holder), type):
        return vars(holder).get(name)
    return (holder if type(holder) is dict else attributes(holder)).get(name)


def _put(find: Find, value: object) -> None:
    holder, name = _variables(find) or ({}, "")
    if type(holder) is dict:
        holder[name] = value
    elif issubclass(type(holder), type):
        type.__setattr__(holder, name, value)
    elif name in getattr(holder, "__dict__", ()):
        vars(holder)[name] = value
    else:
        object.__setattr__(holder, name, value)
