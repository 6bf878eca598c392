"""The parent's handle on one worker process."""

import contextlib
import functools
import io
import multiprocessing.process
import operator
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Iterable
from multiprocessing import forkserver, reduction, resource_tracker
from typing import Any, NamedTuple

import psutil

from pinlane.processes import child, signals
from pinlane.processes.channel import ParentEnd, WorkerEnd
from pinlane.processes.exits import UNKNOWN_EXIT_CODE, ExitWatcher
from pinlane.processes.pickling import PickledCall, SharedPickle
from pinlane.system import descriptors
from pinlane.system.forks import in_child
from pinlane.system.mappings import shared_file
from pinlane.system.weak_set import ThreadSafeWeakSet

GRACE_SECONDS = 5.0  # as long as torch's loader lets a busy worker finish

_FATAL_ERRORS = {
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
    "Aborted": signal.SIGABRT,
}
_HINTS: dict[int, str] = {
    signal.SIGKILL: "The system's out-of-memory killer sends this signal: check `dmesg` or the "
    "container's memory limit, and lower num_workers, prefetch_factor or batch_size.",
    signal.SIGBUS: "A mapped file may have shrunk, or its file system may be full.",
}
_LOST_STATUS = (
    f"{UNKNOWN_EXIT_CODE} also stands for an exit status that was lost, as when this program "
    "ignores SIGCHLD or reaps children itself. The worker may have been killed: check `dmesg`."
)


class ExitReport(NamedTuple):
    """Why a worker ended."""

    headline: str
    """The sentence that torch's loader would use."""
    evidence: str
    """A hint and the crash's stacks, where there are any."""


class Process:
    """One worker process and the channel to it. `start` makes these."""

    channel: ParentEnd
    pid: int

    def __init__(self, job: object) -> None:
        self.stuck = False
        """True once the worker has missed a deadline. It is then killed without a grace period."""
        self._job = job  # a lock in it is unlinked when it dies, maybe before the worker opens it
        self._files: list[io.FileIO | socket.socket] = []
        self._log: io.FileIO | None = None
        self._process: Any = None
        self._watcher: ExitWatcher | None = None
        self._exit_code: int | None = None
        self._final_log: str | None = None
        _running.add(self)

    def is_alive(self) -> bool:
        return (watcher := self._watcher) is not None and watcher.poll() is None

    def private_bytes(self) -> int | None:
        """Memory that the worker shares with no other process: now, or when it ended."""
        if self._final_log is None:
            return child.private_bytes(self.pid)
        found = re.search(child.MEMORY_PREFIX + r"(\d+)", self._final_log)
        return int(found[1]) if found else None

    def stack(self) -> str:
        """Return the worker's current Python stack, as text."""
        start = len(self._read_log())
        if self._watcher is not None:
            self._watcher.send_signal(child.STACK_SIGNAL)
        text = ""
        tries = 25
        for _ in range(500):
            used = self._cpu_if_runnable()
            time.sleep(0.02)
            if used is not None and used == self._cpu_if_runnable():
                continue  # on a busy host, it is still waiting for a core
            before = text
            text = self._read_log()[start:]
            tries -= 1
            if (text and text == before) or not tries:
                break
        if text := self._read_log()[start:].strip():
            return text
        return "(no stack: the worker is stopped, still starting, or blocked in the kernel)"

    def exit_report(self) -> ExitReport:
        """Reap a worker that has failed, and say what happened to it."""
        self.reap(time.monotonic() + 1)
        text = re.sub(child.MEMORY_PREFIX + r"\d+\n", "", self._final_log or "")
        code = self._exit_code or 0
        _, fatal, crash = text.partition("Fatal Python error: ")
        if number := _FATAL_ERRORS.get(crash.partition("\n")[0]) or max(-code, 0):
            headline = f"is killed by signal: {signal.strsignal(number)}."
            hint = _HINTS.get(number, "")
        else:
            headline = f"exited unexpectedly with exit code {code}."
            hint = _LOST_STATUS if code == UNKNOWN_EXIT_CODE else ""
        crash = re.sub(r"\nExtension modules: .*\n", "", fatal + crash)
        evidence = f"{hint}\n{crash.strip()}".strip()
        return ExitReport(f"DataLoader worker (pid {self.pid}) {headline}", evidence)

    def reap(self, deadline: float) -> None:
        """Wait for the worker to end, and kill it at the deadline. It then writes to no slot.

        If this is interrupted, calling it again finishes the work.
        """
        if self._final_log is not None and not self._files:
            return
        try:
            if (watcher := self._watcher) is not None and not self.stuck:
                watcher.wait(deadline - time.monotonic())
        finally:
            self._kill()
            with signals.ctrl_c_deferred():  # multiprocessing's finalizers would swallow it
                self._release()

    def _launch(self, context: Any, load: Callable[[], Any] | PickledCall) -> None:
        """Start the process. `load`, once it is in the worker, gives the job and its argument."""
        trainer = signals.TrainerSignals.now()
        theirs: list[Any] = []
        try:
            ours, their_socket = socket.socketpair()
            lifeline, held_end = map(io.FileIO, os.pipe(), "rw")
            self._files += [ours, held_end]
            theirs += [their_socket, lifeline]
            self._log = io.FileIO(shared_file())
            self._files += [self._log]
            theirs += [io.FileIO(os.dup(self._log.fileno()))]
            self.channel = ParentEnd(ours)
            files = [file.fileno() if forks(context) else _PassedFile(file) for file in theirs]
            self._process = context.Process(
                target=child.main, args=(load, trainer, *files), daemon=True
            )
            name = self._process.name
            if not forks(context):
                self._process.name = _NameThatBlocksSignals(name)
            signal.pthread_sigmask(signal.SIG_BLOCK, signals.HELD)
            self._process.start()
            self._watch()
            self._process.name = name
            for file in theirs:
                file.close()
            signals.set_blocked(trainer.blocked)
        except BaseException:
            self._files += theirs  # for `reap` to close
            signals.set_blocked(trainer.blocked)
            raise

    def _watch(self) -> None:
        """Replace multiprocessing's `Popen` with an `ExitWatcher`, if the process has started."""
        if self._watcher is None and (popen := getattr(self._process, "_popen", None)) is not None:
            self.pid = popen.pid
            self._process._popen = self._watcher = ExitWatcher(popen)

    def _kill(self) -> None:
        self._watch()
        if (watcher := self._watcher) is not None:
            watcher.kill()
            watcher.wait()
            self._exit_code = watcher.returncode

    def _release(self) -> None:
        """Keep the log, and close every descriptor of a worker that has ended."""
        if self._final_log is None:
            self._final_log = self._read_log()
        if self._watcher is not None:
            self._process.close()
        if self._process is not None:
            # This weak set's callback is Python code, which would swallow an interrupt.
            vars(multiprocessing.process)["_dangling"].discard(self._process)
        self._process = self._watcher = self._job = None
        self._close_files()

    def _cpu_if_runnable(self) -> float | None:
        """Return the CPU time that the worker has used, unless it sleeps, is stopped or is gone."""
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self.pid)
            if worker.status() == psutil.STATUS_RUNNING:
                return float(sum(worker.cpu_times()))
        return None

    def _read_log(self) -> str:
        if self._log is None or self._log.closed:
            return ""
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")

    def _close_files(self) -> None:
        for file in self._files:
            file.close()
        self._files = []


def forks(context: Any) -> bool:
    """Whether this multiprocessing context starts its processes by forking the caller."""
    return bool(context.get_start_method() == "fork")


def start(
    context: Any, job: Callable[[WorkerEnd, Any], None], arguments: list[Any]
) -> list[Process]:
    """Start one process for each argument, running `job(channel, argument)`.

    Under spawn and forkserver the job is pickled once, and this returns without waiting for the
    workers' imports. If it fails or is interrupted, it leaves nothing running.
    """
    descriptors.reserve_standard()
    started: list[Process] = []
    try:
        if forks(context):
            for argument in arguments:
                started += [Process(job)]
                with signals.ctrl_c_deferred():
                    started[-1]._launch(context, functools.partial(tuple, (job, argument)))
        else:
            _start_from_pickle(context, job, arguments, started)
    except BaseException:
        stop(started, grace=0)
        raise
    return started


def _start_from_pickle(
    context: Any, job: object, arguments: list[Any], started: list[Process]
) -> None:
    """`start` for spawn and forkserver. Each process is added to `started` before it runs."""
    # multiprocessing's own helper processes start first, or they would inherit blocked signals.
    resource_tracker.ensure_running()
    if context.get_start_method() == "forkserver":
        forkserver.ensure_running()
    pickled = SharedPickle(job, many_readers=True)
    with pickled.file:
        for argument in arguments:
            started += [Process(job)]
            call = PickledCall(pickled, argument)
            with call.own.file, signals.ctrl_c_deferred():
                started[-1]._launch(context, call)


def stop(processes: Iterable[Process], grace: float = GRACE_SECONDS) -> None:
    """End the workers. Each may finish its batch, so that a dataset rarely leaves half a file."""
    processes = list(processes)
    try:
        for process in processes:
            if process.is_alive() and grace:
                with contextlib.suppress(OSError):  # works even if a fork has a duplicate
                    process.channel.socket.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + grace
        for process in processes:
            process.reap(deadline)
    except BaseException:
        for process in processes:
            process.reap(0)
        raise


class _InChild:
    """Unpickles as the result of a call, which is made in the new process."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _PassedFile:
    """Unpickles as the new process's own descriptor of an open file."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("detach"), (reduction.DupFd(self._file.fileno()),)


class _NameThatBlocksSignals(str):
    """A process name that blocks signals when it is unpickled.

    A child of the fork server does not inherit our signal mask, and its name is all of ours that
    it reads before it spends seconds importing the script.
    """

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        block = _InChild(signal.pthread_sigmask, signal.SIG_BLOCK, signals.HELD)
        return operator.getitem, ((block, str(self)), 1)


_running = ThreadSafeWeakSet[Process]()


@in_child
def _abandon() -> None:
    """Close the workers' descriptors in a forked child, or they would outlive the trainer."""
    for process in _running:
        process._close_files()
        if process._watcher is not None:
            process._watcher.abandon()
    _running.clear()
