"""Starting and stopping workers in hosts that are not tidy."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import time

import psutil
import pytest

from pinlane.processes import process
from tests.processes import jobs
from tests.support import children, descriptors, run_python

FORK = multiprocessing.get_context("fork")


def reap_everything(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


@pytest.fixture(params=[signal.SIG_IGN, reap_everything], ids=["ignored", "handler"])
def reaped_by_others(request):
    before = signal.signal(signal.SIGCHLD, request.param)
    yield
    signal.signal(signal.SIGCHLD, before)


def wait_until_gone(pid):
    while psutil.pid_exists(pid):
        time.sleep(0.01)


def test_workers_reaped_by_others_stop_without_a_stall_or_a_signal(reaped_by_others, monkeypatch):
    before, sent = descriptors(), []
    workers = process.start(FORK, jobs.echo, [0, 1])
    assert [jobs.reply(worker) for worker in workers] == [0, 1]
    with monkeypatch.context() as patch:
        patch.setattr(os, "kill", lambda *arguments: sent.append(arguments))
        process.stop(workers, grace=1000)  # longer than a test may take
    assert (sent, descriptors(), children()) == ([], before, [])


@pytest.mark.parametrize(
    ("number", "text"), [(signal.SIGKILL, "ignores SIGCHLD"), (signal.SIGABRT, "signal: Aborted")]
)
def test_death_is_reported_though_its_status_is_lost(reaped_by_others, number, text):
    [worker] = process.start(FORK, jobs.busy, [None])
    jobs.reply(worker)
    os.kill(worker.pid, number)
    wait_until_gone(worker.pid)
    assert not worker.is_alive()
    assert text in " ".join(worker.exit_report())


def test_exit_signals_no_pid_that_was_reaped():
    result = run_python("""
        import os, signal, time, psutil
        from pinlane.processes import process
        from tests.processes import jobs
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        dead, living = process.start(multiprocessing.get_context(), jobs.busy, [0, 1])
        os.kill(dead.pid, signal.SIGKILL)
        while psutil.pid_exists(dead.pid):
            time.sleep(0.01)
        def kill(pid, number, real=os.kill):
            print(pid == living.pid)
            if pid == living.pid:
                real(pid, number)
        os.kill = kill
    """)
    assert result.stdout == "True\n"


def test_exit_of_a_fork_of_the_trainer_leaves_the_workers_alone():
    run_python("""
        import os, sys
        from pinlane.processes import process
        from tests.processes import jobs
        [worker] = process.start(multiprocessing.get_context(), jobs.echo, [0])
        jobs.reply(worker)
        if (pid := os.fork()) == 0:
            process.stop([worker])
            sys.exit()
        os.waitpid(pid, 0)
        assert jobs.answers(worker)
    """)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_closed_standard_descriptors_are_never_taken(method):
    run_python(f"""
        import os
        from pinlane.processes import process
        from tests.processes import jobs
        def standard():
            return [os.readlink(f"/proc/self/fd/{{number}}") for number in range(3)]
        if __name__ == "__main__":
            os.closerange(0, 3)
            [worker] = process.start(multiprocessing.get_context({method!r}), jobs.call, [standard])
            assert jobs.reply(worker) == standard() == [os.devnull] * 3
    """)


def interrupt_at(position, really):
    """A profile function that interrupts this process at its call number `position`.

    A real SIGINT is sent at any call. A bare KeyboardInterrupt, as another signal's handler may
    raise, is injected at those that pinlane makes.
    """
    pid, count = os.getpid(), itertools.count()

    def profile(frame, event, builtin):
        caller = frame.f_back if event == "call" else frame
        if os.getpid() != pid or event not in ("call", "c_call") or builtin is sys.setprofile:
            return
        if not really and not caller.f_globals["__name__"].startswith("pinlane.processes"):
            return
        if next(count) == position:
            profile.fired = True
            sys.setprofile(None)
            if not really:
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)

    profile.fired = False
    return profile


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # a file that only its finalizer could close
@pytest.mark.parametrize(("really", "stride"), [(False, 1), (True, 7)])
@pytest.mark.parametrize("step", ["start", "stop"])
def test_interrupt_at_any_call_leaves_nothing_behind(step, really, stride):
    def state():
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        return descriptors(), psutil.Process().children(), mask, signal.getsignal(signal.SIGINT)

    gc.collect()
    before = state()
    for position in itertools.count(2, stride):  # `stop` cannot guard its own entry
        workers = process.start(FORK, jobs.echo, [0]) if step == "stop" else []
        profile, interrupted = interrupt_at(position, really), False
        try:
            sys.setprofile(profile)
            if step == "start":
                workers = process.start(FORK, jobs.echo, [0])
            else:
                process.stop(workers)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.setprofile(None)
        if not profile.fired:
            process.stop(workers)
            break
        if not interrupted:
            pytest.fail(f"the interrupt at call {position} was lost")
        process.stop(workers if step == "start" else [])
        assert state() == before, position
    assert position > 20


def test_failure_to_start_the_second_worker_stops_the_first():
    context = multiprocessing.get_context("spawn")
    process.stop(process.start(context, jobs.echo, []))  # multiprocessing starts its own helper
    before = descriptors(), psutil.Process().children()
    with pytest.raises(TypeError, match="generator"):
        process.start(context, jobs.echo, [0, (item for item in ())])
    assert (descriptors(), psutil.Process().children()) == before


def test_a_stack_is_awaited_from_a_worker_that_waits_for_a_core(monkeypatch):
    (worker,) = process.start(FORK, jobs.echo, [0])
    looks = itertools.count()
    real = process.Process._cpu_if_runnable

    def starved(self):
        """For longer than a sleeping worker would be waited for."""
        if (look := next(looks)) == 60:
            os.kill(worker.pid, signal.SIGCONT)
        return 0.0 if look <= 60 else real(self)

    try:
        assert jobs.reply(worker) == 0
        os.kill(worker.pid, signal.SIGSTOP)
        monkeypatch.setattr(process.Process, "_cpu_if_runnable", starved)
        assert "in echo" in worker.stack()
    finally:
        process.stop([worker], 0)
