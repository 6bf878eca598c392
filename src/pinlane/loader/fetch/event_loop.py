"""The one event loop of a process, on which the fetches of asynchronous datasets run.

It lasts as long as the process, because a dataset's connections belong to the loop that made them.
"""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from types import CoroutineType as CoroutineType
from typing import Any

from pinlane.system import forks

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def start(coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
    """Run a coroutine as a task, which sees the caller's context variables."""
    global _loop
    with _lock:
        if _loop is None:
            loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="pinlane-async", daemon=True).start()
            _loop = loop
    return asyncio.run_coroutine_threadsafe(coroutine, _loop)


def wait_for(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine to its end."""
    return start(coroutine).result()


_inherited: list[object] = []  # kept alive: closing a loop would change the parent's selector


@forks.in_child
def _abandon() -> None:
    global _lock, _loop
    _inherited.append(_loop)
    _lock, _loop = threading.Lock(), None
