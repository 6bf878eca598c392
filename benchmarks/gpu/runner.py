"""Run measurements in another process, so that a crash or a hang costs only one row."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from unittest import mock

from benchmarks.gpu.table import Result

NOTE_LENGTH = 300


def _serve(pipe: Connection) -> None:
    os.setpgid(0, 0)  # so that its workers can be stopped with it
    faulthandler.enable()
    while True:
        try:
            timeout = pipe.recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(0.95 * timeout)  # shows where a row hangs
        try:
            result = pipe.recv()()  # receiving it imports torch, which can fail too
        except Exception as error:
            traceback.print_exc()
            result = Result(note=f"FAILED: {type(error).__name__}: {error}"[:NOTE_LENGTH])
        faulthandler.cancel_dump_traceback_later()
        pipe.send(result)


class Runner:
    """A new interpreter that runs one measurement after another.

    Importing torch and starting CUDA take longer than a row, so rows share it. After a failure it
    should be closed, because a CUDA error can spoil every later call.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        with mock.patch.dict(os.environ, environment):
            self._process.start()
        theirs.close()

    def run(self, measure: Callable[[], Result], timeout: float) -> Result:
        """Return the result, or one without a value that says what went wrong."""
        try:
            self._pipe.send(timeout)
            self._pipe.send(measure)
            if self._pipe.poll(timeout):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(1)
        if (code := self._process.exitcode) is not None:
            return Result(note=f"FAILED: its process ended with exit code {code}")
        return Result(note=f"FAILED: no result within {timeout:.0f} s")

    def close(self) -> None:
        """End the process and its workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # in case it has no group of its own yet
        self._process.join(5)
        self._pipe.close()
