"""Run a command that starts Ray, so that it contacts nothing outside this machine.

    python -m benchmarks.ray.isolation COMMAND...

Every test, example and benchmark that starts Ray goes through this. Left alone, Ray sends usage
reports and asks the clouds' metadata services where it is. The settings here stop each of those,
and the command also gets a network namespace with only loopback, where one can be made.

Never use `ray stop` or `AutoscalingCluster`: both kill processes by name, other people's too.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

ISOLATED = (sys.executable, "-m", "benchmarks.ray.isolation")
"""What to put in front of a command."""

_MARK = "RAY_IS_ISOLATED"
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # for the report that reports are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, Ray then stays on loopback
}
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def is_isolated() -> bool:
    """Whether this process may start Ray."""
    return _MARK in os.environ


def has_own_network() -> bool:
    return os.environ.get(_MARK) == "namespace"


def _unshare() -> list[str]:
    """The command that makes a network namespace here. Empty if the system allows none."""
    command = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    if shutil.which("unshare") and not subprocess.run([*command, "true"]).returncode:
        return command
    return []


def _run(command: list[str]) -> int:
    unshare = _unshare()
    if unshare:
        command = [*unshare, *ISOLATED, "--inside", *command]
    else:
        print("No network namespace can be made: only Ray's settings isolate it.", file=sys.stderr)
    # A short path, since Ray's sockets lie below it.
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # so it asks no metadata service
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= _SETTINGS | {"HOME": home, "RAY_TMPDIR": home}
        env[_MARK] = "namespace" if unshare else "settings"
        return subprocess.run(command, env=env).returncode


def _become(command: list[str]) -> None:
    """In a new namespace, whose loopback is still down."""
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execvp(command[0], command)


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        _become(sys.argv[2:])
    sys.exit(_run(sys.argv[1:]))
