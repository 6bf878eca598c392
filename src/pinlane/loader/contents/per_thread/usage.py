"""Reads the source of a dataset's own code, to learn what a fetch does with each name.

The answers only decide between copying and sharing. Code that has no source, or belongs to an
installed package, gives no answers, and what it uses is then copied.
"""

import ast
import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from torch.utils.data import Dataset

from pinlane.loader.contents.per_thread import kinds
from pinlane.loader.contents.per_thread.acts import Act, Source, assigned_name, source_of
from pinlane.loader.contents.walk import attributes

# The methods that are called without being named.
_IMPLIED = ("getitem", "getitems", "call", "len", "iter", "next", "contains", "getattr", "enter")


@dataclass
class Uses:
    """What the code does with one name, while it holds a lock and while it does not."""

    locked: Act = Act.NONE
    free: Act = Act.NONE

    @property
    def all(self) -> Act:
        return self.locked | self.free


class Variable(NamedTuple):
    """A global, a class attribute, or a variable of a closure."""

    holder: Any
    """A class, a closure's cell, or a module's dict."""
    name: str
    path: str

    def get(self) -> Any:
        """Return its value now, or None."""
        if isinstance(self.holder, types.CellType):
            with contextlib.suppress(ValueError):
                return self.holder.cell_contents
            return None
        if isinstance(self.holder, type):
            return inspect.getattr_static(self.holder, self.name, None)
        return self.holder.get(self.name)


class _Context(NamedTuple):
    """What encloses a line, also in the functions that called it."""

    locked: bool = False
    tested: frozenset[str] = frozenset()
    """The names in a test such as `if self.file is None`."""


class Code:
    """What is known of all the functions that have been read for one dataset."""

    def __init__(self) -> None:
        self.named: set[str] = set()
        """Attributes that are used on something other than `self`."""
        self.written: set[str] = set()
        """Those of them whose contents are written."""
        self.keeps_a_file = False
        """Whether some line is like `self.file = open(path)`."""
        self.variables: dict[tuple[int, str], tuple[Variable, Uses]] = {}
        self._seen: set[object] = set()
        self._classes: dict[object, dict[str, Uses]] = {}

    def of_object(self, value: object) -> dict[str, Uses]:
        """Read the methods that a fetch may call. Returns the uses of the object's attributes."""
        kind = type(value)
        if all(map(kinds.is_library, kind.__mro__)):
            return {}
        locks = frozenset(name for name, held in attributes(value).items() if kinds.is_lock(held))
        entries = {f"__{name}__" for name in _IMPLIED} | self.named.intersection(dir(kind))
        key = kind, locks, frozenset(entries)
        if key not in self._classes:
            reading = _Reading(self, kind, locks)
            for name in sorted(entries):
                reading.method(name, _Context())
            self._classes[key] = reading.finish()
        return self._classes[key]

    def has_read_all_of(self, kind: type) -> bool:
        """Whether no method of this class is a library's or lacks its source."""
        bases = [base for base in kind.__mro__ if base not in (object, Dataset, Generic)]
        members = (member for base in bases for member in vars(base).values())
        functions = (member for member in members if isinstance(member, types.FunctionType))
        return not any(map(kinds.is_library, bases)) and all(
            source_of(f.__code__) for f in functions
        )

    def read_function(self, function: types.FunctionType) -> None:
        """Read a function that the dataset holds, and add its variables."""
        if function not in self._seen:
            self._seen.add(function)
            reading = _Reading(self, object, frozenset())
            reading.function(function, _Context(), is_method=False)
            reading.finish()

    def of_cell(self, cell: types.CellType, name: str) -> Uses:
        """Return the uses of a closure's variable."""
        return self.variables.get((id(cell), name), (None, Uses()))[1]

    def uses_of(self, variable: Variable) -> Uses:
        return self.variables.setdefault((id(variable.holder), variable.name), (variable, Uses()))[
            1
        ]


class _Reading:
    """Follows the calls from some methods of one class, or from one function."""

    def __init__(self, code: Code, kind: type, locks: frozenset[str]) -> None:
        self._code = code
        self._kind = kind
        self._locks = locks
        self._attributes = collections.defaultdict[str, Uses](Uses)
        self._seen: set[object] = set()
        self._found: list[tuple[str, Uses, Act, _Context]] = []

    def finish(self) -> dict[str, Uses]:
        """An `if` that assigns what it tests runs once, so all that it assigns is a FILL."""
        filled = {
            n for n, _, act, context in self._found if act is Act.STORE and n in context.tested
        }
        asked = {name for name, _, act, _ in self._found if act is Act.ASK}
        for name, uses, act, context in self._found:
            if act is Act.REMEMBER and name not in asked:
                act = Act.EDIT
            if context.tested & filled:
                act = Act.FILL if act is Act.STORE else act | Act.WHILE_FILLING
            if context.locked:
                uses.locked |= act
            else:
                uses.free |= act
        return dict(self._attributes)

    def method(self, name: str, context: _Context, inherited_too: bool = False) -> None:
        """Read a method or a property, and the versions that it overrides if it may call them."""
        for member in (vars(base)[name] for base in self._kind.__mro__ if name in vars(base)):
            if isinstance(member, functools.cached_property):
                self._found.append((name, self._attributes[name], Act.FILL, context))
                member = member.func
            parts = (member.fget, member.fset) if isinstance(member, property) else (member,)
            for part in parts:
                is_method = not isinstance(part, staticmethod)
                self.function(part, context, is_method, isinstance(part, classmethod))
            is_last = (
                isinstance(member, types.FunctionType) and name not in member.__code__.co_names
            )
            if is_last and not inherited_too:
                return

    def function(
        self, function: Any, outer: _Context, is_method: bool, of_class: bool = False
    ) -> None:
        if not isinstance(function, kinds.WRAPPERS):
            return
        self.function(getattr(function, "__wrapped__", None), outer, is_method, of_class)
        if not isinstance(function, types.FunctionType) or (function, outer) in self._seen:
            return
        self._seen.add((function, outer))
        if kinds.is_library(function) or (source := source_of(function.__code__)) is None:
            return
        this = source.parameters[0] if is_method and source.parameters else None
        self._code.keeps_a_file |= source.keeps_a_file
        self._code.named |= source.attributes_not_of(this)
        for node in source.names:
            if node.id == this:
                self._on_self(function, source, node, outer, of_class)
            elif node.id == "super" and isinstance(up := source.above(node, 2), ast.Attribute):
                self.method(up.attr, self._context(function, source, node, outer), True)
            elif not source.is_local(node.id) and not source.asks_for_its_thread:
                self._on_variable(function, source, node, outer)

    def _on_self(
        self, function: Any, source: Source, node: ast.AST, outer: _Context, of_class: bool
    ) -> None:
        up = source.above(node)
        if (
            getattr(getattr(up, "func", None), "id", "") == "type"
            or getattr(up, "attr", "") == "__class__"
        ):
            of_class = True
            up = source.above(up)
        if not isinstance(up, ast.Attribute):
            if ast.unparse(getattr(up, "func", up)) != "hasattr":
                self._attributes["*"].free |= Act.READ  # anything may be done with the object
            return
        name = up.attr
        if name.startswith("__") and not name.endswith("__"):
            name = f"_{function.__qualname__.split('.')[-2].lstrip('_')}{name}"
        self.method(name, self._context(function, source, up, outer))
        member = inspect.getattr_static(self._kind, name, None)
        found = list(self._acts(function, source, up, outer))
        if not of_class:
            self._found += [(name, self._attributes[name], *each) for each in found]
            found = [each for each in found if not each[0] & (Act.STORE | Act.FILL)]
        is_cached_function = isinstance(member, staticmethod)
        if of_class or is_cached_function or not (member is None or hasattr(member, "__get__")):
            variable = Variable(self._kind, name, f"{self._kind.__name__}.{name}")
            self._found += [(name, self._code.uses_of(variable), *each) for each in found]

    def _on_variable(self, function: Any, source: Source, node: Any, outer: _Context) -> None:
        variable = _variable(function, node.id)
        value = variable.get()
        # In `utils.FILE` and `Dataset.file`, the variable is the attribute.
        while isinstance(value, types.ModuleType | type):
            up = source.above(node)
            if kinds.is_library(value) or not isinstance(up, ast.Attribute):
                return
            holder = value if isinstance(value, type) else vars(value)
            variable = Variable(holder, up.attr, f"{value.__name__}.{up.attr}")
            value = variable.get()
            node = up
        if isinstance(value, classmethod) and variable.holder is not self._kind:
            reading = _Reading(self._code, variable.holder, frozenset())
            reading._seen = self._seen
            reading.method(variable.name, self._context(function, source, node, outer))
            reading.finish()
        else:
            of_class = isinstance(value, classmethod)
            self.function(value, self._context(function, source, node, outer), of_class, of_class)
        uses = self._code.uses_of(variable)
        self._found += [
            (variable.name, uses, *each) for each in self._acts(function, source, node, outer)
        ]

    def _acts(
        self, function: Any, source: Source, node: ast.AST, outer: _Context
    ) -> Iterator[tuple[Act, _Context]]:
        for act, place, last_attribute in source.acts(node):
            context = self._context(function, source, place, outer)
            if act is Act.WRITE and assigned_name(place) in context.tested:
                act = Act.PEEK | Act.WHILE_FILLING  # as in `if x.file is None: x.file = ...`
            elif act is Act.WRITE and last_attribute:
                self._code.written.add(last_attribute)
            if isinstance(source.above(place), ast.Return | ast.Yield):
                context = context._replace(locked=outer.locked)  # it outlives this function's lock
            yield act, context

    def _context(self, function: Any, source: Source, node: ast.AST, outer: _Context) -> _Context:
        locked = outer.locked or self._has_lock(function, source.held_at(node))
        return _Context(locked, outer.tested | source.tested_at(node))

    def _has_lock(self, function: Any, held: Iterable[ast.expr]) -> bool:
        for node in held:
            name = getattr(node, "attr", None) or getattr(node, "id", "")
            if name in self._locks or name.lower().rpartition("_")[2] in ("lock", "mutex"):
                return True
            if isinstance(node, ast.Name) and kinds.is_lock(_variable(function, name).get()):
                return True
        return False


def _variable(function: types.FunctionType, name: str) -> Variable:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name in cells:
        return Variable(cells[name], name, f"{function.__qualname__}.<closure {name}>")
    return Variable(function.__globals__, name, f"{function.__globals__.get('__name__')}.{name}")
