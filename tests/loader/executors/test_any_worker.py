"""With a seed or `concurrency`, any free worker takes the next batch."""

import errno
import itertools
import multiprocessing
import os
import pickle
import select
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import get_worker_info

import pinlane
from pinlane import DataLoader, WorkerError
from pinlane.loader.scheduling.scaling import Scaler
from pinlane.processes import process
from tests.loader.datasets import Bulk, Stream, Table, filled
from tests.support import assert_same, children, descriptors


def slowly(make, seconds=0.005):
    return lambda index: time.sleep(seconds) or make(index)


def test_the_others_go_on_behind_a_slow_sample_as_far_as_prefetch_factor_allows():
    reached, furthest = multiprocessing.Event(), multiprocessing.Value("i", 0)

    def sample(index):
        time.sleep(0.02)
        with furthest.get_lock():
            furthest.value = max(furthest.value, index)
        if index == 2 * 12 + 1:  # the last that twelve pending batches hold, from the second on
            reached.set()
        return furthest.value if index == 2 and reached.wait(60) else -1

    loader = DataLoader(Table(60, sample), 2, num_workers=4, prefetch_factor=3, seed=0)
    assert torch.cat(list(loader))[2] == 2 * 12 + 1


def test_a_slow_worker_gets_few_batches():
    done = multiprocessing.Event()

    def sample(index):
        if index == 11:
            done.set()
        return get_worker_info().id if index or done.wait(60) else -1

    makers = torch.cat(list(DataLoader(Table(12, sample), num_workers=2, seed=0))).tolist()
    assert makers[0] == 0
    assert makers.count(0) <= 2


def test_a_window_begins_with_a_few_more_batches_than_workers(host):
    batches = iter(DataLoader(Table(800, filled), 8, num_workers=8, pin_memory=True, seed=0))
    assert len(batches._scheduler.pending) == 12


def test_the_window_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("pinlane.loader.scheduling.window.WINDOW_BYTES", 10 * 4 * 80_000)
    for workers in (0, 2):
        batches = iter(DataLoader(Bulk(800, filled), 4, num_workers=workers, concurrency=8))
        sizes = [len(batches._scheduler.pending) for _ in itertools.islice(batches, 40)]
        assert max(sizes[20:]) <= 10


class Wave(np.ndarray):
    """NumPy's own example of a subclass, whose attribute a pickle leaves out."""

    def __array_finalize__(self, other):
        self.rate = getattr(other, "rate", None)


def test_samples_keep_their_attributes_for_collate_fn():
    def sample(index):
        wave = np.zeros(2).view(Wave)
        wave.rate = 16_000
        return wave

    def rates(waves):
        return [wave.rate for wave in waves]

    loader = DataLoader(Table(16, slowly(sample)), 8, seed=0, num_workers=2, collate_fn=rates)
    assert list(loader) == [[16_000] * 8] * 2


class Marker:
    """Compares by identity."""


MARKER, BARE = Marker(), object()


@pytest.mark.parametrize(
    ("odd", "is_right"),
    [
        (lambda: MARKER, lambda found: found is MARKER),
        (lambda: BARE, lambda found: found is BARE),
        (lambda: threading.Lock(), lambda found: not found.locked()),
        (lambda: (n for n in [7]), lambda found: next(found) == 7),
    ],
)
@pytest.mark.parametrize("concurrency", [1, 2])
def test_samples_that_cannot_be_copied_still_reach_collate_fn(odd, is_right, concurrency):
    def collate(samples):
        return [(index, is_right(found)) for index, found in samples]

    dataset = Table(48, slowly(lambda index: (index, odd()), 0.002))
    loader = DataLoader(
        dataset, 6, num_workers=2, seed=0, collate_fn=collate, concurrency=concurrency
    )
    assert [row for batch in loader for row in batch] == [(index, True) for index in range(48)]


def test_a_collate_fn_may_keep_and_change_its_samples():
    kept = []

    def collate(samples):
        kept.extend(sample.neg_() for sample in samples)
        return torch.stack(samples), all((old == old[0]).all() and old[0] < 0 for old in kept)

    dataset = Table(48, slowly(lambda index: filled(index + 1)))
    batches = list(DataLoader(dataset, 4, num_workers=2, seed=0, collate_fn=collate))
    assert torch.cat([batch[:, 0] for batch, _ in batches]).tolist() == list(range(-1, -49, -1))
    assert all(intact for _, intact in batches)


@pytest.mark.parametrize("arange", [torch.arange, np.arange])
def test_arrays_of_one_sample_still_share_their_memory_in_collate_fn(arange):
    def shifted(index):
        tokens = arange(6)
        return tokens[:-1], tokens[1:]

    def collate(samples):
        for inputs, _ in samples:
            inputs[1] = -1
        return [int(labels[0]) for _, labels in samples]

    loader = DataLoader(Table(24, slowly(shifted)), 8, num_workers=3, seed=0, collate_fn=collate)
    assert list(loader) == [[-1] * 8] * 3


def test_collate_fn_can_resize_the_samples_of_other_workers():
    def collate(samples):
        for tensor, array in samples:
            tensor.resize_(9)
            array.resize(9, refcheck=False)
        return [(len(tensor), len(array), int(tensor[0])) for tensor, array in samples]

    dataset = Table(8, slowly(lambda index: (torch.full((2,), index), np.ones(2))))
    (batch,) = DataLoader(dataset, 8, num_workers=3, seed=0, collate_fn=collate)
    assert batch == [(9, 9, index) for index in range(8)]


@pytest.mark.parametrize("concurrency", [1, 3])
def test_an_epoch_after_a_break_is_whole(host, concurrency):
    options = {"shuffle": True, "seed": 0, "pin_memory": True}
    expected = DataLoader(Table(40, filled), 4, **options)
    options |= {"num_workers": 3, "persistent_workers": True, "concurrency": concurrency}
    with DataLoader(Table(40, slowly(filled)), 4, **options) as loader:
        for taken in (1, 0, 10, 3, 10):
            ours, theirs = iter(loader), iter(expected)
            assert_same([next(ours) for _ in range(taken)], [next(theirs) for _ in range(taken)])


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"concurrency": 2}])
def test_out_of_order_delivery_passes_a_slow_batch_and_gives_each_once(options, tmp_path):
    def sample(index):
        while index == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    batches = iter(DataLoader(Table(40, sample), 2, num_workers=2, in_order=False, **options))
    early = [next(batches).tolist() for _ in range(8)]
    (tmp_path / "go").touch()
    assert [0, 1] not in early
    assert sorted(early + [batch.tolist() for batch in batches]) == [
        [n, n + 1] for n in range(0, 40, 2)
    ]


def test_a_timeout_blames_the_worker_that_is_stuck(clock):
    def collate(samples):
        if samples[0] == 4:
            clock.hang()

    batches = iter(DataLoader(range(16), 2, num_workers=4, seed=0, timeout=3, collate_fn=collate))
    with pytest.raises(WorkerError, match=r"(?s)indices \[4, 5\].*in collate") as caught:
        list(batches)
    assert f"pid {clock.hung_pid}" in str(caught.value)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_read_that_hangs_in_a_batch_given_up_by_break_is_restarted(concurrency, clock):
    hung = multiprocessing.Event()

    def sample(index):
        if index == 2 and not hung.is_set():
            hung.set()
            time.sleep(600)
        return index

    options = {"seed": 0, "timeout": 2, "max_worker_restarts": 9, "concurrency": concurrency}
    with DataLoader(Table(8, sample), num_workers=2, persistent_workers=True, **options) as loader:
        next(iter(loader))
        assert hung.wait(60)
        deadline = time.monotonic() + 60

        def go_on():
            while not loader.stats().restarts and time.monotonic() < deadline:
                assert [int(batch) for batch in loader] == list(range(8))
                clock.advance(3)

        with pytest.warns(RuntimeWarning, match=r"timed out.*indices \[2\]"):
            go_on()


def test_a_worker_that_waits_for_the_rest_of_a_request_does_not_time_out(clock):
    indices = [list(range(10**6, 10**6 + 80_000))] * 2  # more than a socket holds
    options = {"num_workers": 1, "persistent_workers": True, "seed": 0, "timeout": 2}
    may_read = multiprocessing.Event()
    options["worker_init_fn"] = lambda worker: may_read.wait()
    with DataLoader(Table(1, len), None, sampler=indices, **options) as loader:
        iter(loader)
        batches = iter(loader)
        may_read.set()
        (worker,) = batches._scheduler.executor.processes()
        writable = select.poll()
        writable.register(worker.channel.socket, select.POLLOUT)
        assert writable.poll(120_000)
        clock.advance(3)  # the trainer does something else, and so sends nothing
        assert list(batches) == [80_000] * 2


def test_a_stuck_worker_is_replaced(tmp_path, clock):
    def sample(index):
        if index == 5 and not (tmp_path / "stuck").exists():
            (tmp_path / "stuck").touch()
            clock.hang()
        return index

    loader = DataLoader(
        Table(16, sample), 4, num_workers=2, seed=0, timeout=2, max_worker_restarts=1
    )
    with pytest.warns(RuntimeWarning, match="timed out"):
        assert torch.cat(list(loader)).tolist() == list(range(16))


def test_a_failing_worker_init_fn_is_reported():
    with pytest.raises(ZeroDivisionError, match="While starting the worker"):
        list(DataLoader(range(8), 4, num_workers=2, seed=0, worker_init_fn=lambda number: 1 / 0))


def test_a_worker_keeps_no_descriptor_of_the_workers_before_it():
    counts = multiprocessing.Array("i", 3)

    def count(worker):
        counts[worker] = descriptors()

    list(DataLoader(range(3), num_workers=3, worker_init_fn=count))
    assert counts[0] == counts[2]


def test_nothing_is_left_open():
    def run():
        with DataLoader(Table(24, slowly(filled)), 4, num_workers=2, seed=0) as loader:
            next(iter(loader))
            list(loader)
        pinlane.empty_cache()
        return descriptors(), psutil.Process().children()

    assert run() == run()


def as_on_an_idle_host(monkeypatch):
    """Two cores, for which no worker queues. A busy host rightly keeps "auto" from growing."""
    choose = Scaler.choose

    def choose_as_if_idle(scaler, count, interval):
        return choose(scaler, count, interval._replace(cpu=0.0, queued=0.0, spare_cores=2.0))

    monkeypatch.setattr(Scaler, "choose", choose_as_if_idle)
    monkeypatch.setattr("pinlane.system.cores.share", lambda: 2)


def test_auto_grows_while_the_trainer_waits_and_shrinks_when_it_does_not(monkeypatch):
    deadline = time.monotonic() + 120
    with monkeypatch.context() as patch:
        as_on_an_idle_host(patch)
        loader = DataLoader(Table(10**6, slowly(int)), 4, num_workers="auto")
        first, seen, batches = loader.num_workers, [], iter(loader)
        while loader.num_workers < 4:
            seen += next(batches).tolist()
            assert time.monotonic() < deadline
    while len(loader.stats().workers) > 1:
        seen += next(batches).tolist()
        time.sleep(0.1)
        assert time.monotonic() < deadline
    assert (first, loader.num_workers) == (2, 1)
    seen += [index for _ in range(8) for index in next(batches).tolist()]  # it may grow again
    assert (seen, loader.stats().restarts) == (list(range(len(seen))), 0)


def grow(loader, until):
    """Take batches until the condition holds, and check their order."""
    deadline = time.monotonic() + 120
    for step, batch in enumerate(loader):
        assert (int(batch), time.monotonic() < deadline) == (step, True)
        if until(step):
            return


def test_auto_survives_a_look_at_one_batch_inside_the_loop(monkeypatch):
    monkeypatch.setattr("pinlane.system.cores.share", lambda: 2)
    loader = DataLoader(range(10**6), num_workers="auto")

    def has_shrunk(step):
        if step == 0:
            next(iter(loader))
        time.sleep(0.04)
        return len(children()) == 1

    grow(loader, has_shrunk)


@pytest.mark.parametrize("fault", ["fork", "pickle", "worker_init_fn", "death"])
def test_auto_goes_on_without_a_worker_that_cannot_start(monkeypatch, fault):
    def no_fork():
        raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    def init(worker):
        if worker >= 2:
            os._exit(1) if fault == "death" else 1 / 0

    def is_over(step):
        if fault == "fork":
            monkeypatch.setattr(os, "fork", no_fork)
        elif fault == "pickle":  # as under spawn, once the trainer's dataset has opened a file
            monkeypatch.setattr(process, "start", lambda *_: pickle.dumps(threading.Lock()))
        steps_after.extend([step] * bool(seen))
        return len(steps_after) > 30 and loader.num_workers <= 2

    as_on_an_idle_host(monkeypatch)
    steps_after = []
    loader = DataLoader(Table(10**6, slowly(int, 0.02)), num_workers="auto", worker_init_fn=init)
    with pytest.warns(RuntimeWarning, match="could not start another worker") as seen:
        grow(loader, is_over)
    assert loader.stats().restarts == 0


def test_auto_draws_its_seed_from_torchs_generator_and_takes_that_of_a_state():
    def make(outside):
        torch.manual_seed(outside)
        return DataLoader(Table(8), 2, shuffle=True, num_workers="auto")

    first, other = make(0), make(1)
    assert first.seed == "auto"
    expected = list(make(0))
    torch.manual_seed(0)
    state = first.state_dict()
    torch.manual_seed(1)
    assert not torch.equal(next(iter(other))[0], expected[0][0])
    other.load_state_dict(state)
    assert_same(list(other), expected)


def test_auto_gives_an_iterable_dataset_one_worker():
    loader = DataLoader(Stream(6, int), 2, num_workers="auto")
    assert torch.cat(list(loader)).tolist() == list(range(6))
    assert loader.num_workers == 1
