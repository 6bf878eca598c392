"""The parent's handle on one worker process."""

import contextlib
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

from pinlane.processes import child
from pinlane.processes.channel import ParentEnd, WorkerEnd
from pinlane.system import forks
from pinlane.system.census import Census
from pinlane.system.mappings import shared_file

GRACE_SECONDS = 5.0  # as long as stock lets a busy worker finish

_FATAL_ERRORS = {
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
    "Aborted": signal.SIGABRT,
}
_HINTS = {
    signal.SIGKILL: "The system's out-of-memory killer sends this signal: check `dmesg` or the "
    "container's memory limit, and lower num_workers, prefetch_factor or batch_size.",
    signal.SIGBUS: "A mapped file may have shrunk, or its file system may be full.",
}


class Process:
    def __init__(self, context: Any, serve: Callable[[WorkerEnd], None]) -> None:
        self.stuck = False
        """Set when it has missed a deadline, so that stopping it need not wait."""
        self._exit_code: int | None = None
        self._final_log: str | None = None
        ours, theirs = socket.socketpair()
        self.channel = ParentEnd(ours)
        their_lifeline, self._lifeline = context.Pipe(duplex=False)
        self._log = Connection(shared_file())
        their_log = Connection(os.dup(self._log.fileno()))
        _running.add(self)
        arguments = (serve, theirs, their_lifeline, their_log)
        self._process = context.Process(target=child.main, args=arguments, daemon=True)
        try:
            self._process.start()
        except BaseException:
            self._close_files()
            raise
        finally:
            for file in arguments[1:]:
                file.close()
        self.pid: int = self._process.pid

    def is_alive(self) -> bool:
        return self._final_log is None and bool(self._process.is_alive())

    def private_bytes(self) -> int | None:
        if self._final_log is None:
            return child.private_bytes(self.pid)
        found = re.search(child.MEMORY_PREFIX + r"(\d+)", self._final_log)
        return int(found[1]) if found else None

    def stack(self) -> str:
        """Where the worker is now."""
        start = len(self._read_log())
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, child.STACK_SIGNAL)
        text = ""
        for _ in range(25):
            time.sleep(0.02)
            text, before = self._read_log()[start:], text
            if text and text == before:
                return text.strip()
        return "(no stack: the worker is stopped, still starting, or blocked in the kernel)"

    def obituary(self) -> tuple[str, str]:
        """Reap a worker that has failed. Returns stock's sentence for it, and the evidence."""
        self.reap(time.monotonic() + 1)
        log = (self._final_log or "").rpartition(child.MEMORY_PREFIX)
        text, code = log[0] if log[1] else log[2], self._exit_code or 0
        _, fatal, crash = text.partition("Fatal Python error: ")
        if number := _FATAL_ERRORS.get(crash.partition("\n")[0]) or max(-code, 0):
            headline = f"is killed by signal: {signal.strsignal(number)}."
        else:
            headline = f"exited unexpectedly with exit code {code}."
        crash = re.sub(r"\nExtension modules: .*\n", "", fatal + crash)
        evidence = "\n".join(filter(None, (_HINTS.get(number), crash.strip())))  # type: ignore[call-overload]
        return f"DataLoader worker (pid {self.pid}) {headline}", evidence

    def reap(self, deadline: float) -> None:
        """Wait until the deadline, then kill. Afterwards it can write to no slot."""
        if self._final_log is not None:
            return
        try:
            # In steps: `join` sleeps on a pipe that the worker's own subprocess may hold open.
            while not self.stuck and self._process.is_alive() and time.monotonic() < deadline:
                self._process.join(0.05)
        finally:
            if self._process.is_alive():
                self._process.kill()
                self._process.join()
            self._exit_code, self._final_log = self._process.exitcode, self._read_log()
            self._close_files()
            with contextlib.suppress(ValueError):  # another thread reaped it first
                self._process.close()

    def _read_log(self) -> str:
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")

    def _close_files(self) -> None:
        for file in (self.channel.socket, self._lifeline, self._log):
            file.close()


def stop(processes: Iterable[Process], grace: float = GRACE_SECONDS) -> None:
    """Let each finish the batch in hand, so that a data set's half-written files are rare."""
    processes = list(processes)
    for process in processes:
        with contextlib.suppress(OSError):  # reaches the worker even if a fork has a duplicate
            process.channel.socket.shutdown(socket.SHUT_RDWR)
    deadline = time.monotonic() + grace
    try:
        for process in processes:
            process.reap(deadline)
    finally:
        for process in processes:  # after a Ctrl-C
            process.reap(0)


_running = Census[Process]()


@forks.in_child
def _abandon() -> None:
    """A child that kept these open would keep the workers alive after the parent's death."""
    for process in _running:
        process._close_files()
    _running.clear()
