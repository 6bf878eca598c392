"""Giving a thread or a forked worker its own offset in a file that is open already."""

import contextlib
import gc
import io
import os
import re
import stat
import sys
import weakref
from typing import Any

from pinlane.system import installed
from pinlane.system.warn import warn

if installed.POSIX:
    import fcntl

BUILTIN = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.BufferedWriter, io.TextIOWrapper)
# They keep threads or connections of their own, which a fork leaves behind.
_NOT_FORK_SAFE = re.compile(
    r'File "[^"]*/(polars|fsspec|s3fs|gcsfs|adlfs|grpc|tensorstore|lance|duckdb|obstore|jax)/'
)


def spawn_hint(stack: str) -> str:
    """Return advice for a forked worker that timed out with this stack, or an empty string."""
    if (found := _NOT_FORK_SAFE.search(stack)) is None:
        return ""
    return (
        f"The worker is stuck in {found[1]}, which does not survive a fork once the main process "
        'has used it. Pass multiprocessing_context="spawn", or use it only inside the workers.'
    )


def read_only_offsets() -> dict[int, int]:
    """Return the offset of each regular file that this process has open read-only."""
    offsets = {}
    folder = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
    with contextlib.suppress(FileNotFoundError):
        for descriptor in map(int, os.listdir(folder)):
            with contextlib.suppress(OSError):  # it has been closed, or has no offset
                mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
                if mode == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


def separate_offsets(before_fork: dict[int, int]) -> None:
    """In a forked worker: stop sharing the offsets of read-only files with other processes.

    `before_fork` is from `read_only_offsets` in the parent, which may have read on since.
    """
    for descriptor, offset in read_only_offsets().items():
        try:
            own = _open_again(descriptor)
        except OSError as error:
            warn(
                f"A DataLoader worker could not open an inherited file again ({error}), so workers "
                "share its offset. If the dataset reads it, open it on first use in __getitem__.",
                RuntimeWarning,
            )
            continue
        with contextlib.suppress(OSError):
            os.lseek(own, before_fork.get(descriptor, offset), os.SEEK_SET)
        os.dup2(own, descriptor, os.get_inheritable(descriptor))
        os.close(own)


def can_reopen(file: Any) -> bool:
    """Whether this is one of Python's own file objects, directly on a regular file."""
    raw = getattr(buffer := getattr(file, "buffer", file), "raw", buffer)
    return type(raw) is io.FileIO and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)


def reopen(file: Any, position: int) -> Any:
    """Return a file like this one with an offset of its own. It closes when it is dropped."""
    descriptor = _open_again(file.fileno(), file.name)
    raw = io.FileIO(descriptor, "r+" if file.writable() else "r", closefd=False)
    weakref.finalize(raw, os.close, descriptor)  # without the warning for an unclosed file
    raw.name = file.name
    twin: Any = raw
    if not isinstance(file, io.FileIO):
        twin = io.BufferedRandom(raw) if file.writable() else io.BufferedReader(raw)
    if isinstance(file, io.TextIOWrapper):
        twin = io.TextIOWrapper(twin, file.encoding, file.errors, _newline_of(file))
    twin.seek(position)
    return twin


def _newline_of(file: io.TextIOWrapper) -> str | None:
    """The `newline` that a text file was opened with, which no attribute gives."""

    parts = gc.get_referents(file)
    return next((part for part in parts if part in ("", "\n", "\r", "\r\n")), None)


def _open_again(descriptor: int, name: object = None) -> int:
    """Open the same file anew, on Linux even if it has been renamed or deleted."""
    if not installed.POSIX:
        path = name
        flags = os.O_RDONLY | getattr(os, "O_BINARY", 0)
    else:
        kept = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | getattr(os, "O_DIRECT", 0)
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & kept
        path = f"/proc/self/fd/{descriptor}"
        if hasattr(fcntl, "F_GETPATH"):  # macOS, where opening /dev/fd/N would share the offset
            path = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
    own = os.open(str(path) if not isinstance(path, bytes) else path, flags)
    if not os.path.sameopenfile(own, descriptor):
        os.close(own)
        raise FileNotFoundError(f"{path!r} is another file by now")
    return own
