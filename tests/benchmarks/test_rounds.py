"""Which trials run in which round, a figure's spread, and the watch on other programs."""

import os
import sys
import time
import types

import psutil
import pytest

from benchmarks import harness, quiet
from benchmarks.figure import Figure


def test_only_rivals_far_behind_stop_after_the_first_round(monkeypatch):
    speeds = {"w/ours": [1, 1], "w/fast": [10, 2], "w/near": [9, 4], "w/slow": [7]}
    monkeypatch.setattr(harness.multiprocessing, "set_forkserver_preload", lambda names: None)
    monkeypatch.setattr(harness, "isolated", lambda name, *_: {"speed": speeds[name].pop(0)})
    readings = harness.in_turns(dict.fromkeys(speeds), 2, rivals=[["w/fast", "w/near", "w/slow"]])
    assert [len(rounds) for rounds in readings.values()] == [2, 2, 2, 1]
    assert readings.best("w", ["fast", "near", "slow", "absent"], "speed") == ("near", 6.5)


def test_a_ratios_spread_is_that_of_its_rounds():
    ours = Figure.median([9, 11])
    assert (ours, ours.spread) == (10, 0.1)
    assert (ours / Figure.median([18, 22])).spread == 0
    assert (2 * (1 / ours - 1)).rounds == pytest.approx([2 / 9 - 2, 2 / 11 - 2])


def test_the_watch_counts_other_programs_but_not_its_own(monkeypatch):
    me = psutil.Process()
    monkeypatch.setattr(psutil, "process_iter", lambda: [me])
    monkeypatch.setattr(psutil, "cpu_times", lambda: types.SimpleNamespace(steal=0))
    own = quiet.Others()
    assert quiet.run_watched([sys.executable, "-Sc", "raise SystemExit(3)"]) == (3, 0)

    class Stranger:
        """Stands in for the watcher, so that this process counts as another program."""

        def children(self, recursive):
            return []

    def look_as_stranger(call):
        with monkeypatch.context() as patch:
            patch.setattr(
                quiet, "psutil", types.SimpleNamespace(**vars(psutil) | {"Process": Stranger})
            )
            return call()

    others = look_as_stranger(quiet.Others)
    until = sum(os.times()[:2]) + 0.1
    while sum(os.times()[:2]) < until:
        time.process_time()
    own.look()
    look_as_stranger(others.look)
    assert own.seconds == 0
    assert others.seconds >= 0.05
