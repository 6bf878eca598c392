"""What a worker does first: tie its life to the parent's, and prepare to explain a crash."""

import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

import psutil

from pinlane.processes import signals
from pinlane.processes.channel import WorkerEnd
from pinlane.system import descriptors, forks
from pinlane.system.mappings import libc

STACK_SIGNAL = signal.SIGURG  # ignored by default, so harmless before the worker is ready
MEMORY_PREFIX = "private bytes: "
_SIGNAL_STACK_BYTES = 1 << 20
_kept: list[object] = []  # what must live as long as the process


def main(
    load: Callable[[], tuple[Any, Any]],
    trainer: signals.TrainerSignals,
    channel: int,
    lifeline: int,
    log: int,
) -> None:
    """A worker's entry point. It begins with signals blocked.

    Args:
        load: Gives the job and its argument.
        trainer: The trainer's signal settings.
        channel: The descriptor of the socket to the trainer.
        lifeline: The descriptor of a pipe that closes when the trainer ends.
        log: The descriptor of a file for crash reports, which the trainer reads.
    """
    forks.is_worker = True
    gc.freeze()  # collecting the parent's objects would copy their pages and run their finalizers
    descriptors.reserve_standard()
    for descriptor in (channel, lifeline, log):
        os.set_inheritable(descriptor, False)
    _die_with_parent(lifeline)
    job, argument = load()  # first, since the modules that it imports may install handlers
    gc.freeze()
    signals.install_worker_handlers(trainer)
    _report_crashes(log)
    sock = socket.socket(fileno=channel)
    began = time.monotonic()
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            job(WorkerEnd(sock), argument)
    finally:
        sock.detach()  # left open to the end, since the trainer takes its closing for our death
    if time.monotonic() - began > 1:  # measuring takes ten milliseconds, too long for a short epoch
        os.write(log, f"{MEMORY_PREFIX}{private_bytes(os.getpid())}\n".encode())


def private_bytes(pid: int) -> int | None:
    """Return how many bytes of memory the process shares with no other."""
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except psutil.Error:
        return None


def _die_with_parent(lifeline: int) -> None:
    """Have this process killed when the pipe `lifeline` closes, as it does when the parent dies."""
    if sys.platform == "linux":
        # The kernel does the killing, so it works when the worker is stuck holding the GIL.
        # PR_SET_PDEATHSIG would fire when the parent's *thread* ends.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        if wait([lifeline], 0):
            os._exit(0)
    else:
        threading.Thread(target=lambda: wait([lifeline]) and os._exit(0), daemon=True).start()


def _report_crashes(log: int) -> None:
    """Have a crash write its stacks to the log, and STACK_SIGNAL the current ones."""
    faulthandler.disable()
    faulthandler.unregister(STACK_SIGNAL)
    has_backtrace = sys.platform == "linux" and hasattr(libc, "backtrace_symbols_fd")
    if has_backtrace:
        _report_native_frames(log)
    # It writes the Python stack and then passes the signal to the handler installed before it.
    faulthandler.enable(log, all_threads=True)
    faulthandler.register(STACK_SIGNAL, log, all_threads=True)
    if has_backtrace:  # faulthandler's own signal stack is too small to run Python on
        stack = libc.mmap(None, _SIGNAL_STACK_BYTES, 3, 0x22, -1, 0)  # read-write, anonymous
        libc.sigaltstack((ctypes.c_ssize_t * 3)(stack, 0, _SIGNAL_STACK_BYTES), None)


def _report_native_frames(log: int) -> None:
    """Install a handler for crashes that writes glibc's backtrace to the log."""
    frames = (ctypes.c_void_p * 48)()
    # PyDLL keeps the GIL, so no other thread carries on in a process that is broken.
    held: Any = ctypes.PyDLL(None)
    alarm = held.alarm
    backtrace = held.backtrace
    write_frames = held.backtrace_symbols_fd
    write = held.write
    install = held.signal
    send = held["raise"]
    backtrace(frames, 1)  # loads the unwinder now, while malloc still works

    @ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator]
    def handler(number: int) -> None:
        # Running Python here is a gamble. If it hangs the alarm ends it, and either way the
        # parent reads the true signal from what faulthandler has already written.
        install(signal.SIGALRM, None)
        alarm(1)
        for fatal in signals.CRASHES:
            install(fatal, None)
        write(log, b"\nNative frames:\n", 16)
        write_frames(frames, backtrace(frames, len(frames)), log)
        send(number)

    _kept.append(handler)
    for fatal in signals.CRASHES:
        install(fatal, handler)
