"""Run a command, and measure how much of the cores' time went to anything else meanwhile."""

import contextlib
import subprocess
import time
from collections.abc import Sequence

import psutil

DISTURBED = 0.05  # of all cores' time
INTERVAL_S = 1.0


class Others:
    """Adds up the CPU time of other programs, and the time that a hypervisor took away.

    Kernel threads are left out, since they mostly work for the benchmark. A process that begins
    and ends between two looks is missed, and so is one that a container hides.
    """

    def __init__(self) -> None:
        self._ours: set[psutil.Process] = set()  # remembered, since a child can become an orphan
        self._used: dict[psutil.Process, float] = {}
        self.look()
        self._before = self._total()

    def look(self) -> None:
        me = psutil.Process()
        # Listed first, so that a child that starts in between is not taken for another's.
        everyone = list(psutil.process_iter())
        self._ours.update([me, *me.children(recursive=True)])
        for process in everyone:
            with contextlib.suppress(psutil.Error):
                if process not in self._ours and process.cmdline():
                    times = process.cpu_times()
                    self._used[process] = times.user + times.system

    def _total(self) -> float:
        return sum(self._used.values()) + psutil.cpu_times().steal

    @property
    def seconds(self) -> float:
        return self._total() - self._before


def run_watched(command: Sequence[object]) -> tuple[int, float]:
    """Return the command's exit status, and the share of the cores' time that others used."""
    others = Others()
    began = time.monotonic()
    with subprocess.Popen(list(map(str, command))) as process:
        while process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(INTERVAL_S)
            others.look()
    return process.returncode, others.seconds / (time.monotonic() - began) / psutil.cpu_count()
