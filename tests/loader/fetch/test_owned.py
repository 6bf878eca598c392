"""With a seed, the generators that a dataset owns follow it, wherever they are kept."""

import functools
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, get_worker_info

from pinlane import DataLoader, PinlaneError
from pinlane.loader.replay.holdings import Holdings

RNG = np.random.default_rng()
BY_WORKER = [random.Random() for _ in range(3)]


def worker_id():
    return get_worker_info().id if get_worker_info() else 0


def endless(generator):
    while True:
        yield generator.random()


class Step:
    def __init__(self):
        self.R = np.random.RandomState()


class Everywhere(Dataset):
    """Each column is a draw from another generator. The system has seeded them all."""

    of_class = np.random.RandomState()

    def __init__(self):
        self.plain = torch.Generator()
        self.plain.seed()
        self.in_set = {random.Random()}
        self.in_array = np.array([None, np.random.default_rng()])
        self.suspended = endless(random.Random())
        self.bound = functools.partial(np.random.default_rng().uniform, 0, 1)
        self.parent = np.random.default_rng()
        self.sequence = np.random.SeedSequence()
        self.side_by_side = [np.random.default_rng() for _ in range(3)]
        self.by_worker = tuple(np.random.default_rng() for _ in range(3))
        self.steps_by_worker = {number: Step() for number in range(3)}
        self.lazy = None
        self.lazy_by_worker = {}

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.lazy = self.lazy or np.random.default_rng()
        if worker_id() not in self.lazy_by_worker:
            self.lazy_by_worker[worker_id()] = random.Random()
        draws = [
            RNG.random(),
            BY_WORKER[worker_id()].random(),
            self.of_class.rand(),
            torch.rand((), generator=self.plain, dtype=torch.float64).item(),
            next(iter(self.in_set)).random(),
            self.in_array[1].random(),
            next(self.suspended),
            self.bound(),
            self.parent.spawn(1)[0].random(),
            np.random.default_rng(self.sequence.spawn(1)[0]).random(),
            self.side_by_side[1].random(),
            *(generator.random() for generator in self.side_by_side),
            self.by_worker[worker_id()].random(),
            self.steps_by_worker[worker_id()].R.rand(),
            self.lazy.random(),
            self.lazy_by_worker[worker_id()].random(),
            random.random(),
        ]
        return np.array(draws)


def two_epochs(dataset, **options):
    with DataLoader(dataset, 2, **{"seed": 0} | options) as loader:
        return torch.cat([batch for _ in range(2) for batch in loader])


def assert_all_differ(draws):
    assert len(draws.unique()) == draws.numel()


@pytest.mark.parametrize("seed", [0, "auto"])
def test_batches_are_the_same_for_any_workers_and_no_draw_repeats(seed):
    runs = []
    for workers, persistent in [(0, False), (1, True), (3, False)]:
        torch.manual_seed(0)
        options = {"num_workers": workers, "persistent_workers": persistent, "seed": seed}
        runs.append(two_epochs(Everywhere(), shuffle=True, **options))
    for run in runs[1:]:
        assert (run == runs[0]).all(0).tolist() == [True] * run.shape[1]
    assert_all_differ(runs[0])


def test_the_trainers_own_objects_are_left_as_they_were():
    dataset = Everywhere()
    dataset[0]
    before, containers = Holdings(dataset).save(), dict(vars(dataset))
    for _ in DataLoader(dataset, 5, seed=0):
        assert Holdings(dataset).save() == before
    assert all(value is containers[name] for name, value in vars(dataset).items())
    assert type(BY_WORKER) is list


class Drawing(Dataset):
    def __init__(self, *generators):
        vars(self).update((f"rng{n}", generator) for n, generator in enumerate(generators))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return np.array([generator.random() for generator in vars(self).values()])


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_generators_that_begin_alike_stay_in_step(make):
    image, mask, other = two_epochs(Drawing(make(1), make(1), make(2)), num_workers=2).T
    assert torch.equal(image, mask)
    assert_all_differ(torch.cat([image, other]))


def renew_generator(worker):
    get_worker_info().dataset.rng0 = np.random.default_rng()


def test_generators_from_worker_init_fn_or_set_epoch_follow_too():
    class Renewing(Drawing):
        def set_epoch(self, epoch):
            self.rng0 = np.random.default_rng()

    expected = two_epochs(Drawing(np.random.default_rng()))
    assert torch.equal(
        two_epochs(Drawing(), num_workers=2, worker_init_fn=renew_generator), expected
    )
    with DataLoader(Renewing(), 2, seed=0, num_workers=2, persistent_workers=True) as loader:
        got = [batch for epoch in (0, 1) for batch in (loader.set_epoch(epoch) or loader)]
    assert torch.equal(torch.cat(got), expected)


def test_only_the_dataset_that_has_the_index_is_seeded():
    class Counting(random.Random):
        seedings = 0

        def seed(self, *arguments):
            Counting.seedings += 1
            super().seed(*arguments)

    def many():
        return Subset(ConcatDataset([Drawing(Counting()) for _ in range(2000)]), range(0, 600, 50))

    dataset, Counting.seedings = many(), 0
    expected = two_epochs(dataset)
    assert Counting.seedings == 24
    assert_all_differ(expected)
    assert torch.equal(two_epochs(many(), num_workers=2), expected)


def test_too_many_generators_are_refused():
    dataset = Drawing()
    dataset.rngs = [torch.Generator() for _ in range(1025)]
    with pytest.raises(
        PinlaneError, match=r"1025 generators for each sample, such as dataset.rngs"
    ):
        two_epochs(dataset)


def test_getitems_and_collate_fn_follow_too():
    class Bulk(Drawing):
        def __getitems__(self, indices):
            return self.rng0.random(len(indices))

    def run(workers):
        generator = np.random.default_rng()
        return two_epochs(
            Bulk(np.random.default_rng()),
            num_workers=workers,
            collate_fn=lambda samples: torch.tensor([*samples, generator.random()]),
        )

    assert torch.equal(run(0), run(2))
    assert_all_differ(run(0))


def test_a_generator_that_appears_too_late_is_named():
    class Late(Drawing):
        def __getitem__(self, index):
            if index == 3:
                self.late = random.Random()
            return index

    with pytest.warns(UserWarning, match="dataset.late was made while loading"):
        list(DataLoader(Late(random.Random()), 4, sampler=range(8), seed=0))


def test_a_dataset_without_generators_is_asked_for_each_sample_once():
    class Logging(Drawing):
        def __getitem__(self, index):
            asked.append(index)
            return index

    asked = []
    two_epochs(Logging())
    assert asked == [*range(6)] * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_each_threads_copy_follows_the_seed(workers):
    def make():
        return Drawing(random.Random(1), random.Random(1), np.random.default_rng())

    assert torch.equal(two_epochs(make(), concurrency=3, num_workers=workers), two_epochs(make()))


def test_a_generator_for_each_thread_follows_the_seed():
    class Local(Drawing):
        def __init__(self):
            self.local = threading.local()

        def __getitem__(self, index):
            if not hasattr(self.local, "rng"):
                self.local.rng = np.random.default_rng()
            return self.local.rng.random()

    assert torch.equal(two_epochs(Local(), concurrency=3), two_epochs(Local()))


class Tasks(Drawing):
    async def __getitem__(self, index):
        return self.rng0.random()


def test_each_task_has_generators_of_its_own_that_follow_the_seed():
    alone = two_epochs(Tasks(random.Random(0)))
    assert torch.equal(two_epochs(Tasks(random.Random(0)), concurrency=3), alone)


def test_a_generator_that_concurrent_fetches_share_is_named_and_repeats_nothing():
    class Tasks(Drawing):
        rng = random.Random(0)  # a class's attribute is not copied for each task

        async def __getitem__(self, index):
            return self.rng.random()

    with pytest.warns(UserWarning, match=r"Concurrent fetches share the generator .*Tasks.rng"):
        two_epochs(Tasks(random.Random(0)), concurrency=2)
    with warnings.catch_warnings(action="ignore"):
        assert_all_differ(two_epochs(Tasks(random.Random(0)), concurrency=2, num_workers=2))


def test_a_step_that_keeps_the_settings_of_a_call_changes_no_seed():
    class Steps(Dataset):
        def __init__(self):
            self.steps = [Step(), Step()]

        def __len__(self):
            return 2

        def __getitem__(self, index):
            self.steps[0].settings = [index]
            return torch.tensor([step.R.rand() for step in self.steps])

    used = DataLoader(Steps(), 2, seed=0)
    list(used)
    fresh = DataLoader(Steps(), 2, seed=0)
    fresh.set_epoch(1)
    assert torch.equal(*used, *fresh)
