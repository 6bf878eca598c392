"""`prefetch_next_epoch`: the same batches as without it, whatever the program does next."""

import multiprocessing
import random
import threading
import time

import pytest
import torch
from torch.utils.data import DistributedSampler

import pinlane
from pinlane import DataLoader
from tests.loader.datasets import Stream, Table, noise
from tests.support import assert_same

EARLY = {"num_workers": 2, "persistent_workers": True, "prefetch_next_epoch": True, "seed": 0}


class ToldTheEpoch(Table):
    epoch = 0

    def __init__(self, length):
        super().__init__(length)
        self.fetches = multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        with self.fetches.get_lock():
            self.fetches.value += 1
        return index, self.epoch, noise()


class CountsItsEpochs:
    """Looking ahead must not move it."""

    def __init__(self, dataset):
        self.order, self.passes = list(range(len(dataset))), 0

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return iter(self.order)


SAMPLERS = {
    "shuffled": torch.utils.data.RandomSampler,
    "distributed": lambda dataset: DistributedSampler(dataset, 2, 1),
    "own": CountsItsEpochs,
}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("extra", [{}, {"concurrency": 1, "in_order": False}])
def test_batches_are_the_same_whatever_comes_next(sampler, extra):
    # Each epoch's `set_epoch`, and how many batches it takes.
    program = [(None, 9), (None, 9), (2, 9), (3, 9), (None, 9), (7, 2), (8, 0), (8, 9), (None, 9)]

    def run(**options):
        dataset, epochs = ToldTheEpoch(12), []
        with DataLoader(dataset, 2, sampler=SAMPLERS[sampler](dataset), **options) as loader:
            for epoch, steps in program:
                if epoch is not None:
                    loader.set_epoch(epoch)
                batches = [batch for _, batch in zip(range(steps), loader, strict=False)]
                if extra:
                    batches = sorted(batches, key=lambda batch: int(batch[0][0])) * (steps == 9)
                epochs.append(batches)
        return epochs

    assert_same(run(**EARLY, **extra), run(**EARLY | {"prefetch_next_epoch": False}))


@pytest.mark.parametrize("sets_epoch", ["nobody", "loader", "sampler"])
def test_the_next_epoch_begins_early_and_nothing_is_fetched_twice(sets_epoch):
    dataset = ToldTheEpoch(24)
    sampler = DistributedSampler(dataset, 1, 0)
    with DataLoader(dataset, 2, sampler=sampler, prefetch_factor=2, **EARLY) as loader:
        for epoch in range(4):
            if sets_epoch != "nobody":
                (loader if sets_epoch == "loader" else sampler).set_epoch(epoch)
            assert len(list(loader)) == 12
        deadline = time.monotonic() + 60
        while dataset.fetches.value <= 4 * 24:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    # Epoch 0 does not show whether the sampler is being set, so one guess may be wrong.
    assert dataset.fetches.value <= 4 * 24 + 8 * (2 if sets_epoch == "nobody" else 1)


class Curriculum:
    """It has only two epochs. The third fails in `set_epoch`, `iter()` or after one batch."""

    def __init__(self, fails_in):
        self.fails_in = fails_in
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch
        self.check("set_epoch")

    def __iter__(self):
        self.check("iter")
        return (index for index in range(8) if index < 2 or self.check("next"))

    def check(self, step):
        if self.epoch > 1 and step == self.fails_in:
            raise IndexError("no such epoch")
        return True


@pytest.mark.parametrize("fails_in", ["set_epoch", "iter", "next"])
def test_an_error_in_the_guessed_epoch_comes_only_if_that_epoch_does(fails_in):
    with DataLoader(range(8), 2, sampler=Curriculum(fails_in), **EARLY) as loader:

        def run(epoch):
            loader.set_epoch(epoch)
            return torch.cat([batch for batch in loader]).tolist()  # noqa: C416

        assert [run(0), run(1)] == [list(range(8))] * 2
        with pytest.raises(IndexError, match="no such epoch"):
            run(2)


def test_a_dataset_that_refuses_the_guessed_epoch_leaves_its_workers_usable():
    class TwoEpochs(Table):
        def set_epoch(self, epoch):
            self.size = [64, 128][epoch]

        def __getitem__(self, index):
            return self.size

    with DataLoader(TwoEpochs(8), **EARLY) as loader:
        for epoch, size in [(0, 64), (1, 128), (0, 64), (1, 128), (1, 128)]:
            loader.set_epoch(epoch)
            assert [int(batch) for batch in loader] == [size] * 8


def test_a_sampler_that_cannot_be_copied_is_refused_at_once():
    sampler = CountsItsEpochs(range(1000))
    sampler.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"needs a sampler that copy\.deepcopy"):
        iter(DataLoader(range(1000), sampler=sampler, **EARLY))


def test_a_state_resumes_as_without_it():
    def make(**options):
        return DataLoader(Table(12), 2, shuffle=True, **options)

    reference = make(seed=0)
    expected = [list(reference) for _ in range(2)]
    with make(**EARLY) as loader, make(**EARLY) as resumed:
        batches = iter(loader)
        taken = [next(batches) for _ in range(5)]
        resumed.load_state_dict(loader.state_dict())
        assert_same([taken + list(resumed), list(resumed)], expected)


@pytest.mark.parametrize(
    ("dataset", "options", "need"),
    [
        (Table(4), {"seed": None}, "an integer seed"),
        (Table(4), {"persistent_workers": False}, "persistent_workers=True"),
        (Stream(4), {}, "map-style"),
    ],
)
def test_it_is_refused_where_it_cannot_work(dataset, options, need):
    with pytest.raises(ValueError, match=f"prefetch_next_epoch=True needs.*{need}"):
        DataLoader(dataset, **EARLY | options)


def test_under_install_a_loader_without_persistent_workers_goes_on_without_it():
    loader = torch.utils.data.DataLoader(range(4), 2)
    with (
        pinlane.install(seed=0, prefetch_next_epoch=True),
        pytest.warns(RuntimeWarning, match="does not get prefetch_next_epoch"),
    ):
        assert len(list(loader)) == 2
