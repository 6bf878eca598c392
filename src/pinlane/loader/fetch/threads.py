"""The threads that run a dataset's code, and how they get out of the way of a fork and of exit.

A fork copies the locks that other threads hold, such as a random generator's, and nobody releases
them in the child. At exit, Python ends a daemon thread wherever it next asks for the GIL, which
aborts the process if that is inside a torch operator. So both wait for the running fetches. A fetch
may never return, so after a while they wait only for those that are using a core.
"""

import atexit
import ctypes
import functools
import math
import threading
from collections.abc import Callable
from time import monotonic, sleep
from typing import NamedTuple

import numpy as np
import psutil

from pinlane.system import forks

NONE_LEFT = (
    "The system would start no more threads: see `ulimit -u` and the container's limit on pids."
)
_GRACE_SECONDS = 2.0  # for a fetch that is blocked, counted from its start
_MOST_SECONDS = 30.0  # for one that computes
_QUIET_SECONDS = 0.25  # with no CPU time for this long, a thread counts as blocked
_NEXT_FORK_SECONDS = 0.05  # workers start one after another, and one pause serves them all


class _Controls(NamedTuple):
    """How other threads talk to one of ours."""

    stop: Callable[[], object]
    nudge: Callable[[], object] | None


_threads: dict[threading.Thread, _Controls] = {}
_working: dict[threading.Thread, float] = {}  # since when
_paused_until = 0.0


def start(
    name: str,
    run: Callable[[], object],
    stop: Callable[[], object],
    nudge: Callable[[], object] | None = None,
) -> threading.Thread:
    """Start a thread. Raises RuntimeError if the system has none left.

    Args:
        name: The thread's name.
        run: What it runs. That calls `begin_work` and `end_work` around the dataset's code.
        stop: Makes `run` return soon. It is called at exit.
        nudge: Makes a thread that never calls `end_work` call `begin_work` again soon.
    """
    _install_hooks()
    for ended in [each for each in list(_threads) if each.ident and not each.is_alive()]:
        _threads.pop(ended, None)
    # A daemon, so that a fetch that never returns does not keep the program from ending.
    thread = threading.Thread(target=_run, args=(run,), name=name, daemon=True)
    _threads[thread] = _Controls(stop, nudge)
    try:
        thread.start()
    except RuntimeError:
        del _threads[thread]
        raise
    return thread


def begin_work() -> None:
    """Wait until no fork is under way. Later forks wait for this thread's `end_work`."""
    thread = threading.current_thread()
    # In this order, either the fork sees this thread or this thread sees the fork.
    _working[thread] = monotonic()
    while monotonic() < _paused_until:
        del _working[thread]
        sleep(0.005)
        _working[thread] = monotonic()


def end_work() -> None:
    """Say that this thread has left the dataset's code."""
    _working.pop(threading.current_thread(), None)


def wait_for(remaining: Callable[[], list[threading.Thread]]) -> None:
    """Return once no thread remains, or those that do have long been blocked in one fetch."""

    def latest_start() -> float:
        return max((_working.get(thread, -math.inf) for thread in remaining()), default=-math.inf)

    while monotonic() < latest_start() + _GRACE_SECONDS:
        sleep(0.001)
    _wait_while_computing(remaining)


def _run(run: Callable[[], object]) -> None:
    try:
        run()
    finally:
        end_work()
        # The entry stays until the thread is gone, but must not keep the dataset alive.
        _threads[threading.current_thread()] = _Controls(lambda: None, None)


@functools.cache
def _install_hooks() -> None:
    atexit.register(_end_all)
    forks.register(before=_pause, after_in_parent=_resume, after_in_child=_abandon)


def _pause() -> None:
    global _paused_until
    if threading.current_thread() in _threads:  # the dataset itself forks
        return
    _paused_until = monotonic() + _GRACE_SECONDS + _MOST_SECONDS
    for controls in list(_threads.values()):
        if controls.nudge is not None:
            controls.nudge()
    wait_for(lambda: list(_working))


def _resume() -> None:
    global _paused_until
    _paused_until = min(_paused_until, monotonic() + _NEXT_FORK_SECONDS)


def _abandon() -> None:
    global _paused_until
    if _working:  # a fetch that was blocked may have woken since
        np.random.get_bit_generator().lock._at_fork_reinit()  # type: ignore[attr-defined]
    _paused_until = 0.0
    _threads.clear()
    _working.clear()


def _end_all() -> None:
    def alive() -> list[threading.Thread]:
        return [thread for thread in list(_threads) if thread.is_alive()]

    for controls in list(_threads.values()):
        controls.stop()
    deadline = monotonic() + _GRACE_SECONDS
    for thread in alive():
        thread.join(max(deadline - monotonic(), 0))
    _wait_while_computing(alive, each_round=_interrupt)


def _interrupt(thread: threading.Thread) -> None:
    """Raise SystemExit in a thread, as soon as that is back in Python code."""
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))


def _wait_while_computing(
    remaining: Callable[[], list[threading.Thread]],
    each_round: Callable[[threading.Thread], object] = id,
) -> None:
    """Return once no thread remains, or none of those that do is using a core."""
    deadline = monotonic() + _MOST_SECONDS
    before = None
    while remaining() and monotonic() < deadline:
        ids = {thread.native_id for thread in remaining()}
        used = [times for times in psutil.Process().threads() if times.id in ids]
        if used == before:
            return
        before = used
        for thread in remaining():
            each_round(thread)
        until = monotonic() + _QUIET_SECONDS
        while remaining() and monotonic() < until:
            sleep(0.001)
