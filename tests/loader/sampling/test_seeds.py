"""`seed=`: batches depend only on the seed and the epoch."""

import os
import pickle
import random
import signal
import time

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    Subset,
    default_collate,
    get_worker_info,
)

from pinlane import DataLoader, PinlaneError, sample_seed
from pinlane.loader.sampling.seeds import Seeds, fingerprint
from tests.loader.datasets import SAMPLES, Bulk, ResumableStream, Stream, Table, noise, seed_all
from tests.support import assert_same


class Augmented(Table):
    """Slow enough to be split. The first worker to fetch an index in `deadly` is killed."""

    def __init__(self, length, sample="tuple", graves=None, deadly=()):
        super().__init__(length, sample)
        self.graves, self.deadly = graves, deadly

    def __getitem__(self, index):
        if index in self.deadly and get_worker_info() and not (self.graves / str(index)).exists():
            (self.graves / str(index)).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.002)
        return super().__getitem__(index), sample_seed()


def mixing_collate(samples):
    return default_collate(samples), torch.randperm(len(samples)), noise()


def epochs(loader, count=2):
    return [list(loader) for _ in range(count)]


@settings(max_examples=12, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    seed=st.integers(-(2**63), 2**64),
    sample=st.sampled_from(sorted(SAMPLES)),
    batch_size=st.sampled_from([1, 5, 8]),
    collate_fn=st.sampled_from([None, mixing_collate]),
    workers=st.sampled_from([0, 1, 2, 3, "auto"]),
    persistent=st.booleans(),
    context=st.just("fork"),
    deadly=st.sets(st.integers(0, 21), max_size=2),
    resume_at=st.none() | st.integers(0, 2),
)
@example(0, "large", 8, mixing_collate, 2, True, "forkserver", {9}, None).via("a start method")
@example(1, "strided", 8, None, 3, False, "fork", {3, 12}, 1).via("kills in shared batches")
@pytest.mark.filterwarnings("ignore:Restart")
def test_batches_are_the_same_however_they_are_made(
    tmp_path_factory,
    seed,
    sample,
    batch_size,
    collate_fn,
    workers,
    persistent,
    context,
    deadly,
    resume_at,
):
    common = {"seed": seed, "shuffle": True, "batch_size": batch_size, "collate_fn": collate_fn}
    seed_all(1)
    expected = epochs(DataLoader(Augmented(22, sample), **common))
    dataset = Augmented(22, sample, tmp_path_factory.mktemp("graves"), deadly)
    if workers:
        common |= {"persistent_workers": persistent, "multiprocessing_context": context}
    seed_all(2)
    loader, got = DataLoader(dataset, num_workers=workers, max_worker_restarts=2, **common), []
    if resume_at is not None:
        batches = iter(loader)
        got = [next(batches) for _ in range(resume_at)]
        state = pickle.dumps(loader.state_dict())
        loader.close()
        loader = DataLoader(dataset, num_workers=workers, max_worker_restarts=2, **common)
        loader.load_state_dict(pickle.loads(state))
    with loader:
        assert_same([got + list(loader), list(loader)], expected)
    assert len(list(dataset.graves.iterdir())) == (len(deadly) if workers else 0)


def draws(index):
    return index, random.random(), np.random.rand(), torch.rand((), dtype=torch.float64)


def by_index(loader):
    return {
        int(row[0]): tuple(map(float, row[1:]))
        for batch in loader
        for row in zip(*batch, strict=True)
    }


def test_no_two_samples_epochs_seeds_ranks_or_generators_draw_alike():
    loaders = [DataLoader(Table(8, draws), 4, sampler=[0, 0, 0, 1], seed=seed) for seed in (0, 1)]
    batches = [batch for loader in loaders for _ in range(2) for batch in loader]
    values = torch.cat([column for batch in batches for column in batch[1:]])
    assert len(set(values.tolist())) == len(values) == 48


def test_a_sample_keeps_its_draws_with_any_batch_size_or_world_size():
    dataset, found = Table(12, draws), []
    for size, ranks in [(4, 1), (5, 2), (1, 3)]:
        samplers = [DistributedSampler(dataset, ranks, rank) for rank in range(ranks)]
        parts = [by_index(DataLoader(dataset, size, sampler=s, seed=3)) for s in samplers]
        found.append({index: row for part in parts for index, row in part.items()})
    assert found[0] == found[1] == found[2]
    assert len(set(found[0].values())) == 12


class LazySampler:
    def __iter__(self):
        return (random.randrange(4) + int(torch.randint(4, ())) for _ in range(12))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("order", ["shuffle", "generator", "lazy", "stream"])
def test_the_trainers_generators_are_left_alone_and_do_not_matter(workers, order):
    runs = []
    for outside in (1, 2):
        seed_all(outside)
        generator = torch.Generator().manual_seed(outside)
        options = {
            "shuffle": {"shuffle": True},
            "generator": {"shuffle": True, "generator": generator},
            "lazy": {"sampler": LazySampler()},
        }.get(order, {})
        dataset = Stream(12) if order == "stream" else Table(12)
        loader = DataLoader(
            dataset, 3, num_workers=workers, seed=5, collate_fn=mixing_collate, **options
        )
        before, runs = (fingerprint(), generator.get_state()), [*runs, []]
        for batch in loader:
            assert fingerprint() == before[0]
            runs[-1].append(batch)
            noise()
            before = fingerprint(), before[1]
        assert torch.equal(generator.get_state(), before[1])
    assert_same(*runs)


def test_ranks_whose_samplers_have_generators_of_their_own_keep_different_orders():
    def order(rank):
        sampler = RandomSampler(range(50), generator=torch.Generator().manual_seed(rank))
        return list(DataLoader(range(50), None, sampler=sampler, seed=0))

    assert order(0) == order(0) != order(1)


class KnowsEpoch(Table):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return -1 if self.epoch is None else self.epoch, index, noise()


@pytest.mark.parametrize("seed", [None, 0])
def test_set_epoch_reaches_the_sampler_and_persistent_workers(seed):
    dataset = KnowsEpoch(8)
    sampler = DistributedSampler(dataset, 1, 0)
    options = {"num_workers": 2, "persistent_workers": True, "seed": seed}
    with DataLoader(dataset, 2, sampler=sampler, **options) as loader:
        assert {int(batch[0][0]) for batch in loader} == {-1}
        loader.set_epoch(7)
        assert {int(batch[0][0]) for batch in loader} == {7} == {sampler.epoch}
        with pytest.raises(ValueError, match="epoch must be an integer from 0 up"):
            loader.set_epoch(1.5)


def test_epochs_count_on_from_the_one_that_was_set_on_the_loader_or_the_sampler():
    loader = DataLoader(Table(9), 3, shuffle=True, seed=0)
    counted = epochs(loader, 3)
    loader.set_epoch(1)
    assert_same(epochs(loader), counted[1:])
    assert [b[1].tolist() for b in counted[0]] != [b[1].tolist() for b in counted[1]]
    dataset = Table(9)
    first, second = (
        DataLoader(dataset, 3, sampler=DistributedSampler(dataset, 1, 0), seed=0) for _ in "12"
    )
    first.set_epoch(4)
    second.sampler.set_epoch(4)
    assert_same(list(first), list(second))


@pytest.mark.parametrize("kind", [Stream, ResumableStream])
@pytest.mark.parametrize("workers", [0, 2])
def test_each_workers_stream_repeats_with_new_or_persistent_workers_and_after_a_resume(
    kind, workers
):
    def make(**options):
        return DataLoader(kind(12), 2, num_workers=workers, seed=1, **options)

    expected = epochs(make())
    assert not torch.equal(expected[0][0][0], expected[1][0][0])
    with make(persistent_workers=bool(workers)) as loader:
        assert_same(epochs(loader), expected)
    loader, resumed = make(), make()
    batches = iter(loader)
    got = [next(batches) for _ in range(3)]
    resumed.load_state_dict(loader.state_dict())
    assert_same([got + list(resumed), list(resumed)], expected)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda d: Subset(d, range(12))])
def test_getitems_gets_whole_batches(wrap):
    expected = list(DataLoader(wrap(Bulk(12)), 4, seed=0))
    assert expected[0][1].tolist() == [3, 2, 1, 0]
    assert_same(list(DataLoader(wrap(Bulk(12)), 4, seed=0, num_workers=3)), expected)


def test_a_subset_gives_each_sample_its_own_seed():
    dataset = Table(6, draws)
    assert by_index(DataLoader(Subset(dataset, range(6)), 3, seed=0)) == by_index(
        DataLoader(dataset, 2, seed=0)
    )


def seed_of(index):
    return sample_seed()


@pytest.mark.parametrize("workers", [0, 2])
def test_without_a_seed_sample_seed_follows_torchs_generator(workers):
    def seeds(outside):
        torch.manual_seed(outside)
        loader = DataLoader(
            Table(6, seed_of), 2, num_workers=workers, persistent_workers=bool(workers)
        )
        return [seed for epoch in epochs(loader) for batch in epoch for seed in batch.tolist()]

    assert seeds(0) == seeds(0)
    assert len({*seeds(0), *seeds(1)}) == 24


def test_samples_behind_subsets_have_seeds_of_their_own():
    dataset = Subset(Subset(Table(8, seed_of), range(8)), range(8))
    assert len(set(torch.cat(list(DataLoader(dataset, 4))).tolist())) == 8


def test_getitems_has_one_seed_and_warns_if_it_asks_twice():
    class Once(Table):
        def __getitems__(self, indices):
            return [sample_seed()] * len(indices)

    class ForEach(Table):
        def __getitems__(self, indices):
            return [sample_seed() for _ in indices]

    once = list(DataLoader(Once(8), 4, seed=0))
    assert once[0][0] != once[1][0]
    with pytest.warns(UserWarning, match="the same throughout one call of __getitems__"):
        assert_same(list(DataLoader(ForEach(8), 4, seed=0)), once)


def test_sample_seed_is_refused_outside_a_fetch():
    list(DataLoader(Table(2, seed_of)))
    with pytest.raises(PinlaneError, match="only while pinlane's DataLoader is fetching"):
        sample_seed()


@given(st.integers(0, 2**63), st.integers(0, 2**31))
def test_the_seeds_of_an_epoch_are_distinct_and_fit_numpy(key, first):
    seeds = {Seeds(key, first, 3).of(place) for place in range(200)}
    assert len(seeds) == 200
    assert 0 <= min(seeds) <= max(seeds) < 2**32


def test_a_subclasss_own_seed_is_not_the_option():
    class Own(DataLoader):
        def __init__(self, *arguments, **options):
            self.seed = "mine"
            super().__init__(*arguments, **options)

    runs = []
    for kind in (Own, torch.utils.data.DataLoader):
        seed_all(0)
        runs.append(list(kind(Table(6), 2, shuffle=True)))
    assert_same(*runs)
    assert_same(list(own := Own(Table(6), 2, seed=1)), list(DataLoader(Table(6), 2, seed=1)))
    assert own.seed == "mine"


@pytest.mark.parametrize(
    "option",
    [{"seed": 1.5}, {"concurrency": 0}, {"max_skipped_samples": -1}, {"num_workers": "many"}],
)
def test_a_bad_value_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be an integer"):
        DataLoader(range(3), **option)
