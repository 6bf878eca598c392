import io
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.data as stock

from pinlane import DataLoader
from tests.loader.datasets import Bundle, ResumableStream, Stream, Table, noise, seed_all
from tests.support import assert_same


def noisy(index):
    return index, noise()


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def two_epochs(loader):
    """Each batch, and the state at every step: before, in and between epochs."""
    batches, states = [[], []], []
    for epoch in range(2):
        states.append((epoch, 0, loader.state_dict()))
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        iterator = iter(loader)
        states.append((epoch, 0, loader.state_dict()))
        for batch in iterator:
            batches[epoch].append(batch)
            states.append((epoch, len(batches[epoch]), loader.state_dict()))
    return batches, states


def check_every_step(make, next_epoch=True, skip_start=False):
    seed_all(1)
    batches, states = two_epochs(make())
    for epoch, step, state in states[2 if skip_start else 0 :]:
        seed_all(99)
        loader = make()
        if not state["begun"] and hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        loader.load_state_dict(stored(state))
        assert_same(list(loader), batches[epoch][step:])
        if epoch == 0 and next_epoch:
            assert_same(list(loader), batches[1])


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("kind", [Table, ResumableStream])
def test_track_rng_resumes_bit_for_bit_from_every_step(kind, options):
    shuffle = kind is Table
    check_every_step(lambda: DataLoader(kind(7, noisy), 2, shuffle, track_rng=True, **options))


@pytest.mark.parametrize("options", WORKERS[1:])
def test_iterable_without_a_state_is_fetched_again(options):
    check_every_step(lambda: DataLoader(Stream(6, noisy), 2, **options), next_epoch=False)


class Shuffled:
    def __iter__(self):
        return iter(random.sample(range(7), 7))


class Counting:
    """Has a state of its own, which no seed could replay."""

    def __init__(self):
        self.done, self.epoch_offset = 0, 0

    def __iter__(self):
        while self.done < 7:
            self.done += 1
            yield (self.done + self.epoch_offset) % 7
        self.done, self.epoch_offset = 0, self.epoch_offset + 3

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("options", WORKERS[:2])
@pytest.mark.parametrize(
    ("order", "next_epoch"),
    [
        (lambda: {"shuffle": True}, False),
        (
            lambda: {
                "shuffle": True,
                "generator": torch.Generator().manual_seed(random.getrandbits(9)),
            },
            True,
        ),
        (lambda: {"sampler": stock.DistributedSampler(range(7), 2, 1)}, False),
        (lambda: {"sampler": Shuffled()}, False),
        (lambda: {"sampler": Counting()}, True),
    ],
)
def test_order_resumes_from_every_step(order, next_epoch, options):
    check_every_step(
        lambda: DataLoader(range(7), 3, **order(), **options),
        next_epoch,
    )


def test_track_rng_leaves_augmentation_as_stock_has_it():
    def run(kind, **options):
        seed_all(0)
        return list(kind(Table(9, noisy), 2, shuffle=True, num_workers=2, **options))

    assert_same(run(DataLoader, track_rng=True), run(stock.DataLoader))


def test_skipped_samples_are_not_fetched_and_the_trainers_generators_are_left_alone():
    fetched = []
    loader = DataLoader(Table(10, lambda index: fetched.append(index) or index), 2, shuffle=True)
    batches = iter(loader)
    next(batches), next(batches)
    loader.load_state_dict(loader.state_dict())
    before = torch.manual_seed(5).get_state()
    list(loader)
    assert sorted(fetched) == list(range(10))
    assert torch.equal(torch.get_rng_state(), before)


def test_resumed_loader_can_be_saved_again():
    state, seen = {}, []
    for _ in range(6):
        loader = DataLoader(range(12), 2, shuffle=True, num_workers=2)
        loader.load_state_dict(state)
        loader.load_state_dict(loader.state_dict())
        seen += next(iter(loader)).tolist()
        state = loader.state_dict()
    assert sorted(seen) == list(range(12))


@pytest.mark.parametrize("workers", [2, 0])
def test_out_of_order_resumes_with_each_batch_once(workers):
    release = torch.multiprocessing.Event()
    data = Table(10, lambda index: index if index or release.wait(20) else -1)

    def make(rank, workers):
        sampler = stock.DistributedSampler(range(20), 2, rank, shuffle=False)
        return DataLoader(
            Table(20, lambda index: data[index // 2]),
            1,
            None,
            sampler,
            num_workers=workers,
            in_order=False,
        )

    loader = make(0, 2)
    batches = iter(loader)
    seen = [int(next(batches)) for _ in range(4)]
    state, resumed = stored(loader.state_dict()), make(0, workers)
    release.set()
    resumed.load_state_dict(state)
    assert sorted(seen + [int(batch) for batch in resumed]) == list(range(10))
    with pytest.raises(ValueError, match="out-of-order position of rank 0"):
        make(1, workers).load_state_dict(state)


def test_another_ranks_stream_state_is_refused_between_epochs_too(monkeypatch):
    loader = DataLoader(ResumableStream(4, int), 2)
    list(loader)
    state = loader.state_dict()
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 1)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    with pytest.raises(ValueError, match=r"stream's own state of rank 0.* one state for each rank"):
        loader.load_state_dict(state)


def test_sampler_that_does_not_repeat_is_refused_until_the_state_is_dropped():
    class Private:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(1000), 1000))

    loader = DataLoader(range(1000), 100, sampler=Private())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="did not repeat"):
        iter(loader)
    loader.load_state_dict({})
    assert len(list(loader)) == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 3}, "batch_size was 2 and is now 3"),
        ({"seed": 1}, "seed was None and is now 1"),
        ({"shuffle": True}, "sampler was 'SequentialSampler' and is now 'RandomSampler'"),
        ({"dataset": range(9)}, r"len\(dataset\) was 8 and is now 9"),
    ],
)
def test_state_from_another_configuration_is_refused_by_name(change, message):
    options = {"dataset": range(8), "batch_size": 2}
    with pytest.raises(ValueError, match=message):
        DataLoader(**options | change).load_state_dict(DataLoader(**options).state_dict())


@pytest.mark.parametrize(
    "key",
    [
        lambda n: np.str_(n),
        lambda n: (np.int64(n), 224),
        lambda n: n / 2,
        lambda n: b"%d" % n,
        lambda n: {"file": Path(str(n))},
        lambda n: torch.tensor([n, 0]),
        lambda n: frozenset({"a", "b", n}),
        lambda n: Bundle(n, []),
        lambda n: Key(n),
    ],
)
def test_checksum_of_the_order_covers_any_key(key):
    def make(order):
        return DataLoader(Table(4, lambda _: 0), 2, sampler=[key(n) for n in order])

    first, same, other = make([0, 1, 2, 3]), make([0, 1, 2, 3]), make([0, 2, 1, 3])
    next(iter(first))
    same.load_state_dict(first.state_dict())
    other.load_state_dict(first.state_dict())
    assert len(list(same)) == 1
    with pytest.raises(ValueError, match="did not repeat"):
        iter(other)


class Key:
    """Its `repr` is only an address."""

    def __init__(self, number):
        self.number = number


@pytest.mark.parametrize("options", [*WORKERS[::2], {"sampler": Shuffled()}])
@pytest.mark.parametrize("stop_after", [[7, 7], [9, 3, 8], [1, 1, 14]])
def test_script_that_seeds_once_never_repeats_an_epochs_order(stop_after, options):
    state, seen = {}, []
    for samples in [*stop_after, 21]:
        seed_all(7)
        loader = DataLoader(range(7), None, "sampler" not in options, **options)
        loader.load_state_dict(state)
        endless = itertools.chain.from_iterable(itertools.repeat(loader))
        seen += itertools.islice(endless, samples)
        state = loader.state_dict()
    epochs = [tuple(seen[first : first + 7]) for first in range(0, len(seen) - 6, 7)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert len(set(epochs)) == len(epochs) >= 5


@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize("options", WORKERS[:2])
def test_epoch_set_after_iter_resumes(batch_size, options):
    def make():
        sampler = stock.DistributedSampler(range(12), 1, 0)
        return DataLoader(range(12), batch_size, sampler=sampler, **options)

    loader = make()
    batches = iter(loader)
    loader.sampler.set_epoch(3)
    next(batches)
    state = loader.state_dict()
    for _ in range(2):
        resumed = make()
        resumed.load_state_dict(stored(state))
        assert_same(next(iter(resumed)), next(batches))
        state = resumed.state_dict()


class Skipping:
    """As torchdata's distributed sampler: a loaded state applies to the next pass, whenever."""

    done = skip = 0

    def __iter__(self):
        self.done, self.skip = self.skip, 0
        while self.done < 7:
            self.done += 1
            yield self.done - 1

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.skip = state["done"]


@pytest.mark.parametrize("batch_size", [4, 9])
@pytest.mark.parametrize("sampler", [Skipping, Counting])
def test_state_after_a_short_last_batch_keeps_the_next_epoch(sampler, batch_size):
    check_every_step(lambda: DataLoader(range(7), batch_size, sampler=sampler()))
