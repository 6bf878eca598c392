"""The globals that a cached function reads, as plain data that goes into its key.

This runs for every call, so its cost is bounded and a large table is only sampled.
"""

import dis
import enum
import functools
import itertools
import logging
import random
import sys
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from pinlane.cache.keys import describe_code, digest
from pinlane.cache.values import as_array

_PLAIN = frozenset({type(None), bool, int, float, complex, range})
_MOST_OBJECTS = 64  # that are entered for one global
_MOST_ITEMS = 256  # Of a longer container or text, only
_SAMPLED_ITEMS = 16  # about this many items are read.
_MOST_ELEMENTS = 4096  # of an array
_PRIVATE_SETTINGS = ("_modules", "__wrapped__", "__func__")


class Surroundings:
    """What the globals of a function hold now, and those of the user's code that it calls."""

    def __init__(self, function: types.FunctionType) -> None:
        self.values: dict[str, str] = {}
        """Text that describes each global, by its full name."""
        self.constants: set[str] = set()
        """The names of those that are one number or string."""
        self.generators: list[Any] = []
        """The random generators that they hold."""
        self._home = _package(function.__module__)
        self._functions = [function]
        self._written: set[str] = set()
        self._names: tuple[str, ...] = ()  # all that the function being read uses
        self._budget = 0
        for each in self._functions:  # which grows as calls are found
            self._read_globals(each)
        for name in self._written:  # a count of calls, or a model that is loaded on first use
            self.values.pop(name, None)

    def _read_globals(self, function: types.FunctionType) -> None:
        read, written, self._names = names_in(function.__code__)
        variables = function.__globals__
        module = str(variables.get("__name__")).replace("__mp_main__", "__main__")
        self._written.update(f"{module}.{name}" for name in written)
        for name in read:
            if name in variables:
                value = variables[name]
                path = f"{module}.{name}"
                if isinstance(value, types.ModuleType):  # Each function names other parts of it.
                    path += f" in {function.__qualname__}"
                elif type(value) in _PLAIN or type(value) is str:
                    self.constants.add(path)
                if path not in self.values:
                    self._budget = _MOST_OBJECTS
                    self.values[path] = repr(self._describe(value))

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in (str, bytes):
            return value if len(value) <= _MOST_ELEMENTS else (len(value), _sample(value))
        if issubclass(kind, np.generic | np.dtype | PurePath | enum.Enum):
            return repr(value)
        if is_generator(value):
            self.generators.append(value)
        elif self._budget > 0 and not issubclass(kind, logging.Filterer):  # It leads to all others.
            self._budget -= 1
            return kind.__qualname__, self._contents(value)
        return kind.__qualname__

    def _contents(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, list | tuple):
            return len(value), list(map(self._describe, _sample(value)))
        if issubclass(kind, dict):
            return len(value), self._pairs(value)
        if kind in (set, frozenset):  # whose order differs between processes
            is_small = len(value) <= _MOST_ITEMS
            return sorted(map(repr, map(self._describe, list(value)))) if is_small else len(value)
        if (array := value if kind is np.ndarray else as_array(value)) is not None:
            return self._array(array)
        if kind is types.FunctionType or issubclass(kind, type | types.ModuleType):
            return self._code(value)
        if kind is functools.partial:
            return self._describe((value.func, value.args, value.keywords))
        if kind.__module__ == "torch" and kind.__name__ == "dtype":
            return repr(value)
        try:
            held = dict(object.__getattribute__(value, "__dict__"))
        except AttributeError:
            return None
        # Private attributes are mostly a library's own caches and handles.
        public = {k: v for k, v in held.items() if k[:1] != "_" or k in _PRIVATE_SETTINGS}
        return self._pairs(public), self._code(kind)

    def _pairs(self, mapping: dict[Any, Any]) -> list[Any]:
        count = _MOST_ITEMS if len(mapping) <= _MOST_ITEMS else _SAMPLED_ITEMS
        pairs = list(itertools.islice(dict.items(mapping), count))
        return [(self._describe(key), self._describe(item)) for key, item in pairs]

    def _array(self, array: np.ndarray[Any, Any]) -> Any:
        whole = array.size <= (_MOST_ITEMS if array.dtype.hasobject else _MOST_ELEMENTS)
        part = array.flat[:: 1 if whole else array.size // _SAMPLED_ITEMS + 1]
        values = self._describe(list(part)) if array.dtype.hasobject else digest(part.tobytes())
        return array.dtype.str, array.shape, values

    def _code(self, code: Any) -> Any:
        """Describe a function, class or module. That of an installed package counts by name."""
        is_module = isinstance(code, types.ModuleType)
        package = _package(code.__name__ if is_module else code.__module__)
        if package != self._home and _is_installed(package):
            return package, code.__name__
        if is_module:
            return self._pairs({n: vars(code)[n] for n in self._names if n in vars(code)})
        if isinstance(code, type):
            members = {k: v for k, v in vars(code).items() if k[:1] != "_" or k == "__call__"}
            return self._pairs(members), list(map(self._code, code.__bases__))
        if code not in self._functions:
            self._functions.append(code)
        held = (code.__defaults__, code.__kwdefaults__, vars(code).get("__wrapped__"))
        return _code_digest(code.__code__), [self._describe(part) for part in held if part]


def is_generator(value: Any) -> bool:
    torch = sys.modules.get("torch")
    kinds = (random.Random, np.random.Generator, np.random.RandomState)
    return issubclass(type(value), kinds) or (torch is not None and type(value) is torch.Generator)


@functools.lru_cache(1024)
def names_in(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """Return the globals that code reads, those that it assigns, and all the names that it uses."""
    uses = [
        (each.opname, each.argval) for each in _instructions(code) if each.opcode in dis.hasname
    ]
    kinds = ("LOAD_GLOBAL", "STORE_GLOBAL", "")
    return tuple(tuple(sorted({n for use, n in uses if use.startswith(kind)})) for kind in kinds)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


@functools.lru_cache(1024)
def _code_digest(code: types.CodeType) -> bytes:
    return digest(repr(describe_code(code)).encode())


def _sample(items: Any) -> Any:
    return items[:: 1 if len(items) <= _MOST_ITEMS else len(items) // _SAMPLED_ITEMS]


def _package(module: object) -> str:
    return str(module).replace("__mp_main__", "__main__").partition(".")[0]


@functools.lru_cache(1024)
def _is_installed(package: str) -> bool:
    file = str(getattr(sys.modules.get(package), "__file__", None))
    return package in {*sys.stdlib_module_names, "pinlane"} or "-packages" in file
