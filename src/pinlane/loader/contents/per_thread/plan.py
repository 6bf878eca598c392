"""Plans a thread's own copy of a dataset: what is copied, what is shared, and what is refused.

A dataset that is right in several worker processes must be right on several threads. So a thread
gets what a worker would get, except for large data and for what is made to be shared.
"""

import contextlib
import copy as standard_copy
import functools
import inspect
import io
import mmap
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pinlane.loader.contents import generators, open_files
from pinlane.loader.contents.per_thread import buffers, kinds, recipes, rules
from pinlane.loader.contents.per_thread.acts import Act
from pinlane.loader.contents.per_thread.recipes import Copier, Recipe
from pinlane.loader.contents.per_thread.rules import Verdict
from pinlane.loader.contents.per_thread.usage import Code, Uses
from pinlane.loader.contents.walk import attributes

_MOST_OBJECTS = 200_000
_MOST_WRITTEN_BYTES = 256 << 20
_FEW_ITEMS = 16
_MANY_RECORDS = 2000
_OPEN_LATE = "Open it on first use in __getitem__ and keep it on self, or use it only under a lock."
_KEEP_ON_SELF = "Give it an attribute of its own on self, or use it only under a lock."
_WRITES = Act.WRITE | Act.ITEM | Act.EDIT | Act.REMEMBER | Act.OWN_ITEM | Act.COUNT


class CannotShareError(ValueError):
    """Something in the dataset can be neither shared by threads nor copied for each."""

    def __init__(
        self, path: str, reason: str, remedy: str = _KEEP_ON_SELF, stream: object = None
    ) -> None:
        self.path = path
        self.stream = stream
        """The object, if it is refused for having a position."""
        super().__init__(
            f"With concurrency above 1, fetches would share {path}, which {reason}. {remedy} "
            "Or leave concurrency out and raise num_workers."
        )


class Plan:
    """Goes through an object once, and leaves a recipe for each part that a thread must own."""

    def __init__(self, code: Code, awaits: bool, is_shared: bool = False) -> None:
        """With `is_shared` no copy will be made, so whatever would need one is refused."""
        self.recipes: dict[int, Recipe] = {}
        self.seen: dict[int, Any] = {}
        self.own_cells: set[int] = set()
        self.probes: list[tuple[str, Callable[[], object]]] = []
        """The path of each shared thing that must not change, and what reads its state."""
        self.watched: list[tuple[str, Callable[[], Any]]] = []
        """The path of each shared name that fetches fill, and what reads its value."""
        self.fills: list[tuple[Any, str]] = []
        """Each object and attribute that is assigned on first use."""
        self.fills_in_place = False
        """Whether first use also changes copied objects, and so does more than `fills` says."""
        self.has_files = False
        self._code = code
        self._awaits = awaits
        self._is_shared = is_shared
        self._buffers: dict[int, buffers.Buffer] = {}
        self._environments: dict[int, Any] = {}
        self._lengths: set[int] = set()

    def add(self, value: Any, path: str) -> None:
        """Plan for this object and all that it holds. Raises CannotShareError."""
        try:
            self._visit(value, path, Act.NONE)
        except RecursionError:
            raise CannotShareError(path, "is nested too deeply to be copied", "") from None
        for span in buffers.spans(list(self._buffers.values())):
            self._plan_span(span)
        self._buffers.clear()

    def _visit(self, value: Any, path: str, acts: Act) -> None:
        """`acts` is what the code does to the object through the name that led here."""
        kind = type(value)
        if id(value) in self._buffers and acts & _WRITES:
            self._buffers[id(value)].is_written = True
        if kinds.is_named(kind, kinds.LMDB_ENVIRONMENT):
            self._environments[id(value)] = value
        if id(value) in self.seen or kinds.is_for_sharing(value) or generators.is_global(value):
            return
        self.seen[id(value)] = value
        if len(self.seen) > _MOST_OBJECTS:
            reason = f"comes after {_MOST_OBJECTS:,} other objects that each thread would copy"
            raise CannotShareError(path, reason, "Keep records as plain data.")
        recipe: Recipe | None = None
        if kinds.has_position(value):
            self.has_files = True
            recipe = (
                None if self._is_shared else recipes.of_lmdb(value, self._environments.values())
            )
            if recipe is None:
                raise CannotShareError(path, _with_position(value), self._remedy(), value)
        elif kind is rules.SplitCache:
            self._visit(value.maps[0], path, Act.NONE)
            recipe = functools.partial(recipes.split_cache, *value.maps)
        elif generators.is_generator(value):
            recipe = functools.partial(recipes.deep_copy, standard_copy.deepcopy(value))
        elif issubclass(kind, np.ndarray) and value.dtype == object:
            recipe = self._object_array(value, path)
        elif issubclass(kind, buffers.KINDS):
            self._buffer(value, path, acts)
        elif issubclass(kind, mmap.mmap):
            self.probes.append((f"the position of {path}", lambda: value.closed or value.tell()))
        elif issubclass(kind, (io.BytesIO, *open_files.BUILTIN)):
            recipe = self._file(value, path)
        elif issubclass(kind, kinds.CALLABLES) or "cython_function" in kind.__name__:
            recipe = self._callable(value, path)
        elif kinds.is_loaded_image(value):
            if acts & _WRITES:
                recipe = functools.partial(recipes.deep_copy, value)
        elif kinds.builtin_base(kind) in (*recipes.REBUILT, tuple, frozenset):
            recipe = self._object(value, path, acts)
        elif not issubclass(kind, tuple):  # such as torch.Size
            recipe = self._opaque(value, path)
        if recipe is not None:
            self.recipes[id(value)] = recipe

    def _remedy(self) -> str:
        return _KEEP_ON_SELF if self._is_shared else _OPEN_LATE

    def _buffer(self, value: Any, path: str, acts: Act) -> None:
        if (buffer := buffers.Buffer.of(value, path)) is not None:
            buffer.is_table = rules.is_table(value, self._lengths) and Act.PASS not in acts
            buffer.is_written = bool(acts & _WRITES)
            self._buffers[id(value)] = buffer

    def _plan_span(self, span: buffers.Span) -> None:
        if self._is_shared or not span.is_copied():
            watched = (buffer for buffer in span.buffers if not buffer.is_table)
            self.probes += [(buffer.path, buffer.probe()) for buffer in watched]
            return
        if span.end - span.start > _MOST_WRITTEN_BYTES:
            reason = "they write to, and which is too large to copy for each"
            raise CannotShareError(span.buffers[0].path, reason, "Write to a new array instead.")
        data = span.snapshot()

        def make(value: Any, copy: Copier) -> Any:
            copy.made |= {id(original): twin for original, twin in span.views_of(data)}
            return copy.made[id(value)]

        self.recipes |= {id(b.value): functools.partial(make, b.value) for b in span.buffers}

    def _file(self, file: Any, path: str) -> Recipe | None:
        if file.closed or not file.readable():  # workers share a log too
            return None
        self.has_files = True
        with contextlib.suppress(OSError):
            if not self._is_shared and type(file) is io.BytesIO:
                return functools.partial(recipes.bytes_file, file.getvalue(), file.tell())
            if not self._is_shared and open_files.can_reopen(file):
                if file.writable():
                    file.flush()
                return functools.partial(_reopen, file, file.tell(), path)
        raise CannotShareError(path, _with_position(file), self._remedy(), file)

    def _opaque(self, value: Any, path: str) -> Recipe | None:
        if self._is_shared:  # nothing is known of it, and it may well be made for sharing
            return None
        try:
            return recipes.of_pickle(value)
        except Exception as error:
            reason = f"is a {type(value).__name__} that cannot be copied for each ({error})"
            raise CannotShareError(path, reason, _OPEN_LATE) from None

    def _callable(self, value: Any, path: str) -> Recipe | None:
        if isinstance(value, types.FunctionType):
            return self._function(value, path)
        if isinstance(value, kinds.CACHED_FUNCTION):
            self._visit(inner := value.__wrapped__, path, Act.NONE)
            self.watched += [(path, lambda: value)] if self._is_shared else []
            return lambda copy: functools.lru_cache(**value.cache_parameters())(copy(inner))
        if isinstance(value, functools.partial):
            parts = {"func": value.func, "args": value.args, "keywords": value.keywords}
            for name, part in parts.items():
                self._visit(part, f"{path}.{name}", Act.NONE)
            return lambda c: functools.partial(
                c(value.func), *c(parts["args"]), **c(parts["keywords"])
            )
        owner = getattr(value, "__self__", None)
        self._code.named.add(getattr(value, "__name__", ""))
        self._visit(owner, f"{path}.__self__", Act.NONE)
        if isinstance(value, types.MethodType):
            return lambda copy: types.MethodType(value.__func__, copy(owner))
        return lambda copy: value if copy(owner) is owner else getattr(copy(owner), value.__name__)

    def _function(self, function: types.FunctionType, path: str) -> Recipe | None:
        is_library = kinds.is_library(function)
        self._code.read_function(function)
        cells: dict[int, Recipe] = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                held = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            if is_library and not callable(held):  # a decorator's own affairs
                continue
            read = functools.partial(getattr, cell, "cell_contents")
            uses = self._code.of_cell(cell, name)
            self.own_cells.add(id(cell))
            if (field := self._field(held, f"{path}.<closure {name}>", uses, read)) is not None:
                cells[id(cell)] = field
        defaults = () if is_library else ("__defaults__", "__kwdefaults__")
        for name in defaults:
            self._visit(getattr(function, name), f"{path}.{name}", Act.NONE)
        is_plain = not cells and not any(getattr(function, name) for name in defaults)
        return None if is_plain else recipes.of_function(function, cells)

    def _object(self, value: Any, path: str, acts: Act) -> Recipe | None:
        kind = type(value)
        if kinds.is_stream(value) or (self._is_shared and kinds.keeps_its_draws(value)):
            reason = (
                _with_position(value) if kinds.is_stream(value) else "keeps each call's settings"
            )
            raise CannotShareError(path, reason, self._remedy(), value)
        if self._is_shared and kinds.is_named(kind, ("zipfile.ZipFile",)):  # it reads under a lock
            return None
        if issubclass(kind, torch.utils.data.Dataset) or (
            len(self.seen) == 1 and not self._is_shared
        ):
            with contextlib.suppress(Exception):
                self._lengths.add(len(value))
        if issubclass(kind, kinds.CONTAINERS) and not self._items(value, path, acts):
            return None
        if issubclass(kind, tuple | frozenset):
            return recipes.of_tuple(value) if issubclass(kind, tuple) else None
        all_uses = self._code.of_object(value)
        held = {} if kind in kinds.CONTAINERS else attributes(value)
        if (
            not (held or callable(value) or kind in kinds.CONTAINERS or hasattr(kind, "__len__"))
            and not all_uses
        ):
            return None  # a marker, which may be compared by identity
        fields: dict[str, Recipe] = {}
        forwarded = []
        for name in held | all_uses:
            uses = self._with_other_uses(name, all_uses.get(name, Uses()))
            read = functools.partial(_attribute, value, name)
            count = len(self.seen)
            try:
                start = held.get(name, 0 if _class_has_number(kind, name) else None)
                field = self._field(start, f"{path}.{name}", uses, read)
            except CannotShareError:
                if uses.all or "*" in all_uses or not self._code.has_read_all_of(kind):
                    raise
                field = None  # no fetch touches it
                for key in list(self.seen)[count:]:  # another way to these must be judged anew
                    del self.seen[key]
            if field is None and uses.all & rules.REBINDS:
                forwarded.append(name)
            elif name in held:
                fields[name] = field or functools.partial(recipes.same, held[name])
            if field is not None and Act.FILL in uses.all:
                self.fills.append((value, name))
        return recipes.of_object(value, fields, forwarded)

    def _with_other_uses(self, name: str, uses: Uses) -> Uses:
        """Add what other objects' code may do with an attribute of this name."""
        free = uses.free | (Act.READ if name in self._code.named else Act.NONE)
        return Uses(uses.locked, free | (Act.WRITE if name in self._code.written else Act.NONE))

    def _field(self, value: Any, path: str, uses: Uses, read: Callable[[], Any]) -> Recipe | None:
        """Return what makes the value of an attribute or variable, or None if it is shared."""
        if Act.SEEK in uses.free and value is not None:
            raise CannotShareError(path, "is a descriptor with one position", self._remedy())
        if self._awaits and type(value) is threading.local and Act.WRITE in uses.free:
            raise CannotShareError(path, "is the same for all tasks", "Use a plain attribute.")
        # Tasks do not wait for a first sample, so they share what is made on first use, such as a
        # session. Not if that may be a file.
        shares_fills = self._awaits and not self._code.keeps_a_file
        verdict = Verdict.COPY
        if uses.all:
            verdict = rules.verdict(uses, value, self._lengths, shares_fills)
        if verdict is Verdict.SHARE:
            return None
        if verdict is Verdict.WATCH or self._is_shared:
            if verdict is Verdict.COPY:
                rules_apply = kinds.is_constant(value) or not kinds.is_for_sharing(value)
                if rules_apply and uses.free & rules.SCRATCH and uses.all & rules.READS:
                    raise CannotShareError(path, "each of them changes and then reads")
                self._visit(value, path, Act.NONE)
            if uses.all and type(value) is not types.FunctionType:
                self.watched.append((path, read))
            return None
        if verdict is Verdict.CACHE:
            return lambda copy: rules.SplitCache({}, value)
        self._visit(value, path, uses.all)
        if Act.WHILE_FILLING in uses.all and not kinds.is_for_sharing(value):
            is_passive = isinstance(value, kinds.CALLABLES) or type(value) in kinds.CONTAINERS
            self.fills_in_place |= bool(uses.all & (_WRITES | Act.PEEK)) or not is_passive
        return lambda copy: copy(value)

    def add_variable(self, path: str, uses: Uses, read: Callable[[], Any]) -> None:
        """For a plan of what is shared: add a global, or the like."""
        self._field(read(), path, uses, read)
        self.add(None, path)

    def _items(self, container: Any, path: str, acts: Act) -> bool:
        """Plan for a container's items. Returns whether the container itself is copied."""
        is_written = bool(acts & (Act.WRITE | Act.ITEM))
        length = kinds.length_of(container)
        if length > _FEW_ITEMS ** (1 + is_written) and self._is_large_data(container):
            if acts & (_WRITES & ~(Act.ITEM | Act.OWN_ITEM)):
                return True
            if type(container) is list and length not in self._lengths:
                self.probes.append((path, lambda: (len(container), *map(id, container[:16]))))
            return False
        keys = list(dict.keys(container)) if isinstance(container, dict) else range(length)
        for key, item in zip(keys, kinds.items_of(container), strict=False):
            if not kinds.is_constant(item):
                written = is_written and not rules.is_table(item, self._lengths)
                shown = repr(key) if kinds.is_constant(key) else "..."
                self._visit(item, f"{path}[{shown}]", Act.WRITE if written else Act.NONE)
        return True

    def _is_large_data(self, container: Any) -> bool:
        """A record that belongs to one sample may fill itself in. Any other must not change."""
        is_by_sample = rules.is_table(container, self._lengths) and len(container) > _MANY_RECORDS
        allowed = Act.FILL | Act.COUNT if is_by_sample else Act.NONE

        def is_passive(record: object) -> bool:
            uses = self._code.of_object(record).values()
            return not any(each.free & rules.CHANGES & ~allowed for each in uses)

        size = kinds.data_bytes(container, is_passive=is_passive)
        return size is not None and size > buffers.MOST_BYTES

    def _object_array(self, array: Any, path: str) -> Recipe | None:
        if self._is_large_data(array):
            return None
        for place, item in enumerate(array.flat):
            self._visit(item, f"{path}[{place}]", Act.NONE)
        return lambda copy: np.frompyfunc(copy, 1, 1)(array, out=array.copy())


def _with_position(value: object) -> str:
    return f"is an open {type(value).__name__} with one position"


def _class_has_number(kind: type, name: str) -> bool:
    return type(inspect.getattr_static(kind, name, None)) in (int, float)


def _attribute(value: object, name: str) -> Any:
    return attributes(value).get(name)


def _reopen(file: Any, position: int, path: str, copy: Copier) -> Any:
    try:
        return open_files.reopen(file, position)
    except (OSError, ValueError) as error:
        refusal = CannotShareError(path, f"could not be opened again ({error})", _OPEN_LATE)
        raise ValueError(*refusal.args) from error
