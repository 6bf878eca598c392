"""A seed never removes randomness: "auto", ranks, further loaders, and other threads."""

import concurrent.futures
import itertools
import os
import random
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import pinlane
from pinlane import DataLoader, PinlaneError
from pinlane.loader.sampling import ranks
from pinlane.loader.sampling.seeds import fingerprint
from tests.loader.datasets import Table, seed_all


def drawing(index):
    return index, torch.rand((), dtype=torch.float64)


def rows(batches):
    return [row for i, x in batches for row in zip(i.tolist(), x.tolist(), strict=True)]


def order(batches):
    return [index for index, _ in rows(batches)]


DATASET = Table(24, drawing)


class Lazy:
    """Draws from all three global generators as it goes."""

    def __iter__(self):
        for _ in range(24):
            yield (random.randrange(24) + np.random.randint(24) + int(torch.randint(24, ()))) % 24


class LazyWithTorch:
    def __iter__(self):
        generator = np.random.default_rng(0)
        return ((int(generator.integers(24)) + int(torch.randint(24, ()))) % 24 for _ in range(24))


SAMPLERS = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "default generator": lambda: {"shuffle": True, "generator": torch.default_generator},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * 24, 24)},
    "own": lambda: {"sampler": data.SubsetRandomSampler(range(24), torch.Generator())},
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_auto_leaves_the_order_and_the_trainers_generators_as_torch_does(name):
    def run(kind, **options):
        seed_all(0)
        loader = kind(DATASET, 4, **SAMPLERS[name](), **options)
        return [order(loader) for _ in range(2)], fingerprint()

    assert run(DataLoader, seed="auto") == run(data.DataLoader, num_workers=1)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_script_that_restores_torchs_generator_goes_on_with_its_next_epoch(options):
    def make():
        return DataLoader(DATASET, 4, shuffle=True, seed="auto", **options)

    torch.manual_seed(0)
    with make() as loader:
        first, state, second = rows(loader), torch.get_rng_state(), rows(loader)
    torch.set_rng_state(state)
    with make() as loader:
        assert rows(loader) == second
    assert len({draw for _, draw in first + second}) == 48


class Draws(data.IterableDataset):
    def __iter__(self):
        return ((random.random(), np.random.rand()) for _ in range(2))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_with_auto_a_streams_draws_follow_torchs_generator_alone(options):
    torch.manual_seed(0)
    with DataLoader(Draws(), None, seed="auto", **options) as loader:
        first, state, second = list(loader), torch.get_rng_state(), list(loader)
    torch.set_rng_state(state)
    with DataLoader(Draws(), None, seed="auto", **options) as loader:
        assert list(loader) == second != first


def seed_numpy(worker):
    np.random.seed(7)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("seed", ["auto", 0])
def test_a_stream_keeps_what_worker_init_fn_has_seeded(seed, persistent):
    def epochs(kind, **options):
        options |= {"worker_init_fn": seed_numpy, "persistent_workers": persistent}
        loader = kind(Draws(), None, num_workers=2, **options)
        return list(zip(*loader, *loader, strict=True))

    of_python, of_numpy = epochs(DataLoader, seed=seed)
    assert of_numpy == epochs(data.DataLoader)[1]
    assert len(set(of_python)) == 8


class LazyWithItsOwn:
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return (self.generator.randrange(24) for _ in range(24))


@pytest.mark.parametrize(
    ("seed", "arguments"),
    [(0, lambda: {"sampler": LazyWithItsOwn()}), ("auto", SAMPLERS["generator"])],
)
def test_the_epoch_after_a_break_does_not_depend_on_how_far_the_loader_had_read(seed, arguments):
    def run(**options):
        with DataLoader(DATASET, 2, seed=seed, **arguments(), **options) as loader:
            return [order(itertools.islice(loader, batches)) for batches in (3, 10, None)]

    assert run() == run(num_workers=1) == run(num_workers=2, persistent_workers=True)


def test_a_sampler_that_is_seeded_after_a_break_keeps_that_seed():
    sampler = LazyWithItsOwn()
    loader = DataLoader(DATASET, 2, sampler=sampler, seed=0, num_workers=1)
    next(iter(loader))
    sampler.generator.seed(0)
    assert order(loader) == list(LazyWithItsOwn())


def test_auto_workers_imply_an_auto_seed():
    runs = []
    for options in ({"num_workers": "auto"}, {"seed": "auto"}):
        torch.manual_seed(0)
        runs.append(rows(DataLoader(DATASET, 4, shuffle=True, **options)))
    assert runs[0] == runs[1]


def test_with_auto_a_lazy_sampler_does_not_depend_on_how_far_the_loader_reads_ahead():
    def run(**options):
        seed_all(0)
        loader, found = DataLoader(DATASET, 2, sampler=Lazy(), seed="auto", **options), []
        for batches in (5, None):
            for batch in itertools.islice(loader, batches):
                found += rows([batch])
                found.append((random.random(), np.random.rand(), torch.rand(()).item()))
        return found

    expected = run()
    assert run(num_workers=1, prefetch_factor=1) == expected == run(num_workers=3)
    assert len(set(expected)) == len(expected)


@pytest.mark.parametrize("sampler", [Lazy(), data.RandomSampler(DATASET)])
def test_auto_resumes_in_the_middle_of_an_epoch_with_other_workers(sampler):
    def make(**options):
        return DataLoader(DATASET, 4, sampler=sampler, seed="auto", **options)

    batches = iter(loader := make())
    next(batches), next(batches)
    resumed = make(num_workers=2)
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(batches)
    with pytest.raises(ValueError, match="seed was 'auto' and is now 0"):
        DataLoader(DATASET, 4, sampler=sampler, seed=0).load_state_dict(loader.state_dict())


def on_a_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("name", [*SAMPLERS, "lazy"])
def test_on_another_thread_the_order_is_the_same(name):
    def run():
        options = SAMPLERS.get(name, lambda: {"sampler": LazyWithTorch()})()
        return rows(DataLoader(DATASET, 4, seed=0, num_workers=1, **options))

    before = fingerprint()
    assert on_a_thread(run) == run()
    assert fingerprint() == before


@pytest.mark.parametrize("is_torchs", [True, False])
def test_while_another_thread_draws_an_order_the_trainer_has_its_own_generators(is_torchs):
    seen = []

    class Sized:
        def __len__(self):
            seen.append(fingerprint())
            return 24

    def watch(indices):
        for index in indices:
            seen.append(fingerprint())
            yield index

    sampler = data.RandomSampler(Sized())
    if not is_torchs:
        sampler = type("Own", (), {"__iter__": lambda self: watch(LazyWithTorch())})()
    on_a_thread(lambda: list(DataLoader(DATASET, 4, sampler=sampler, seed=0, num_workers=1)))
    assert len(seen) > 2
    assert set(seen) == {fingerprint()}


def test_what_cannot_be_seeded_on_another_thread_is_refused():
    with pytest.raises(PinlaneError, match="num_workers=0 cannot fetch on the thread"):
        on_a_thread(lambda: list(DataLoader(DATASET, 4, seed=0)))
    with pytest.raises(PinlaneError, match=r"Lazy.__iter__ may draw from Python's or NumPy's"):
        on_a_thread(lambda: list(DataLoader(DATASET, 4, sampler=Lazy(), seed=0, num_workers=1)))


class Shuffling:
    def __init__(self, **settings):
        vars(self).update(settings)

    def __iter__(self):
        return iter(torch.randperm(24)[self.part()].tolist())

    def part(self):
        return slice(12)


class ByAttributes(Shuffling):
    def part(self):
        return slice(self.config.me, None, self.config.of)


class ByAsking(Shuffling):
    def part(self):
        return slice(dist.get_rank(), None, 2)


class ByEnvironment(Shuffling):
    def part(self):
        return slice(int(os.environ["RANK"]), None, 2)


def orders_of_two_ranks(monkeypatch, make_sampler):
    def get_rank():
        return rank

    orders = []
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_rank", get_rank)
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        orders.append(order(DataLoader(DATASET, 4, sampler=make_sampler(rank), seed=0)))
    return orders


@pytest.mark.parametrize(
    "sampler", [data.WeightedRandomSampler([1] * 24, 12), Shuffling(classes=2, epoch=1), Lazy()]
)
def test_ranks_differ_with_a_sampler_that_does_not_shard(monkeypatch, sampler):
    alone = order(DataLoader(DATASET, 4, sampler=sampler, seed=0))
    first, second = orders_of_two_ranks(monkeypatch, lambda rank: sampler)
    assert alone == first != second


@pytest.mark.parametrize("kind", [ByAttributes, ByAsking, ByEnvironment])
def test_ranks_share_the_order_that_a_sampler_divides(monkeypatch, kind):
    def make(rank):
        return kind(config=types.SimpleNamespace(me=rank, of=2) if kind is ByAttributes else None)

    first, second = orders_of_two_ranks(monkeypatch, make)
    assert sorted(first + second) == list(range(24))


def test_the_trial_of_a_sampler_makes_no_collective_call():
    class Talking:
        def __iter__(self):
            try:
                dist.barrier()
            finally:
                ended.append(sys.exception())

    ended = []
    assert ranks.shards(Talking(), DATASET, 5, 3)
    assert not isinstance(ended[0], Exception)  # as the call itself raises, without a group


def torchs(**options):
    return data.DataLoader(DATASET, 4, **options)


def test_each_further_loader_under_install_has_a_stream_of_its_own_in_every_run():
    def run():
        with pinlane.install(seed=0):
            zipped = list(zip(torchs(shuffle=True), torchs(shuffle=True), strict=True))
            found = [rows(batches) for batches in zip(*zipped, strict=True)]
            return found + [rows(torchs(shuffle=shuffle)) for shuffle in (True, True, False, False)]

    found = run()
    assert found == run()
    assert found[0] == rows(DataLoader(DATASET, 4, shuffle=True, seed=0))
    assert len({draw for epoch in found for _, draw in epoch}) == 6 * 24
    assert len({tuple(index for index, _ in epoch) for epoch in found[:4]}) == 4


def test_a_validation_pass_does_not_shift_the_training_loaders_stream():
    with pinlane.install(seed=0):
        rows(torchs())
        after_validation = rows(torchs(shuffle=True))
    assert after_validation == rows(DataLoader(DATASET, 4, shuffle=True, seed=0))
    with pinlane.install(seed=0):
        pairs = list(zip(torchs(), torchs(shuffle=True), strict=True))
    assert len({draw for pair in pairs for _, draw in rows(pair)}) == 48


def test_a_rebuilt_loader_that_is_told_the_epoch_goes_on_as_a_resumed_run_does():
    def run(first):
        found = []
        with pinlane.install(seed=0):
            for epoch, _ in itertools.product(range(first, 3), "ab"):
                sampler = data.DistributedSampler(DATASET, 1, 0)
                sampler.set_epoch(epoch)
                found.append(rows(torchs(sampler=sampler)))
        return found

    whole = run(0)
    assert run(2) == whole[4:]
    assert len({draw for epoch in whole for _, draw in epoch}) == 6 * 24


def test_a_loader_that_joins_in_a_later_epoch_shares_no_stream_with_one_that_goes_on():
    samplers = [data.DistributedSampler(DATASET, 1, 0) for _ in "ab"]
    early, late = (torchs(sampler=sampler) for sampler in samplers)
    with pinlane.install(seed=0):
        found = rows(early)
        for epoch in (1, 2):
            for sampler in samplers:
                sampler.set_epoch(epoch)
            found += rows(late) + rows(early)
    assert len({draw for _, draw in found}) == 5 * 24
