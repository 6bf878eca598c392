"""`@pinlane.cached`: keeping the results of a function that depends only on its arguments."""

import functools
import inspect
import os
import pickle
import random
import sys
import time
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from pinlane.cache import values
from pinlane.cache.access import MISSING, CacheAccess, current
from pinlane.cache.keys import Arguments, UnkeyableError, describe_code, digest
from pinlane.cache.surroundings import Surroundings, is_generator, names_in

F = TypeVar("F", bound=Callable[..., Any])

_SECOND_NS = 10**9
_CLOCK_TICK_NS = 20 * 10**6  # file times advance in steps of up to 10 ms


def cached(function: F) -> F:
    """Mark a function whose result depends only on its arguments.

    While a loader with `cache=` is fetching, its results are kept and shared by all workers.
    Anywhere else it is only called. Each caller gets a result of its own, which it may edit.
    It runs again after a change to a file that an argument names, or to a global that it reads.

    Args:
        function: A plain or `async` function. Its arguments may be numbers, strings, bytes,
            paths, arrays and CPU tensors, or tuples, lists, dicts and frozen dataclasses of
            those. Its result must be picklable. Keep random augmentation outside it.

    Raises:
        TypeError: For a method, a closure or a generator. During a fetch, also for an argument
            of another kind, or a result that cannot be pickled.

    Example:
        >>> @cached
        ... def tokens(text):
        ...     return [ord(letter) for letter in text]
        >>> tokens("hi")
        [104, 105]
    """
    # The wrappers refer to nothing global, since cloudpickle may send them to a worker by value.
    keeper = _Keeper(function)

    def call(*given: Any, **named: Any) -> Any:
        return keeper.call(given, named)

    async def call_async(*given: Any, **named: Any) -> Any:
        return await keeper.call_async(given, named)

    wrapper = call_async if inspect.iscoroutinefunction(function) else call
    return cast(F, functools.wraps(function)(wrapper))


def is_cached(function: types.FunctionType) -> bool:
    """Whether `cached` returned this function."""
    return function.__code__.co_qualname.startswith("cached.<locals>.call")


def _why_refused(function: Any) -> str | None:
    pass_in = "Write a function at the top of a module, and pass it"
    if not isinstance(function, types.FunctionType | types.MethodType):
        return f"it is a {type(function).__name__}. {pass_in} all that the result depends on."
    code = function.__code__
    if inspect.ismethod(function) or code.co_varnames[: code.co_argcount][:1] in (
        ("self",),
        ("cls",),
    ):
        return f"a method's result may depend on its object. {pass_in} the attributes it needs."
    if code.co_freevars:
        if hasattr(function, "__wrapped__"):
            return "another decorator has wrapped it. Put @cached directly above the `def`."
        return f"it is a closure over {', '.join(code.co_freevars)}. {pass_in} those values."
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return "a generator cannot be kept. Return a list."
    if "sample_seed" in code.co_names:
        return "sample_seed() differs in every epoch. Move the random steps out of it."
    return None


class _Call(NamedTuple):
    """All that one call's result may depend on."""

    arguments: str
    changed_ns: int
    """When the newest file that the arguments name was changed."""
    surroundings: Surroundings


class _Keeper:
    """Calls one function through the cache."""

    def __init__(self, function: Any) -> None:
        self.name = getattr(function, "__qualname__", type(function).__name__)
        if (reason := _why_refused(function)) is not None:
            raise TypeError(f"pinlane.cached cannot keep the results of {self.name}: {reason}")
        self._function = function
        self._signature = inspect.signature(function, follow_wrapped=False)
        code = function.__code__
        # Not the code's own file name, which cloudpickle changes, nor `__main__`, which spawn does.
        home = function.__globals__.get("__file__") or function.__module__ or ""
        self._identity = repr((os.path.normpath(home), self.name, describe_code(code))).encode()
        read, written, _ = names_in(code)
        self._globals = [name for name in read if name not in written]
        self.own_state: set[str] = set()
        """The globals that a call has changed, such as a log of calls. Keys leave them out."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Keeper, (self._function,)

    def call(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if (access := current()) is None:
            return self._function(*given, **named)
        inputs = self.inputs(given, named)
        if (result := access.get(self.key(inputs))) is MISSING:
            miss = _Miss(self, access, inputs)
            result = self._function(*given, **named)
            miss.keep(result, given, named)
        return result

    async def call_async(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if (access := current()) is None:
            return await self._function(*given, **named)
        inputs = self.inputs(given, named)
        if (result := access.get(self.key(inputs))) is MISSING:
            miss = _Miss(self, access, inputs)
            result = await self._function(*given, **named)
            miss.keep(result, given, named)
        return result

    def key(self, inputs: _Call) -> bytes:
        values = inputs.surroundings.values
        settings = [item for item in values.items() if item[0] not in self.own_state]
        return digest(self._identity, repr((inputs.arguments, settings)).encode())

    def inputs(self, given: tuple[Any, ...], named: dict[str, Any]) -> _Call:
        try:
            bound = self._signature.bind(*given, **named)
        except TypeError as error:
            raise TypeError(f"{self.name}() {error}") from None
        bound.apply_defaults()
        arguments = Arguments()
        described = []
        for name, value in bound.arguments.items():
            try:
                described.append((name, arguments.describe(value)))
            except UnkeyableError as error:
                message = f"The argument {name!r} of the cached function {self.name} {error}"
                raise TypeError(message) from None
        module = self._function.__globals__
        if drawn := [name for name in self._globals if is_generator(module.get(name))]:
            raise TypeError(
                f"The cached function {self.name} uses the random generator {drawn[0]}, so its "
                "result does not depend only on its arguments. Move the random steps out of it."
            )
        # A setting such as SIZE = 224 may be changed between two loaders, or in a notebook.
        return _Call(repr(described), arguments.changed_ns, Surroundings(self._function))


class _Miss:
    """Watches one call of the function, and keeps its result only if another call would match."""

    def __init__(self, keeper: _Keeper, access: CacheAccess, inputs: _Call) -> None:
        self._keeper = keeper
        self._access = access
        self._inputs = inputs
        self._may_keep = access.store.has_room(0) and _wait_until_settled(inputs.changed_ns)
        # Beside other fetches, a draw from a global generator may be anybody's.
        self._watches_draws = self._may_keep and not access.concurrent
        self._generators = _generator_states(inputs) if self._watches_draws else None

    def keep(self, result: Any, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        name = self._keeper.name
        if not self._may_keep:
            return
        if self._watches_draws and _generator_states(self._inputs) != self._generators:
            self._access.warn(
                f"Results of {name} are not cached, because random numbers were drawn while it "
                "ran. Move the random steps out of it."
            )
            return
        try:
            parts = values.pack(result)
        except Exception as error:
            raise TypeError(
                f"The result of the cached function {name} cannot be pickled ({error}). "
                "Return its data, such as arrays or bytes."
            ) from error
        before = self._inputs
        after = self._keeper.inputs(given, named)
        changed = before.surroundings.values.items() ^ after.surroundings.values.items()
        self._keeper.own_state |= {name for name, _ in changed} - before.surroundings.constants
        # The key differs now if a file changed during the call, or the call edited an argument.
        if (key := self._keeper.key(before)) == self._keeper.key(after):
            self._access.store.add(key, parts)


def _wait_until_settled(changed_ns: int) -> bool:
    """Make sure that a further change to a file would give it a new time. False if it might not.

    Two writes within one tick of the file system's clock leave the same time. Most clocks tick
    often enough to wait for. One that counts whole seconds does not.
    """
    age = time.time_ns() - changed_ns
    if changed_ns % _SECOND_NS == 0:
        return abs(age) > 2 * _SECOND_NS + _CLOCK_TICK_NS
    if abs(age) < _CLOCK_TICK_NS:
        time.sleep((_CLOCK_TICK_NS - age) / _SECOND_NS)
    return True


def _generator_states(inputs: _Call) -> tuple[Any, ...]:
    numpy: Any = np.random.get_state(legacy=False)
    parts = [
        part.tobytes() if hasattr(part, "tobytes") else part for part in numpy["state"].values()
    ]
    torch = sys.modules.get("torch")
    of_torch = torch and _state_of(torch.default_generator)
    others = inputs.surroundings.generators
    held = [_state_of(each) for each in others if not isinstance(each, random.SystemRandom)]
    return random.getstate(), parts, numpy["has_gauss"], of_torch, held


def _state_of(generator: Any) -> bytes:
    if hasattr(generator, "manual_seed"):  # A tensor's pickle holds its address.
        return bytes(generator.get_state().numpy())
    return pickle.dumps(generator)
