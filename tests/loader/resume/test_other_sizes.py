"""Resuming with another number of workers, world size or batch size."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from pinlane import DataLoader, sample_seed
from tests.loader.datasets import ResumableStream, Table, seed_all
from tests.loader.resume.test_moments import Summing, saved_after
from tests.loader.resume.test_resuming import WORKERS, Counting, noisy, stored
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("host")

NONE, TWO, PERSISTENT = WORKERS
ONE = {"num_workers": 1}


def check_change(make, was, now, epochs=1):
    """Resume from before, in and after the second epoch, and compare so many epochs."""
    seed_all(0)
    loader, states, batches = make(**was), [], []
    count = sum(1 for _ in loader)
    states.append((0, loader.state_dict()))
    for batch in loader:
        batches.append(batch)
        if len(batches) in (1, count):
            states.append((len(batches), loader.state_dict()))
    later = [list(loader) for _ in range(epochs - 1)]
    for received, state in states:
        seed_all(1)
        resumed = make(**now)
        resumed.load_state_dict(stored(state))
        assert_same([list(resumed) for _ in range(epochs)], [batches[received:], *later])


@pytest.mark.parametrize(
    "order",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(2)},
        lambda: {"sampler": Counting()},
    ],
    ids=["global", "generator", "state"],
)
@pytest.mark.parametrize(
    ("was", "now"),
    [(NONE, ONE), (ONE, NONE), (PERSISTENT, ONE), (ONE, PERSISTENT), (PERSISTENT, NONE)],
)
def test_other_workers_keep_the_order(was, now, order):
    check_change(lambda **workers: DataLoader(range(7), 2, **order(), **workers), was, now)


@pytest.mark.parametrize(
    ("was", "now"),
    [
        (NONE, PERSISTENT),
        (TWO, NONE),
        ({"num_workers": "auto"}, ONE),
        (ONE, {"num_workers": "auto"}),
    ],
)
def test_with_a_seed_other_workers_keep_the_augmentation(was, now):
    def make(**workers):
        return DataLoader(Table(7, noisy), 2, True, seed=3, track_rng=True, **workers)

    check_change(make, was, now, epochs=2)


@pytest.mark.parametrize(
    ("was", "now"), [({"concurrency": 3}, ONE), (NONE, ONE | {"concurrency": 3})]
)
@pytest.mark.parametrize("seed", [None, 3])
def test_other_concurrency_keeps_the_order_and_with_a_seed_the_sample_seeds(was, now, seed):
    data = Table(7, lambda index: index if seed is None else sample_seed())
    check_change(lambda **options: DataLoader(data, 2, True, seed=seed, **options), was, now)


def test_seed_that_auto_drew_travels_in_the_state():
    def make():
        return DataLoader(Table(7, noisy), 2, True, num_workers="auto")

    check_change(make, {}, {})


@pytest.mark.filterwarnings("ignore:The DataLoader left index")
@pytest.mark.parametrize("now", [NONE, ONE, {"concurrency": 2}])
def test_skipped_samples_still_count_after_a_resume(now):
    def make(**options):
        data = Table(9, lambda index: 1 // (index % 3))
        return DataLoader(data, 3, max_skipped_samples=2, **options)

    resumed = make(**now)
    resumed.load_state_dict(saved_after(1, make())[0])
    batches = iter(resumed)
    assert next(batches).tolist() == [1, 0]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_track_rng_warns_that_other_workers_augment_otherwise():
    state, rest = saved_after(1, DataLoader(Table(7, noisy), 2, True, track_rng=True))
    indices = [batch[0] for batch in rest]
    resumed = DataLoader(Table(7, noisy), 2, True, num_workers=1, track_rng=True)
    with pytest.warns(UserWarning, match="num_workers was 0 and is now 1.*will differ"):
        resumed.load_state_dict(state)
    assert_same([batch[0] for batch in resumed], indices)


def ranks_of(data, ranks, batch_size, state=None, drop_last=False, **options):
    """The loaders of one job."""
    loaders = []
    for rank in range(ranks):
        sampler = DistributedSampler(data, ranks, rank, drop_last=drop_last)
        loaders.append(DataLoader(data, batch_size, sampler=sampler, collate_fn=list, **options))
        if state is None:
            loaders[-1].set_epoch(3)
        else:
            loaders[-1].load_state_dict(state)
    return loaders


JOB = st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(0, 3), st.integers(0, 3))


@settings(max_examples=40)
@given(st.integers(1, 40), st.lists(JOB, min_size=2, max_size=4), st.booleans())
def test_jobs_of_any_sizes_take_each_sample_once_with_its_augmentation(length, jobs, drop_last):
    data, state, seen = Table(length, noisy), None, []
    whole = [sample for batch in ranks_of(data, 1, 5, seed=0)[0] for sample in batch]
    for number, (ranks, batch_size, steps, saver) in enumerate(jobs, 1):
        loaders = ranks_of(data, ranks, batch_size, state, drop_last, seed=0)
        steps = None if number == len(jobs) else steps
        iterators = [iter(loader) for loader in loaders]
        while steps is None or (steps and loaders[0].state_dict()["yielded"] < len(loaders[0])):
            batches = [next(iterator, None) for iterator in iterators]
            if batches == [None] * ranks:
                break
            seen += itertools.chain.from_iterable(zip(*batches, strict=True))
            steps = steps and steps - 1
        state = loaders[saver % ranks].state_dict()
    assert seen[:length] == whole[: len(seen)]
    most = max(job[0] for job in jobs)
    assert length - most < len(seen) <= length if drop_last else length <= len(seen) < length + most


@pytest.mark.parametrize("options", [NONE, ONE | {"persistent_workers": True}])
def test_epoch_after_a_change_of_size_is_the_samplers_own(options):
    state, _ = saved_after(2, ranks_of(range(20), 2, 2)[1])
    loader = ranks_of(range(20), 3, 3, state, **options)[2]
    assert len(list(loader)) == 2
    loader.set_epoch(4)
    assert [index for batch in loader for index in batch] == list(loader.sampler)


def test_ranks_that_share_one_state_augment_differently():
    data = Table(20, lambda _: torch.rand(1).item())
    state, _ = saved_after(1, ranks_of(data, 2, 2, **ONE)[0])
    firsts = [next(iter(loader))[0] for loader in ranks_of(data, 3, 2, state, **ONE)]
    assert len(set(firsts)) == 3


def test_other_size_with_another_order_is_refused():
    state, _ = saved_after(2, ranks_of(range(20), 2, 2)[0])
    loader = ranks_of(range(20), 3, 2, state)[1]
    loader.sampler.seed = 9
    with pytest.raises(ValueError, match="did not repeat"):
        iter(loader)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda n: DataLoader(ResumableStream(9), num_workers=n - 1), "num_workers.*own position"),
        (lambda n: DataLoader(Summing(), num_workers=n - 1), "num_workers.*own position"),
        (lambda n: DataLoader(range(9), n, True), "batch_size.*Only torch's DistributedSampler"),
        (lambda n: ranks_of(range(9), n, 1, in_order=False)[0], "num_replicas.*in_order=False"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make(2).load_state_dict(saved_after(1, make(1))[0])
