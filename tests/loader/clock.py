"""A fake of the scheduler's clock, so that no timeout depends on how busy the machine is."""

import math
import multiprocessing
import os
import time

from pinlane.loader.executors.processes import ProcessExecutor
from pinlane.loader.executors.threads import ThreadExecutor


class FakeClock:
    """Time passes only while one fetch is in `hang`, and the trainer waits for nothing else."""

    def __init__(self, monkeypatch):
        self._now = multiprocessing.Value("d", 1.0, lock=False)
        self._hung = multiprocessing.Value("i", 0, lock=False)
        for module in ("scheduling.scheduler", "executors.pool", "executors.processes"):
            monkeypatch.setattr(f"pinlane.loader.{module}.monotonic", lambda: self._now.value)
        for kind in (ProcessExecutor, ThreadExecutor):
            monkeypatch.setattr(kind, "poll", self._passing_time(kind.poll))

    @property
    def hung_pid(self):
        return self._hung.value

    def advance(self, seconds):
        self._now.value += seconds

    def hang(self, seconds=math.inf):
        """Block a fetch for this long on the fake clock, or until `release`."""
        until = self._now.value + seconds
        self._hung.value = os.getpid()
        while self._hung.value and self._now.value < until:
            time.sleep(0.01)
        self.release()

    def release(self):
        self._hung.value = 0

    def _passing_time(self, poll):
        def wait(executor, seconds):
            if not self._waits_for_the_hang(executor):
                return poll(executor, min(seconds, 0.01))
            self.advance(seconds)
            return poll(executor, 0)

        return wait

    def _waits_for_the_hang(self, executor):
        if isinstance(executor, ThreadExecutor):
            return self.hung_pid and len(executor._reader._running) == 1
        busy = [w.process.pid for w in executor.workers if w.tasks or w.is_starting]
        return busy == [self.hung_pid]
