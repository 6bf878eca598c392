"""A lock for code that a `__del__` or a signal handler may enter again."""

import _thread
from collections.abc import Callable


class Guard(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that can tell whether the calling thread holds it."""

    is_mine = _thread.RLock._is_owned  # type: ignore[attr-defined]
    """Whether this thread holds the lock, as when a signal handler has interrupted its owner."""

    def run_if_free(self, work: Callable[[], object], timeout: float = 0) -> None:
        """Call `work` under the lock, or skip it if the lock is not free within `timeout` seconds.

        It is also skipped if this thread holds the lock already.
        """
        if self.is_mine():
            return
        try:  # from before `acquire`, because Ctrl-C can arrive just as it returns
            if self.acquire(timeout=timeout):
                work()
        finally:
            try:  # noqa: SIM105 (`suppress` is Python code, which Ctrl-C could interrupt)
                self.release()
            except RuntimeError:  # it was not acquired
                pass
