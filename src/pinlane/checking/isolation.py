"""Running a function in a forked child that can neither change nor hang its parent.

A fork copies ordinary memory. It still shares file offsets, connections and shared memory, so the
child gives those up before it runs any of the user's code.
"""

import contextlib
import ctypes
import gc
import io
import mmap
import multiprocessing
import os
import pickle
import re
import signal
import stat
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from pinlane.checking.report import CannotJudge, TrialFailed
from pinlane.loader.contents import open_files
from pinlane.loader.contents.walk import walk
from pinlane.system import descriptors, installed

T = TypeVar("T")

in_child = False
"""True in a child of `run_in_child`, and in its forked workers."""

_EXIT_SECONDS = 2.0
_MOST_COPIED_BYTES = 256 << 20
# Shared tensors, and multiprocessing's values, locks and SharedMemory.
_SHARED = re.compile(r"^(\w+)-(\w+) rw-s .*/(?:torch_|pym-|sem\.|psm_)", re.MULTILINE)
_COLLECTIVE = re.compile(
    r"_?(all_?(reduce|gather|to)|barrier|broadcast|gather|reduce|scatter|send|recv)"
)
_CRASHED = "the loader crashed in a forked process"
_OUT_OF_TIME = (
    "the time ran out. The loader is slow, or does not survive a fork. Pass a larger timeout, or "
    "fewer batches"
)


def run_in_child(function: Callable[[], T], root: object, deadline: float) -> T:
    """Return what `function` returns in a forked child. `root` holds the user's objects.

    Raises:
        TrialFailed: It raised an exception.
        CannotJudge: It crashed, or had not ended when `time.monotonic()` reached `deadline`.
    """
    if not installed.POSIX or multiprocessing.current_process().daemon:
        raise CannotJudge("this process cannot fork, since it is a daemon or runs on Windows")
    if (seconds := deadline - time.monotonic()) <= 0:
        raise CannotJudge(_OUT_OF_TIME)
    descriptors.reserve_standard()
    connections = _connections()
    offsets = open_files.read_only_offsets()
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def main() -> None:
        try:
            _detach(connections, offsets, root, seconds)
            reply = pickle.dumps((function(), None))
        except BaseException as error:
            reply = pickle.dumps((None, _describe(error)))
        writer.send_bytes(reply)

    child = context.Process(target=main, name="pinlane-check")
    with reader, writer:
        try:
            child.start()
        except OSError as refusal:
            raise CannotJudge(f"the system refused another process: {refusal}") from refusal
        try:
            writer.close()
            if not reader.poll(seconds):
                raise CannotJudge(_OUT_OF_TIME)
            result, error = pickle.loads(reader.recv_bytes())
            wait([child.sentinel], _EXIT_SECONDS)  # so that it can delete its named semaphores
        except (EOFError, OSError):
            is_late = time.monotonic() > deadline  # then its own alarm may have ended it
            raise CannotJudge(_OUT_OF_TIME if is_late else _CRASHED) from None
        finally:
            with contextlib.suppress(OSError):
                os.killpg(cast(int, child.pid), signal.SIGKILL)
            child.kill()
            child.join()
    if error is not None:
        raise TrialFailed(error)
    return result  # type: ignore[no-any-return]


def _describe(error: BaseException) -> str:
    """One line. An error from torch's worker has a whole traceback as its message."""
    text = str(error).strip()
    if "Traceback (most recent call last)" in text:
        unindented = [line for line in text.splitlines() if re.match(r"[\w.]+: ", line)]
        if unindented:
            return f"the loader raised {unindented[-1][:400]}"
    return f"the loader raised {type(error).__name__}: {' '.join(text.split())[:400]}"


def _connections() -> list[int]:
    """The descriptors of this process's sockets, pipes and event queues."""
    found = []
    for descriptor in map(
        int, os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")
    ):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO, 0):
                found.append(descriptor)
    return found


def _detach(connections: list[int], offsets: dict[int, int], root: object, seconds: float) -> None:
    global in_child
    in_child = True
    os.setpgid(0, 0)  # so that one signal ends the workers too
    gc.freeze()  # the parent's garbage must not run its finalizers here
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGALRM:
            signal.signal(number, signal.SIG_DFL)
    signal.alarm(int(min(seconds, 1e6)) + 5)  # in case the parent is killed
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2, *connections):
        os.dup2(nothing, descriptor)
    sys.stdout = sys.stderr = open(nothing, "w")  # noqa: SIM115
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    open_files.separate_offsets(offsets)
    for find in walk(root, io.FileIO):
        file = find.value
        if not file.closed and file.readable() and file.writable() and open_files.can_reopen(file):
            own = open_files.reopen(file, file.tell())
            os.dup2(own.fileno(), file.fileno())
    if sys.platform == "linux":
        _copy_shared_memory()
    if dist.is_available():
        for name in filter(_COLLECTIVE.match, dir(dist.ProcessGroup)):
            setattr(dist.ProcessGroup, name, _refuse_collective)


def _refuse_collective(*arguments: Any, **named: Any) -> NoReturn:
    raise CollectiveRefused("it talks to other ranks, which a check must not do")


class CollectiveRefused(Exception):
    """The other ranks would take a child's message for its parent's."""


def _copy_shared_memory() -> None:
    """Replace shared memory by copies at the same addresses, which our own workers will share."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    regions = [
        (int(end, 16) - int(start, 16), int(start, 16)) for start, end in _SHARED.findall(maps)
    ]
    libc = ctypes.CDLL(None)
    left = _MOST_COPIED_BYTES
    for size, address in sorted(regions):
        if (left := left - size) < 0:
            break
        content = ctypes.string_at(address, size)
        flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | 0x10  # MAP_FIXED
        access = mmap.PROT_READ | mmap.PROT_WRITE
        libc.mmap(
            ctypes.c_void_p(address), ctypes.c_size_t(size), access, flags, -1, ctypes.c_long(0)
        )
        ctypes.memmove(address, content, size)
