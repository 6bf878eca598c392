"""What workers do with signals. Each trainer is a script that leads its own process group."""

import multiprocessing
import os
import signal
import textwrap

import pytest

from pinlane.processes import process
from tests.processes import jobs
from tests.support import run_python

METHODS = ["fork", "spawn", "forkserver"]
HEADER = """
import os, signal, sys, time
from pinlane.processes import process
from tests.processes import jobs
NUMBERS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT,
           signal.SIGXCPU, signal.SIGALRM, signal.SIGRTMIN + 1, signal.SIGWINCH]
def handle():
    for number in NUMBERS:
        signal.signal(number, lambda *_: os.write(1, b"%d " % os.getpid()))
def signal_the_job():
    assert os.getpgrp() == os.getpid()
    for number in NUMBERS:
        os.killpg(os.getpid(), number)
"""


def run_trainer(method, code, on_import=""):
    """Run `code` as a script's main part, and check that only the trainer ran its handlers."""
    main = f"os.setpgid(0, 0)\ncontext = multiprocessing.get_context({method!r})\n"
    main += textwrap.dedent(code) + "print(os.getpid())"
    guarded = f"if __name__ == '__main__':\n{textwrap.indent(main, '    ')}"
    pids = run_python(f"{HEADER}{on_import}\n{guarded}").stdout.split()
    assert len(pids) > 1
    assert len(set(pids)) == 1


@pytest.mark.parametrize("method", METHODS)
def test_workers_outlive_signals_that_the_trainer_handles_later_and_end_with_it(method):
    run_trainer(
        method,
        """
        [idle] = process.start(context, jobs.echo, [0])
        [busy] = process.start(context, jobs.busy, [0])
        jobs.reply(idle), jobs.reply(busy)
        handle()
        signal_the_job()
        time.sleep(0.2)
        assert jobs.answers(idle) and idle.is_alive() and busy.is_alive()
        """,
    )


@pytest.mark.parametrize("method", METHODS)
def test_handlers_of_the_script_never_run_in_a_worker_that_is_starting(method):
    run_trainer(
        method,
        """
        context.set_forkserver_preload([])  # or newer Pythons import the script in the fork server
        [worker] = process.start(context, jobs.echo, [7])
        time.sleep(0.2)
        signal_the_job()
        assert jobs.reply(worker) == 7
        signal_the_job()
        assert jobs.answers(worker)
        process.stop([worker])
        """,
        on_import="handle()\nif __name__ != '__main__': time.sleep(0.5)",
    )


def test_signal_just_after_the_fork_reaches_neither_handler_nor_wakeup_descriptor():
    run_trainer(
        "fork",
        """
        handle()
        reader, writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writer)
        os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGUSR1))
        [worker] = process.start(context, jobs.echo, [7])
        assert jobs.reply(worker) == 7
        signal.raise_signal(signal.SIGHUP)
        assert os.read(reader, 99) == bytes([signal.SIGHUP])
        """,
    )


def test_worker_that_alone_gets_an_unhandled_sigterm_is_reported():
    [worker] = process.start(multiprocessing.get_context("fork"), jobs.busy, [None])
    jobs.reply(worker)
    os.kill(worker.pid, signal.SIGTERM)
    while worker.is_alive():
        pass
    assert worker.exit_report().headline.endswith("is killed by signal: Terminated.")


def test_children_of_a_worker_can_still_be_terminated():
    def terminate_a_child():
        if (pid := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        [worker] = process.start(
            multiprocessing.get_context("fork"), jobs.call, [terminate_a_child]
        )
    finally:
        signal.signal(signal.SIGTERM, before)
    assert jobs.reply(worker) == -signal.SIGTERM
    process.stop([worker])
