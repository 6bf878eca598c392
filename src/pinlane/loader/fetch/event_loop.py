"""The one event loop of a process, on which the fetches of asynchronous datasets run.

It lasts as long as the process, because a dataset's connections belong to the loop that made them.
"""

import asyncio
import sys
import threading
import traceback
from collections.abc import Coroutine
from concurrent.futures import Future
from types import CoroutineType as CoroutineType
from typing import Any

from pinlane.system import forks

_ANSWER_SECONDS = 0.5


class Loop:
    """An event loop, and the thread that runs it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="pinlane-async", daemon=True
        )
        self._thread.start()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        """Run a coroutine as a task, which sees the caller's context variables."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def retire_if_blocked(self) -> str:
        """If the loop does not answer, later loaders get a new one. Returns where it is blocked."""
        global _loop
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        if answered.wait(_ANSWER_SECONDS):
            return ""
        with _lock:
            if _loop is self:
                _loop = None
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
    _lock, _loop = threading.Lock(), None
