"""The scheduler and its window as a state machine, over an executor that follows a script."""

import warnings
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from pinlane import DataLoader
from pinlane.loader import engine
from pinlane.loader.executors.base import Executor, Suspect
from pinlane.loader.replay.worker_position import WorkerPosition
from pinlane.loader.scheduling.window import WINDOW_BYTES, AdaptiveWindow

LENGTH, BAD = 23, 7


class ScriptedExecutor(Executor):
    """A fake with no processes. The test says which task is done when, and which worker dies."""

    def __init__(self, options, delivery, recorder):
        super().__init__(options, delivery, recorder)
        self.count = options.num_workers
        self.open, self.finished, self.submitted = [], [], []

    def begin(self, epochs, progress):
        self.submitted = []

    def positions(self):
        return [WorkerPosition()] * self.count

    def submit(self, task):
        self.open.append(task)
        self.submitted.append(task)

    def cancel(self, tasks):
        tasks = set(tasks)
        self.open = [task for task in self.open if task not in tasks]
        self.finished = [task for task in self.finished if task not in tasks]

    def finish(self, place):
        self.finished.append(self.open.pop(place % len(self.open)))

    def poll(self, seconds):
        if seconds and not self.finished:
            self.finish(-1)  # the newest, which is the worst order. It fails if none is open.

    def collect(self, news):
        done, self.finished = self.finished, []
        for task in done:
            task.done = True
            if task.batch.indices == [BAD]:
                task.error = KeyError(BAD)
        return done

    def take(self, task):
        assert task.done
        return task.batch.indices[0]

    def restart(self, suspect):
        pass


class Machine(RuleBasedStateMachine):
    @initialize(
        workers=st.integers(1, 4),
        factor=st.integers(1, 3),
        in_order=st.booleans(),
        seed=st.sampled_from([None, 0]),
    )
    def start(self, workers, factor, in_order, seed):
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(engine, "ProcessExecutor", ScriptedExecutor)
        self.loader = DataLoader(
            range(LENGTH),
            num_workers=workers,
            prefetch_factor=factor,
            in_order=in_order,
            seed=seed,
            persistent_workers=True,
            max_worker_restarts=10**6,
        )
        self.deaths = 0
        self.begin_epoch()

    @rule()
    def begin_epoch(self):
        self.batches, self.seen = iter(self.loader), []
        self.scheduler = self.batches._scheduler
        self.executor = self.scheduler.executor

    @rule(place=st.integers(0, 11))
    def a_task_is_done(self, place):
        if self.executor.open:
            self.executor.finish(place)

    @rule()
    def a_worker_dies(self):
        self.executor.lost.append(Suspect(SimpleNamespace(id=0), "It died."))
        self.deaths += 1

    @rule(steps=st.integers(1, 12))
    def take(self, steps):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            for _ in range(steps):
                try:
                    self.seen.append(next(self.batches))
                except KeyError:
                    self.seen.append(BAD)
                except StopIteration:
                    assert sorted(self.seen) == list(range(LENGTH))

    @invariant()
    def each_batch_comes_once_and_in_order(self):
        assert len(set(self.seen)) == len(self.seen)
        assert not self.loader.in_order or self.seen == list(range(len(self.seen)))

    @invariant()
    def the_window_holds(self):
        depth = self.loader.prefetch_factor * self.loader.num_workers
        issued = [task.batch.indices[0] for task in self.executor.submitted]
        assert issued == list(range(len(issued)))
        assert len(issued) - len(self.seen) == len(self.scheduler.pending) <= depth
        if self.loader.seed is None and self.loader.in_order:  # torch's rule
            assert len(issued) == min(len(self.seen) + depth, LENGTH)
            workers = [task.worker for task in self.executor.submitted]
            assert workers == [number % self.loader.num_workers for number in issued]

    @invariant()
    def each_death_is_one_restart(self):
        assert self.scheduler.recorder.restarts + len(self.executor.lost) == self.deaths

    def teardown(self):
        if hasattr(self, "patch"):
            self.patch.undo()


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=60, stateful_step_count=25)


def grown(workers, concurrency=1, whole=False, factor=None, nbytes=1, samples=16):
    """A window's size at first, and after growing as far as it will."""
    window = AdaptiveWindow(workers, concurrency, whole, factor, limit=1000)
    window.note_samples(samples)
    window.note_bytes(nbytes)
    first = window.size
    for _ in range(1000):
        window.grow(workers)
    return first, window.size


def test_an_adaptive_window_has_bounds():
    assert grown(16) == (20, 96)
    assert grown(16, factor=2) == (20, 32)
    assert grown(16, factor=1) == (16, 16)
    assert grown(4, concurrency=32, whole=True) == (132, 148)
    assert grown(4, concurrency=32, whole=True, nbytes=WINDOW_BYTES // 20) == (20, 20)
    assert grown(4, nbytes=WINDOW_BYTES) == (5, 5)
    assert grown(64, concurrency=64, samples=1) == (1000, 1000)
