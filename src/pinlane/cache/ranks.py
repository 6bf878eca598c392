"""How the ranks of a job on one host come to hold the same files.

The first rank binds an abstract Unix socket that is named after the job, and passes the files to
each rank that connects. Such a socket has no file and no port, and ends with its process. It has
no permissions either, so both sides check that the other is the same user.
"""

import contextlib
import hashlib
import multiprocessing
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable

from pinlane.system import forks
from pinlane.system.warn import warn

_WORLD_SIZES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
# No two jobs that run at the same time have the same values for any one of these.
_JOB_NAMES = (
    ("MASTER_PORT", "MASTER_ADDR"),
    ("SLURM_STEP_ID", "SLURM_JOB_ID"),
    ("PMIX_NAMESPACE",),
)
_PATIENCE_SECONDS = 30.0

_listeners: list[socket.socket] = []


def job_name() -> str | None:
    """What all ranks of this job have in common, or None if this process is not one of several."""
    distributed = sys.modules.get("torch.distributed")
    in_group = distributed and distributed.is_available() and distributed.is_initialized()
    if not in_group and all(os.environ.get(name, "1") in ("", "1") for name in _WORLD_SIZES):
        return None
    for names in _JOB_NAMES:
        if names[0] in os.environ:
            return repr([os.environ.get(name) for name in (*names, "TORCHELASTIC_RUN_ID")])
    parent = multiprocessing.parent_process()  # as under torch.multiprocessing.spawn
    return None if parent is None else f"children of {parent.pid}"


def address(job: str, purpose: str) -> str:
    """The socket's name."""
    name = repr((os.geteuid(), job, purpose)).encode()
    return f"\0pinlane-cache-{hashlib.sha256(name).hexdigest()[:32]}"


def share(job: str | None, purpose: str, create: Callable[[], list[int]]) -> list[int]:
    """Return descriptors of the files that the job's first rank to get here made with `create`."""
    if sys.platform != "linux" or job is None:
        return create()
    name = address(job, purpose)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    problem = "the rank that has it does not answer"
    while time.monotonic() < deadline:
        if (listener := _listen(name)) is not None:
            return _create_and_serve(listener, create)
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_PATIENCE_SECONDS)
            connection.connect(name)
            if not _is_same_user(connection):
                problem = "another user's process has taken the name by which they find it"
                break
            if descriptors := socket.recv_fds(connection, 1, 8)[1]:
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                return descriptors
        time.sleep(0.01)  # the first rank is about to listen, or has just ended
    warn(f"This rank keeps a cache of its own, not that of the other ranks: {problem}.")
    return create()


def _listen(name: str) -> socket.socket | None:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.settimeout(None)
        listener.bind(name)
        listener.listen(128)
    except OSError:
        listener.close()
        return None
    return listener


def _create_and_serve(listener: socket.socket, create: Callable[[], list[int]]) -> list[int]:
    try:
        descriptors = create()
    except BaseException:
        listener.close()
        raise
    _listeners.append(listener)
    # Copies, because the caller may close its own long before the last rank asks.
    arguments = (listener, [os.dup(descriptor) for descriptor in descriptors])
    threading.Thread(target=_serve, args=arguments, name="pinlane-cache", daemon=True).start()
    return descriptors


def _serve(listener: socket.socket, descriptors: list[int]) -> None:
    while listener.fileno() >= 0:
        try:
            with listener.accept()[0] as connection:
                if _is_same_user(connection):
                    socket.send_fds(connection, [b"!"], descriptors)
        except OSError:  # the rank has gone, or this process is out of descriptors for now
            time.sleep(0.01)


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _, user, _ = struct.unpack("iII", credentials)
    return bool(user == os.geteuid())


@forks.in_child
def _leave_the_name_to_the_parent() -> None:
    """A child has no serving thread, so it must not keep the name after its parent has ended."""
    while _listeners:
        _listeners.pop().close()
