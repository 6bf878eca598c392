"""The one event loop of a process, on which the fetches of asynchronous datasets run.

It lasts as long as the process, because a dataset's connections belong to the loop that made them.
"""

import asyncio
import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Coroutine
from concurrent.futures import Future
from types import CoroutineType as CoroutineType
from typing import Any

from pinlane.errors import PinlaneError
from pinlane.loader.fetch import threads
from pinlane.system import forks

_ANSWER_SECONDS = 0.5


class Loop:
    """An event loop, and the thread that runs it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._is_stopped = False
        nudge = functools.partial(self._loop.call_soon_threadsafe, threads.begin_work)
        try:
            self._thread = threads.start("pinlane-async", self._run, self._stop, nudge)
        except RuntimeError as error:
            self._loop.close()
            raise PinlaneError(
                f"An `async def __getitem__` needs a thread for its event loop. {threads.NONE_LEFT}"
            ) from error

    def _run(self) -> None:
        threads.begin_work()
        while not self._is_stopped:
            # asyncio lets these two out of the loop, but also gives them to whoever awaits the
            # task that raised them. The loop must go on for that to happen.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()

    def _stop(self) -> None:
        self._is_stopped = True
        self._retire()
        # Fetches that are dropped at exit are not worth a "Task was destroyed" each.
        self._loop.set_exception_handler(lambda loop, context: None)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _retire(self) -> None:
        global _loop
        with _lock:
            if _loop is self:
                _loop = None
        forks.kept_alive.append(self)  # it may still have tasks

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        """Run a coroutine as a task, which sees the caller's context variables."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def retire_if_blocked(self) -> str:
        """If the loop does not answer, later loaders get a new one. Returns where it is blocked."""
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        if answered.wait(_ANSWER_SECONDS):
            return ""
        self._retire()
        return "".join(traceback.format_stack(sys._current_frames()[self._thread.ident or 0]))


_lock = threading.Lock()
_loop: Loop | None = None


def current() -> Loop:
    """The process's loop, which starts on first use."""
    global _loop
    with _lock:
        _loop = _loop or Loop()
        return _loop


def wait_for(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine to its end."""
    return current().start(coroutine).result()


@forks.in_child
def _abandon() -> None:
    global _lock, _loop
    forks.kept_alive.append(_loop)
    _lock = threading.Lock()
    _loop = None
