"""The loader beside a device that lags, refuses or changes streams, on the simulated one."""

import os
import re
import threading
import time

import numpy as np
import pytest
import torch

import pinlane
from pinlane import DataLoader
from pinlane.accelerator import fences
from pinlane.loader.delivery import deliver, pacing, policy
from pinlane.testing import Sim
from tests.loader.datasets import Table, filled
from tests.memory.fakes import reserved, using


def firsts(copies):
    return [int(copy.view("i4")[0]) for copy in copies]


class Work:
    """Stands for a kernel. Queue it with `stream.wait_for`; it runs when something waits."""

    def __init__(self, run):
        self.wait = run

    def done(self):
        return False


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("ending", ["last batch", "break", "close", "drop", "another loader"])
def test_current_stream_fences_the_stream_that_next_saw(sim, persistent, ending):
    def make():
        options = {"num_workers": 2, "pin_memory": True, "persistent_workers": persistent}
        return DataLoader(Table(8, filled), fence="current_stream", **options)

    loader, copies, count = make(), [], 8 if ending == "last batch" else 3
    for side in (sim.new_stream(), sim.new_stream()):
        batches = iter(loader)
        with sim.use_stream(side):
            for _ in range(count):
                batch = next(batches)
                copies.append(sim.read_later(batch.data_ptr(), batch.nbytes))
        del batch, batches  # on the default stream, which is idle
        if ending == "close":
            loader.close()
        elif ending == "drop":
            loader = make()
        assert sum(1 for _ in (make() if ending == "another loader" else loader)) == 8
    sim.synchronize()
    assert firsts(copies) == [*range(count)] * 2


def test_current_stream_may_be_another_at_each_step(sim):
    streams, copies = [sim.new_stream() for _ in range(3)], []
    batches = iter(
        DataLoader(Table(30, filled), num_workers=2, pin_memory=True, fence="current_stream")
    )
    for step in range(30):
        with sim.use_stream(streams[step % 3]):
            batch = next(batches)
            copies.append(sim.read_later(batch.data_ptr(), batch.nbytes))
    sim.synchronize()
    assert firsts(copies) == list(range(30))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_never_finishes_costs_one_short_wait(workers, monkeypatch):
    monkeypatch.setattr(fences, "PATIENCE_SECONDS", 0.05)
    answered = threading.Event()

    class Busy(Sim):
        def record_fence(self):
            fence = super().record_fence()
            return fence if answered.is_set() else Work(lambda: (answered.wait(), fence.wait()))

    with using(Busy) as sim:
        pinlane.set_memory_limit("2MiB")
        loader = DataLoader(Table(60, filled), num_workers=workers, pin_memory=True)
        try:
            with pytest.warns(RuntimeWarning, match="not pinned"):
                assert [int(batch[0, 0]) for batch in loader] == list(range(60))
            assert 0.05 <= loader.stats().device_wait_seconds < 60 * 0.05
            loader.close()
        finally:
            answered.set()
        sim.synchronize()
        pinlane.empty_cache()
        assert reserved() == 0


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("length", [2, 20])
def test_a_trainer_that_runs_ahead_holds_few_batches_on_the_device(sim, workers, length):
    loader = DataLoader(Table(length, filled), num_workers=workers, device="sim")
    computed, ahead = [], []
    for _ in range(20 // length):
        for _ in loader:
            sim.current_stream().wait_for(Work(lambda: computed.append(True)))
            ahead.append(len(ahead) + 1 - len(computed))
    assert 2 <= max(ahead) <= 3


def test_a_consumer_that_never_finishes_does_not_stop_a_loader_with_a_device(sim, monkeypatch):
    monkeypatch.setattr(pacing, "PATIENCE_SECONDS", 0.05)
    answered = threading.Event()
    monkeypatch.setattr(sim.current_stream(), "record", lambda: Work(answered.wait))
    try:
        batches = list(DataLoader(Table(12, filled), num_workers=1, device="sim"))
    finally:
        answered.set()
    monkeypatch.undo()
    assert [int(batch.numpy()[0, 0]) for batch in batches] == list(range(12))


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "sim"}])
def test_time_waiting_for_the_device_is_not_time_waiting_for_data(sim, options):
    loader = DataLoader(Table(12, filled), num_workers=1, **options)
    began = time.perf_counter()
    for _ in loader:
        sim.current_stream().wait_for(Work(lambda: time.sleep(0.03)))
    stats = loader.stats()
    assert stats.device_wait_seconds > 0.03
    assert 0 < stats.wait_seconds < time.perf_counter() - began - stats.device_wait_seconds


class NoFences(Sim):
    record_fence = None


@pytest.mark.parametrize(
    ("backend", "sample", "options", "route"),
    [
        (Sim, filled, {}, "lent"),
        (Sim, filled, {"num_workers": 0}, "copied: without workers"),
        (Sim, float, {}, "copied: the batches are too small"),
        (NoFences, filled, {}, "copied: .* cannot fence the whole device; device= or fence="),
        (NoFences, filled, {"fence": "current_stream"}, "lent"),
        (NoFences, filled, {"device": 0}, "lent"),
    ],
)
def test_stats_say_whether_batches_are_lent_and_why_not(backend, sample, options, route):
    with using(backend) as sim:
        loader = DataLoader(Table(3, sample), **{"num_workers": 1, "pin_memory": True} | options)
        assert len(list(loader)) == 3
        assert re.match(route, loader.stats().route)
        loader.close()
        assert re.match(route, loader.stats().route)
        sim.synchronize()


@pytest.mark.parametrize("error", [MemoryError, OSError])
def test_lending_is_tried_again_after_a_refusal(error, monkeypatch):
    class RefusesAtFirst(Sim):
        refusals = 2 if error is MemoryError else 1  # that gets a second try at once

        def register(self, ptr, nbytes):
            if nbytes < 100_000 and self.refusals:
                self.refusals -= 1
                raise error
            super().register(ptr, nbytes)

    monkeypatch.setattr(policy, "RETRY_BATCHES", 5)
    with using(RefusesAtFirst):
        loader = DataLoader(Table(20, filled), num_workers=1, pin_memory=True)
        with pytest.warns(RuntimeWarning, match="refused to register"):
            seen = [(int(b[0, 0]), pinlane.is_pinned(b), loader.stats().route) for b in loader]
    numbers, pinned, routes = zip(*seen, strict=True)
    assert (numbers, set(pinned)) == (tuple(range(20)), {True})
    assert routes[0].startswith("copied: the driver refused")
    assert routes[-1].startswith("lent")


def test_pinning_is_tried_again_once_there_is_room(sim):
    pinlane.set_memory_limit(0)
    batches = iter(DataLoader(Table(100, filled), num_workers=1, pin_memory=True))
    with pytest.warns(RuntimeWarning, match="not pinned"):
        assert not pinlane.is_pinned(next(batches))
    pinlane.set_memory_limit(None)
    assert all([pinlane.is_pinned(batch) for batch in batches][policy.RETRY_BATCHES :])


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="only Linux tells what is shared")
def test_forking_beside_private_memory_that_is_pinned_in_place_warns_once(sim, monkeypatch):
    monkeypatch.setattr(deliver, "_warned_of_fork", False)
    loader = DataLoader(range(2), num_workers=1)
    shared = pinlane.pin_in_place(torch.ones(5000).share_memory_())
    list(loader)
    private = pinlane.pin_in_place(np.ones(1 << 20, np.uint8))
    list(DataLoader(range(2)))
    with pytest.warns(RuntimeWarning, match="forked while 1.0 MiB of private memory"):
        list(loader)
    list(loader)
    pinlane.unpin([shared, private])
