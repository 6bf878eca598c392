"""A worker as programs know it from torch's iterator, where it is a `multiprocessing.Process`."""

import contextlib
import math
import os
import signal
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pinlane.processes.process import Process


class WorkerHandle:
    """Enough of `multiprocessing.Process` to look at a worker and to end it."""

    def __init__(self, process: "Process") -> None:
        self._process = process
        self.pid = process.pid

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def kill(self) -> None:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    terminate = kill

    def join(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(0.005)
