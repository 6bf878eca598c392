"""How many cores and how much memory the system lets this process use and lock."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from pinlane.system import installed

if installed.POSIX:
    import resource

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_OWN_STATUS = Path("/proc/self/status")
_CAP_IPC_LOCK = 14


def memlock_limit() -> int | None:
    """`ulimit -l` in bytes; None when unlimited. Root is exempt from it."""
    if not installed.POSIX:
        return None
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if soft == resource.RLIM_INFINITY else soft


def how_to_lock_more() -> str:
    """What to do when the system refuses to lock memory, as the end of a sentence."""
    if sys.platform == "darwin" and memlock_limit() is None:
        return "raise the kernel's limit with `sudo sysctl vm.user_wire_limit=BYTES`"
    if not installed.POSIX:
        return "close other programs"
    return "run `ulimit -l unlimited`, or give Docker `--ulimit memlock=-1`"


def is_memlock_exempt() -> bool:
    """Whether this process has CAP_IPC_LOCK, which root in a container often lacks."""
    try:
        status = _OWN_STATUS.read_text(errors="replace")
    except OSError:
        return False
    return bool(int(status.partition("CapEff:")[2].split()[0], 16) >> _CAP_IPC_LOCK & 1)


def usable_cores() -> int:
    """How many cores this process may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def is_wsl() -> bool:
    return installed.POSIX and "microsoft" in os.uname().release.lower()


def cgroup_memory() -> tuple[int, int] | None:
    """(limit, bytes in use) of the tightest cgroup above this process; None without a limit."""
    found = []
    for folder, is_version_2 in _cgroups("memory"):
        limit_file, usage_file, cache_key = (
            ("memory.max", "memory.current", "inactive_file")
            if is_version_2
            else ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        )
        try:
            limit = int((folder / limit_file).read_text())
            usage = int((folder / usage_file).read_text())
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        except (OSError, ValueError):  # absent, or "max"
            continue
        # The kernel drops inactive page cache before it enforces the limit.
        found.append((limit, usage - int(counts.get(cache_key, 0))))
    found = [pair for pair in found if pair[0] < psutil.virtual_memory().total]
    if not found:
        return None
    # A looser cgroup further up may have less room left, when others in it use the rest.
    tightest = min(limit for limit, _ in found)
    return tightest, tightest - min(limit - usage for limit, usage in found)


def host_memory() -> tuple[int, int]:
    """(free, total) bytes of the machine, or of the container where that is smaller."""
    machine = psutil.virtual_memory()
    cgroup = cgroup_memory()
    if cgroup is None:
        return machine.available, machine.total
    limit, usage = cgroup
    return min(machine.available, max(limit - usage, 0)), limit


def cgroup_cores() -> float | None:
    """The CPU quota of the tightest cgroup above this process, in cores; None without one."""
    found = []
    for folder, is_version_2 in _cgroups("cpu"):
        names = ["cpu.max"] if is_version_2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        try:
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
        except (OSError, ValueError):  # absent, or "max"
            continue
        if quota > 0:
            found.append(quota / period)
    return min(found, default=None)


def _cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of this process's cgroup and of each above it, and whether it is of version 2."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                yield _CGROUP_ROOT / (controllers and controller) / folder, not controllers
