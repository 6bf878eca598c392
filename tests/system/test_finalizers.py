import gc
import signal
import sys

import pytest

from pinlane.system.finalizers import on_death
from tests.support import run_python


class Thing:
    __hash__ = None


def carry_on():
    for _ in range(1000):
        pass


def test_function_runs_once_when_the_object_dies_even_in_a_cycle():
    calls, thing = [], Thing()
    thing.itself = thing
    on_death(thing, lambda: calls.append(1))
    gc.collect()
    assert calls == []
    del thing
    gc.collect()
    assert calls == [1]


def test_ctrl_c_reaches_the_caller_and_the_function_still_finishes():
    calls, things = [], [Thing()]

    def function():
        calls.append("began")
        if len(calls) == 1:
            signal.raise_signal(signal.SIGINT)
        calls.append("ended")

    on_death(things[0], function)
    with pytest.raises(KeyboardInterrupt):
        (things.clear(), carry_on())
    assert calls == ["began", "began", "ended"]


@pytest.mark.parametrize("at", [1, 2])
def test_interrupt_on_entering_the_finalizer_or_the_function_is_kept(at):
    calls, things, entered = [], [Thing()], []
    on_death(things[0], lambda: calls.append(1))

    def interrupt(frame, event, _):
        if event == "call" and (entered.append(frame.f_code) or len(entered) == at):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        (sys.setprofile(interrupt), things.clear(), sys.setprofile(None), carry_on())
    assert calls == [1]


def test_exit_from_a_signal_handler_keeps_its_status_and_nothing_runs_at_exit():
    result = run_python(
        """
        import os, signal, sys, time
        from pinlane.system.finalizers import on_death
        class Thing: pass
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(43))
        kept, dropped = Thing(), Thing()
        on_death(kept, lambda write=os.write: write(1, b"ran at exit"))
        on_death(dropped, lambda: signal.raise_signal(signal.SIGTERM))
        del dropped
        time.sleep(0)
        print("went on")
        """,
        check=False,
    )
    assert (result.returncode, result.stdout, result.stderr) == (43, "", "")


def test_an_objects_only_weak_reference_outlives_its_callback():
    # In a process of its own, because using a freed reference is a crash.
    source = """
        from pinlane.system.finalizers import on_death

        class Lonely:
            pass

        ended = []
        for _ in range(1000):
            on_death(Lonely(), lambda: ended.append(0))
        assert len(ended) == 1000
    """
    run_python(source)
