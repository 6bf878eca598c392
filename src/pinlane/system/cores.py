"""How many cores this process can count on, and how many of them are idle."""

import math
import os
import sys
import time
from collections.abc import Callable

import psutil

from pinlane.system import installed, limits

if installed.POSIX:
    import resource

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")
_FRESH_SECONDS = 0.1  # the kernel counts idle time in steps of ten milliseconds


def switches() -> tuple[int, int]:
    """How often this thread has left its core: to sleep, and because another took it."""
    if sys.platform != "linux" or not installed.POSIX:  # only Linux counts them for a thread
        return 0, 0
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw, usage.ru_nivcsw


def queued_share(before: tuple[int, int]) -> float:
    """Of this thread's time off a core since `switches()`, about how much it waited for one."""
    slept, displaced = (new - old for new, old in zip(switches(), before, strict=True))
    return displaced / (slept + displaced or 1)


def local_ranks() -> int:
    """How many ranks of the job run on this host, as torchrun, Open MPI or Slurm say."""
    for name in _LOCAL_RANKS:
        count = os.environ.get(name, "").split("(")[0].split(",")[0]  # Slurm writes "8(x2),4"
        if count.isdecimal() and int(count):
            return int(count)
    return 1


def share() -> float:
    """This rank's cores: its part of the job's, and no more than its own affinity."""
    ranks = local_ranks()
    whole = min(_launchers_cores() if ranks > 1 else math.inf, limits.cgroup_cores() or math.inf)
    return min(limits.usable_cores(), whole / ranks)


def _launchers_cores() -> int:
    """The cores that all ranks on this host have between them.

    A rank's own affinity may be its part or the job's whole cpuset. Its launcher's is the whole.
    """
    try:
        return max(len(os.sched_getaffinity(os.getppid())), limits.usable_cores())
    except (AttributeError, OSError):  # only Linux has affinities
        return os.cpu_count() or 1


class SpareCores:
    """Measures how many cores of this rank's share stand idle."""

    def __init__(self, worker_seconds: Callable[[], float]) -> None:
        """`worker_seconds` gives the CPU time that this rank's workers have used so far."""
        self._worker_seconds = worker_seconds
        self._share = share()
        self._last = self._counters()
        self._spare = 0.0

    def read(self) -> float:
        """The average since it was last measured; zero until there is a measurement."""
        if time.monotonic() - self._last[0] >= _FRESH_SECONDS:
            last = self._last
            self._last = self._counters()
            seconds, idle, total, used = (a - b for a, b in zip(self._last, last, strict=True))
            spare = self._share - used / seconds
            if total > 0:  # some sandboxes, such as gVisor, report only zeros
                spare = min(spare, idle / seconds)
            self._spare = max(spare, 0.0)
        return self._spare

    def _counters(self) -> tuple[float, float, float, float]:
        """The clock, the cores' idle and total time, and this rank's CPU time."""
        times = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {len(times)}
        if max(allowed) < len(times):
            times = [times[core] for core in allowed]
        idle = sum(core.idle + getattr(core, "iowait", 0.0) for core in times)
        used = self._worker_seconds() + time.process_time()
        return time.monotonic(), idle, sum(map(sum, times)), used
