"""Signals: holding them back while a worker starts, and what a worker does with them.

A scheduler signals every process of a job. If the trainer handles the signal it needs its workers
to reach its checkpoint, and if it does not, it dies and they follow. So a worker dies of a signal
only when the trainer would.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pinlane.system.mappings import libc

CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_NEVER_HELD = {*CRASHES, signal.SIGKILL, signal.SIGSTOP, signal.SIGTRAP, signal.SIGSYS}
HELD = frozenset(map(int, signal.valid_signals() - _NEVER_HELD))
"""The signals that are blocked from a worker's birth until its own handlers are in place."""

_ENDING_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "VTALRM", "XCPU", "PWR")
_ENDING = {getattr(signal, f"SIG{name}", signal.SIGTERM) for name in _ENDING_NAMES} | set(
    range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1)
)
"""The signals that are sent to jobs and that end a process which has no handler."""


@dataclass(frozen=True)
class TrainerSignals:
    """The trainer's signal settings at the time when it started a worker."""

    pid: int
    handled: frozenset[int]
    blocked: frozenset[int]

    @classmethod
    def now(cls) -> "TrainerSignals":
        handled = frozenset(n for n in HELD if signal.getsignal(n) not in (signal.SIG_DFL, None))
        return cls(os.getpid(), handled, frozenset(signal.pthread_sigmask(signal.SIG_BLOCK, ())))

    def survives(self, number: int) -> bool:
        """Whether the trainer handles or ignores the signal, or did so when the worker started."""
        if number == signal.SIGINT or number in self.handled:
            return True
        try:
            lines = Path(f"/proc/{self.pid}/status").read_bytes().splitlines()
        except OSError:  # only Linux tells. A worker that lives on still ends with the trainer.
            return True
        masks = [int(line[7:], 16) for line in lines if line.startswith((b"SigCgt:", b"SigIgn:"))]
        return not masks or any(mask >> (number - 1) & 1 for mask in masks)


def install_worker_handlers(trainer: TrainerSignals) -> None:
    """Replace every handler that came from the trainer or its script, then unblock signals."""
    worker = os.getpid()

    # Unlike SIG_IGN, a handler is not passed on to the programs that a dataset runs.
    def handler(number: int, _: object) -> None:
        if os.getpid() != worker or not trainer.survives(number):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        current = signal.getsignal(number)
        if callable(current) and (number not in HELD or number == signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        elif callable(current) or (number in _ENDING and current != signal.SIG_IGN):
            signal.signal(number, handler)
    set_blocked(trainer.blocked)


def set_blocked(numbers: Iterable[int]) -> None:
    """Block exactly these signals in this thread."""
    signal.pthread_sigmask(signal.SIG_SETMASK, numbers)


@contextlib.contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Run the handler of SIGINT after this block, for short steps that cannot be undone halfway.

    Blocking the signal would not do: the kernel would hand it to another thread, and Python
    would still run the handler in this one.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    arrived = []
    # `signal.signal` also overwrites the flags, and any handler that a native library has set.
    native = ctypes.create_string_buffer(512)  # larger than any system's struct sigaction
    libc.sigaction(signal.SIGINT, None, native)
    try:
        signal.signal(signal.SIGINT, lambda _, frame: arrived.append(frame))
        yield
    finally:
        try:
            signal.signal(signal.SIGINT, handler)
        except BaseException:  # another signal's handler raised first
            signal.signal(signal.SIGINT, handler)
            raise
        finally:
            libc.sigaction(signal.SIGINT, native, None)
        if arrived:
            handler(signal.SIGINT, arrived.pop())
