"""Knowing whether a child process has ended, even when something else reaps it."""

import contextlib
import math
import os
import signal
import time
from multiprocessing.connection import wait
from typing import Any

import psutil

UNKNOWN_EXIT_CODE = 255
"""What multiprocessing itself reports when its fork server has died and the status is lost."""


class ExitWatcher:
    """Takes the place of a multiprocessing process's `Popen`, whose methods it has.

    With SIGCHLD ignored, or a handler that reaps, the original calls a dead child alive for ever
    and signals its pid, which may be another process's by then. Once the fork server has been
    killed, it calls living children dead. psutil tells processes apart by their starting times.
    """

    def __init__(self, popen: Any) -> None:
        self.pid: int = popen.pid
        self.sentinel: int = popen.sentinel
        self.returncode: int | None = None
        self._popen = popen
        self._parent = os.getpid()
        self._identity: psutil.Process | None = None
        with contextlib.suppress(psutil.Error, OSError):  # reaped already, or no descriptor left
            self._identity = psutil.Process(self.pid)

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        """The exit code, negative for a signal, or None while the process runs."""
        if self.returncode is None:
            if self._parent != os.getpid():  # a fork of the trainer must leave the workers alone
                self.returncode = UNKNOWN_EXIT_CODE
            elif self._popen.method == "forkserver":
                self.returncode = self._ask_fork_server()
            else:
                self.returncode = self._ask_kernel()
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        """`poll`, after waiting up to `timeout` seconds for the process to end."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        pause = 0.0001
        while self.poll() is None and (left := deadline - time.monotonic()) > 0:
            # The sentinel is only a hint. The worker's own subprocess may hold it open, and it
            # closes a moment before the process can be reaped.
            if wait([self.sentinel], min(left, 0.05)):
                time.sleep(pause)
                pause = min(pause * 1.5, 0.01)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None and self._pid_is_ours():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    terminate = (
        kill  # multiprocessing calls this at exit and waits, but a worker may survive SIGTERM
    )

    def close(self) -> None:
        self._popen.close()

    def abandon(self) -> None:
        """In a forked child: close the pipes that multiprocessing keeps for this process."""
        finalizer = getattr(self._popen, "finalizer", None)
        if finalizer is not None and finalizer.still_active():
            for descriptor in finalizer._args:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
            finalizer.cancel()

    def _ask_kernel(self) -> int | None:
        if not self._pid_is_ours():
            return UNKNOWN_EXIT_CODE
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            return UNKNOWN_EXIT_CODE
        return os.waitstatus_to_exitcode(status) if pid else None

    def _ask_fork_server(self) -> int | None:
        code: int | None = self._popen.poll()
        if code == UNKNOWN_EXIT_CODE and self._identity is not None and self._pid_is_ours():
            with contextlib.suppress(psutil.NoSuchProcess):
                if self._identity.status() != psutil.STATUS_ZOMBIE:
                    return None
        return code

    def _pid_is_ours(self) -> bool:
        try:
            return self._identity is None or self._identity.is_running()
        except OSError:  # no descriptor left to read /proc with; `waitpid` still has its say
            return True
