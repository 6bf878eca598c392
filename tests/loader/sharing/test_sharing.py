"""Workers that fill each batch together."""

import multiprocessing
import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import get_worker_info

import pinlane
from pinlane import DataLoader, WorkerError
from pinlane.loader.fetch.samples import Fetched
from pinlane.loader.sharing import pieces
from pinlane.loader.sharing.files import TicketQueue, take_ticket
from tests.loader.datasets import Stream, Table, filled
from tests.support import assert_same, descriptors


def slowly(make, seconds=0.005):
    return lambda index: time.sleep(seconds) or make(index)


def test_all_workers_fetch_the_first_batch():
    barrier = multiprocessing.Barrier(3)

    def meet(index):
        barrier.wait(30)
        return get_worker_info().id

    assert sorted(next(iter(DataLoader(Table(3, meet), 3, num_workers=3, seed=0))).tolist()) == [
        0,
        1,
        2,
    ]


def test_the_others_go_on_behind_a_slow_sample_as_far_as_prefetch_factor_allows():
    reached = multiprocessing.Event()

    def sample(index):
        time.sleep(0.005)
        if index == 2 * 12 + 1:  # the last that twelve pending batches hold, from the second on
            reached.set()
        return index != 2 or reached.wait(30)

    loader = DataLoader(Table(40, sample), 2, num_workers=4, prefetch_factor=3, seed=0)
    assert torch.cat(list(loader)).all()


def test_a_slow_trainer_has_four_batches_pending_whatever_the_workers(host):
    loader = DataLoader(Table(96, slowly(filled)), 8, num_workers=8, pin_memory=True, seed=0)
    batches = iter(loader)
    next(batches)
    assert len(batches._producer._schedule.pending) == 4
    assert len(batches._producer.delivery.pool.reusable) == 5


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


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("may_be_changed", [False, True])
def test_a_piece_keeps_types_strides_and_attributes_and_holds_only_its_own_items(may_be_changed):
    table = torch.arange(2**20).view(1024, 1024)
    with_attribute = torch.ones(2)
    with_attribute.unit = "metre"
    samples = [
        table[3],
        table[6:, 3],
        table[5].as_subclass(Tagged),
        torch.rand(40, 50, 3).permute(2, 0, 1),
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.empty(0, 3, dtype=torch.bfloat16),
        torch.rand(3, dtype=torch.complex64).conj(),
        torch.ones(2, requires_grad=True),
        with_attribute,
        np.asfortranarray(np.random.rand(80, 60)),
        SimpleNamespace(own=Marker),
    ]
    parts = pieces.dump(pieces.Piece(Fetched(list(samples))), may_be_changed)
    assert sum(memoryview(part).nbytes for part in parts) < 200_000
    loaded = pieces.load([bytearray(part) for part in parts]).fetched.samples
    assert list(map(type, loaded)) == list(map(type, samples))
    assert all(map(torch.equal, loaded[:9], samples[:9]))
    assert loaded[3].stride() == samples[3].stride()
    assert (loaded[7].requires_grad, loaded[8].unit, loaded[10].own) == (True, "metre", Marker)
    assert loaded[9].flags.f_contiguous
    assert (loaded[9] == samples[9]).all()


def test_tickets_beyond_the_pipes_size_wait_their_turn():
    queue, taken = TicketQueue(), []
    queue.put(7, 1, 2, 10_000)
    while not queue.is_empty():
        queue.flush()
        taken.append(take_ticket(queue.read_end.descriptor))
    assert taken == [(7, 1, 2, piece) for piece in range(10_000)]


@pytest.mark.parametrize("concurrency", [1, 3])
def test_an_epoch_after_a_break_is_whole(host, concurrency):
    options = {"shuffle": True, "seed": 0, "pin_memory": True}
    expected = DataLoader(Table(40, filled), 4, **options)
    options |= {"num_workers": 3, "persistent_workers": True, "concurrency": concurrency}
    with DataLoader(Table(40, slowly(filled)), 4, **options) as loader:
        for taken in (1, 0, 10, 3, 10):
            ours, theirs = iter(loader), iter(expected)
            assert_same([next(ours) for _ in range(taken)], [next(theirs) for _ in range(taken)])


def test_out_of_order_delivery_gives_each_batch_once():
    dataset = Table(24, lambda index: time.sleep(0.3 * (index == 0)) or index)
    loader = DataLoader(dataset, 2, num_workers=2, seed=0, in_order=False)
    assert sorted(batch.tolist() for batch in loader) == [[n, n + 1] for n in range(0, 24, 2)]


def test_a_death_names_the_workers_own_indices():
    dataset = Table(16, slowly(lambda index: os._exit(3) if index == 5 else index))
    with pytest.raises(WorkerError, match=r"exit code 3\. Worker \d .* indices \[5\]"):
        list(DataLoader(dataset, 8, num_workers=2, seed=0))


def test_a_stuck_worker_is_replaced(tmp_path):
    def sample(index):
        if index == 5 and not (tmp_path / "stuck").exists():
            (tmp_path / "stuck").touch()
            time.sleep(600)
        return index

    loader = DataLoader(
        Table(16, sample), 4, num_workers=2, seed=0, timeout=2, max_worker_restarts=3
    )
    with pytest.warns(RuntimeWarning, match="timed out"):
        assert torch.cat(list(loader)).tolist() == list(range(16))


def test_a_failing_worker_init_fn_is_reported():
    with pytest.raises(ZeroDivisionError, match="While starting the worker"):
        list(DataLoader(range(8), 4, num_workers=2, seed=0, worker_init_fn=lambda number: 1 / 0))


def test_nothing_is_left_open():
    def run():
        with DataLoader(Table(24, slowly(filled)), 4, num_workers=2, seed=0) as loader:
            next(iter(loader))
            list(loader)
        pinlane.empty_cache()
        return descriptors(), psutil.Process().children()

    assert run() == run()


def test_auto_grows_while_the_trainer_waits_and_shrinks_when_it_does_not(monkeypatch):
    monkeypatch.setattr("pinlane.system.cores.SpareCores.read", lambda self: 1.0)
    loader = DataLoader(Table(10**6, slowly(int)), 4, num_workers="auto")
    first, seen, batches = loader.num_workers, [], iter(loader)
    deadline = time.monotonic() + 120
    while loader.num_workers < 4:
        seen += next(batches).tolist()
        assert time.monotonic() < deadline
    while len(loader.stats().workers) > 1:
        seen += next(batches).tolist()
        time.sleep(0.1)
        assert time.monotonic() < deadline
    seen += [index for _ in range(8) for index in next(batches).tolist()]
    assert (first <= 2, loader.num_workers, loader.stats().restarts) == (True, 1, 0)
    assert seen == list(range(len(seen)))


def test_auto_draws_its_seed_from_torchs_generator_and_takes_that_of_a_state():
    def make(outside):
        torch.manual_seed(outside)
        return DataLoader(Table(8), 2, shuffle=True, num_workers="auto")

    first, other = make(0), make(1)
    assert make(0).seed == first.seed != other.seed
    other.load_state_dict(first.state_dict())
    expected = DataLoader(Table(8), 2, shuffle=True, seed=int(first.seed))
    assert_same([list(other), list(other)], [list(expected), list(expected)])


def test_auto_gives_an_iterable_dataset_one_worker():
    loader = DataLoader(Stream(6, int), 2, num_workers="auto")
    assert torch.cat(list(loader)).tolist() == list(range(6))
    assert loader.num_workers == 1
