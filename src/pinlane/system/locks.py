"""A lock for code that a `__del__` or a signal handler may enter again."""

import _thread
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE_SECONDS = 10.0


class Guard(_thread.RLock):  # type: ignore[misc]
    is_mine = _thread.RLock._is_owned  # type: ignore[attr-defined]
    """Whether this thread holds it, and so has been interrupted while it did."""

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """For a lock that only orders work which is safe without it. It cannot deadlock."""
        held = self.acquire(timeout=PATIENCE_SECONDS)
        try:
            yield
        finally:
            if held:
                self.release()
