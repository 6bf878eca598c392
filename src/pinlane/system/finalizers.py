"""Clean-up that runs when an object dies, and does not swallow Ctrl-C.

Python discards any exception that leaves `__del__` or a weak reference's callback, including the
KeyboardInterrupt or SystemExit of a signal handler that happened to run there. So the callback
here is made only of built-ins. It resumes a generator that is already inside a `try`, and then
asks the interpreter, from C, to raise what the generator caught in the code that runs next.
"""

import ctypes
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_call_soon = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_watched: dict[object, weakref.ref[Any]] = {}  # a callback runs only if its reference is alive


class Finalizer:
    """Calls a built-in, such as `list.append`, when this object dies, and runs no bytecode.

    Prefer it to `on_death` wherever one built-in is enough. `__del__` is a slot here, so each
    instance has its own, and `del finalizer.__del__` cancels it.
    """

    __slots__ = ("__del__",)

    def __init__(self, builtin: Callable[..., object], *arguments: object) -> None:
        self.__del__: Callable[[], object] = functools.partial(builtin, *arguments)


def on_death(obj: object, function: Callable[[], object]) -> None:
    """Call `function` when `obj` dies, but not at interpreter exit.

    A KeyboardInterrupt or SystemExit that arrives meanwhile is raised afterwards, in the code
    that dropped `obj`. The interrupted `function` is first called once more, so it must be safe
    to repeat. It must not refer to `obj`, which would then never die.
    """
    key = object()
    steps = _finalize(key, function)
    next(steps)
    # The callback is `next(iterator, reference)`: the dead reference serves as next's default.
    callback = functools.partial(next, itertools.starmap(_call_soon, steps))
    # Python only lends an object's sole weak reference to the callback. So the callback holds it
    # too, or `next` would return it after `_finalize` had freed it.
    callback.reference = _watched[key] = weakref.ref(obj, callback)  # type: ignore[attr-defined]


def _finalize(key: object, function: Callable[[], object]) -> Iterator[Any]:
    """Pause until the object dies. If interrupted after that, yield `_call_soon`'s arguments."""
    # Kept as locals, because globals are cleared at exit.
    is_finalizing = sys.is_finalizing
    watched = _watched
    try:
        try:
            yield None
            if not is_finalizing():
                function()
        except (KeyboardInterrupt, SystemExit):
            function()
            raise
        finally:
            # Release what it holds now: other finalizers would swallow the exception later.
            del function
            if key in watched:
                del watched[key]
        return
    except (KeyboardInterrupt, SystemExit) as error:
        pending = _PendingInterrupt(error.with_traceback(None))
    yield ctypes.pythonapi.PyObject_IsTrue, pending


class _PendingInterrupt:
    """Raises its exception when tested for truth, which fits the C signature of a pending call."""

    def __init__(self, error: BaseException) -> None:
        self._error = error
        _pending.add(self)

    def __bool__(self) -> bool:
        _pending.remove(self)
        raise self._error


_pending: set[_PendingInterrupt] = set()  # the interpreter's queue holds no reference
