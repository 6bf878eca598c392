"""Ctrl-C at each point in turn where Python could run a signal handler."""

import contextvars
import gc
import inspect
import itertools
import os
import sys

import pytest


def at_every_call(prepare, check, stride=1):
    """Interrupt the function that `prepare()` returns at its first call, its second, and so on.

    `check()` runs after each try. Returns the number of places, once a try has run to its end.
    """
    for position in itertools.count(0, stride):
        place = _interrupt(prepare(), position)
        try:
            check()
        except BaseException as error:
            error.add_note(f"After an interrupt at {place}")
            raise
        if place is None:
            return position


def _is_exempt(frame, event, builtin):
    if event == "c_return" and builtin.__name__ == "__enter__":
        return True  # Python 3.15 reports this, but runs no handler until the block has begun
    # Closing an unfinished generator shows as a call, but runs no handler. And multiprocessing
    # closes its own descriptors one by one.
    closes = event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR
    return closes or frame.f_globals.get("__name__") == "multiprocessing.util"


def _interrupt(action, position):
    pid, count, places = os.getpid(), itertools.count(), []

    # Handlers run when a Python function is entered, and when a built-in has returned.
    def profile(frame, event, builtin):
        if event not in ("call", "c_return") or os.getpid() != pid:
            return
        if not _is_exempt(frame, event, builtin) and next(count) == position:
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno} ({event})")
            raise KeyboardInterrupt

    context = contextvars.copy_context()  # an interrupt can skip the exit of any `with` block
    # Hypothesis times collections in a callback, which would swallow the interrupt.
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    try:
        sys.setprofile(profile)
        context.run(action)
        for _ in range(200):  # one that a finalizer caught is raised a little later
            pass
        sys.setprofile(None)
    except KeyboardInterrupt:
        return places[0]
    finally:
        sys.setprofile(None)
        gc.callbacks[:] = callbacks
    if places:
        pytest.fail(f"The interrupt at {places[0]} was lost")
    return None
