"""How each kind of object is copied for a thread: as a fork would, without running its code.

A recipe holds what the original held when the recipe was made.
"""

import collections
import copy as standard_copy
import functools
import io
import pickle
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from pinlane.loader.contents.per_thread import kinds, rules

MOST_PICKLED_BYTES = 64 << 20
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
REBUILT = (object, types.SimpleNamespace, list, set, collections.deque, *_DICTS)
"""The built-in classes whose instances `of_object` can copy."""


class Copier:
    """Makes one thread's copy. What has no recipe is shared, and aliases stay aliases."""

    def __init__(self, recipes: "dict[int, Recipe]") -> None:
        self._recipes = recipes
        self.made: dict[int, Any] = {}
        """Each copy, by the id of its original."""

    def __call__(self, value: Any) -> Any:
        key = id(value)
        if key not in self.made:
            if key not in self._recipes:
                return value
            self.made.setdefault(key, self._recipes[key](self))
        return self.made[key]


Recipe = Callable[[Copier], Any]


def of_object(value: Any, fields: dict[str, Recipe], forwarded: Collection[str]) -> Recipe:
    """For a container or an instance. The `forwarded` attributes stay the original's."""
    kind = (
        _subclass(value, forwarded) if forwarded or hasattr(type(value), "__del__") else type(value)
    )
    base: Any = kinds.builtin_base(type(value))
    members = {name: member for each in kind.__mro__[::-1] for name, member in vars(each).items()}
    slots = {n: m for n, m in members.items() if type(m) is types.MemberDescriptorType}
    constructors = (vars(each).get("__new__") for each in kind.__mro__)
    new = next(each for each in constructors if type(each) is types.BuiltinFunctionType)
    items: list[Any] = []
    if base in _DICTS:
        items = list(base.items(value))
    elif issubclass(base, kinds.CONTAINERS):
        items = kinds.items_of(value)
    is_own_dict = bool(kind.__dictoffset__) and object.__getattribute__(value, "__dict__") is value

    def make(copy: Copier) -> Any:
        twin = copy.made[id(value)] = new(kind)
        if base in _DICTS:
            for key, item in items:
                base.__setitem__(twin, key, copy(item))
        elif base is collections.deque:
            base.__init__(twin, map(copy, items), value.maxlen)
        elif items:
            base.__init__(twin, map(copy, items) if base is list else items)
        if is_own_dict:
            object.__setattr__(twin, "__dict__", twin)
        for name, field in fields.items():
            if name in slots:
                slots[name].__set__(twin, field(copy))
            else:
                dict.__setitem__(object.__getattribute__(twin, "__dict__"), name, field(copy))
        return twin

    return make


class _Forward:
    """An attribute of a copy that reads and writes the original's."""

    def __init__(self, original: object, name: str) -> None:
        self._name = name
        self._original: Callable[[], object]
        try:  # caches of classes would keep the dataset alive; the plan keeps it as long as needed
            self._original = weakref.ref(original)
        except TypeError:
            self._original = lambda: original

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else object.__getattribute__(self._original(), self._name)

    def __set__(self, instance: object, value: object) -> None:
        object.__setattr__(self._original(), self._name, value)

    def __delete__(self, instance: object) -> None:
        object.__delattr__(self._original(), self._name)


def _subclass(value: object, forwarded: Collection[str]) -> Any:
    kind: Any = type(value)
    return _derive(kind, {n: _Forward(value, n) for n in forwarded}) if forwarded else _quiet(kind)


@kinds.remembered
def _quiet(kind: Any) -> Any:
    return _derive(kind, {})


def _derive(kind: Any, members: dict[str, Any]) -> Any:
    """As in a forked worker, a copy's `__del__` never runs: it would close what is shared."""
    if hasattr(kind, "__del__"):
        members["__del__"] = staticmethod(int)
    members |= {"__slots__": (), "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return types.new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members))


def of_tuple(value: Any) -> Recipe:
    """For a tuple or a named tuple. It is shared unless one of its items is copied."""

    def make(copy: Copier) -> Any:
        items = [copy(item) for item in kinds.items_of(value)]
        is_same = list(map(id, items)) == list(map(id, kinds.items_of(value)))
        return value if is_same else tuple.__new__(type(value), items)

    return make


def of_function(value: types.FunctionType, cells: dict[int, Recipe]) -> Recipe:
    """For a function. `cells` fills each cell of its closure that is not shared, by its id."""

    def make(copy: Copier) -> Any:
        closure = value.__closure__ or ()
        new = [key for key in cells if key not in copy.made]
        copy.made |= {key: types.CellType() for key in new}
        own = tuple(copy.made[id(cell)] if id(cell) in cells else cell for cell in closure)
        twin = types.FunctionType(value.__code__, value.__globals__, value.__name__, None, own)
        copy.made[id(value)] = twin
        for key in new:
            copy.made[key].cell_contents = cells[key](copy)
        twin.__qualname__ = value.__qualname__
        twin.__defaults__ = copy(value.__defaults__)
        twin.__kwdefaults__ = copy(value.__kwdefaults__)
        vars(twin).update(vars(value))
        return twin

    return make


def of_lmdb(value: Any, environments: Iterable[Any]) -> Recipe | None:
    """For an LMDB transaction, if exactly one of these environments gives one that is alike.

    A transaction is for one thread at a time, and a process may open each environment only once.
    """

    def look(transaction: Any) -> tuple[Any, ...]:
        with transaction.cursor() as cursor:
            cursor.first()
            return transaction.id(), transaction.stat(), bytes(cursor.key()), type(cursor.key())

    if type(value).__name__ != "Transaction":
        return None
    wanted = look(value)
    begins = (functools.partial(e.begin, buffers=wanted[-1] is not bytes) for e in environments)
    alike = [begin for begin in begins if look(begin()) == wanted]
    return (lambda copy: alike[0]()) if len(alike) == 1 else None


def of_pickle(value: object) -> Recipe:
    """For an object that is written in C. Raises if it cannot be pickled, or is too large."""

    class Limited(io.BytesIO):
        """Stops a pickler as soon as it has written too much."""

        def write(self, data: Any) -> int:
            if self.tell() + memoryview(data).nbytes > MOST_PICKLED_BYTES:
                raise ValueError(f"it is larger than {MOST_PICKLED_BYTES >> 20} MiB")
            return super().write(data)

    pickle.dump(value, file := Limited(), pickle.HIGHEST_PROTOCOL)
    data = file.getvalue()
    return lambda copy: pickle.loads(data)


# With `functools.partial`, these are recipes too.


def split_cache(own: dict[Any, Any], shared: dict[Any, Any], copy: Copier) -> Any:
    return rules.SplitCache(copy(own), shared)


def same(value: Any, copy: Copier) -> Any:
    return value


def deep_copy(value: Any, copy: Copier) -> Any:
    return standard_copy.deepcopy(value)


def bytes_file(data: bytes, position: int, copy: Copier) -> io.BytesIO:
    file = io.BytesIO(data)  # it shares the bytes until it is written to
    file.seek(position)
    return file
