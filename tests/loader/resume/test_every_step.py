"""Samplers and streams as people write them, resumed from every step, twice in a row."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from pinlane import DataLoader
from pinlane.loader.replay import randomness
from tests.loader.resume.every_step import (
    check_exact,
    of_dataset,
    of_loader,
    of_sampler,
    plain,
    resumed_runs,
)
from tests.loader.resume.test_dataset_state import Lines
from tests.loader.resume.test_resuming import Counting

pytestmark = pytest.mark.usefixtures("host")

SIZE = 6
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def share(items):
    info = data.get_worker_info()
    return items if info is None else items[info.id :: info.num_workers]


class Buckets:
    """Shuffles its own list of batches in place, with its own generator."""

    def __init__(self):
        self.rng = random.Random(0)
        self.batches = [[0, 1], [2], [3, 4, 5]]

    def __iter__(self):
        self.rng.shuffle(self.batches)
        yield from self.batches


class InPlace:
    """Its `set_epoch` shuffles in place, and keeps no number."""

    def __init__(self):
        self.order = np.arange(SIZE)
        self.rng = np.random.default_rng(0)

    def set_epoch(self, epoch):
        self.rng.shuffle(self.order)

    def __iter__(self):
        return iter(self.order.tolist())


class InPlaceByEpoch:
    def __init__(self):
        self.order = list(range(SIZE))
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch
        random.Random(epoch).shuffle(self.order)

    def __iter__(self):
        return iter(self.order)


class SelfCounting:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from random.Random(self.epoch).sample(range(SIZE), SIZE)


class EpochInState:
    """As lhotse's samplers."""

    epoch = done = 0

    def set_epoch(self, epoch):
        if epoch != self.epoch:
            self.epoch = epoch
            self.done = 0

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        vars(self).update(state)

    def __len__(self):
        return SIZE

    def __iter__(self):
        for index in random.Random(self.epoch).sample(range(SIZE), SIZE)[self.done :]:
            self.done += 1
            yield index
        self.done = 0


class Passes(data.IterableDataset):
    """Counts its own epochs, as WebDataset's `detshuffle` does."""

    def __init__(self):
        self.epoch = -1

    def __iter__(self):
        self.epoch += 1
        yield from share(random.Random(self.epoch).sample(range(SIZE), SIZE))


class Told(data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from share(random.Random(self.epoch).sample(range(SIZE), SIZE))


class LateShuffle(data.IterableDataset):
    """Makes its generator in its first pass."""

    rng = None

    def __iter__(self):
        self.rng = self.rng or random.Random(0)
        yield from share(self.rng.sample(range(SIZE), SIZE))


class ShuffledThenSkipped(data.IterableDataset):
    """Its state is a position in an order that it draws at the top of `__iter__`."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.done = 0

    def __iter__(self):
        for item in share(self.rng.permutation(SIZE).tolist())[self.done :]:
            self.done += 1
            yield item
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class DrawsUpToItsPosition(ShuffledThenSkipped):
    """Picks between two sources at random, and finds its position by picking again."""

    def __iter__(self):
        sources = [iter(range(SIZE)), iter(range(10, 10 + SIZE))]
        for place in range(SIZE):
            item = next(sources[self.rng.random() < 0.5])
            if place >= self.done:
                self.done += 1
                yield item
        self.done = 0


class Augmented(data.Dataset):
    """Has one generator from the start, and makes another only for its later samples."""

    def __init__(self):
        self.rng = np.random.RandomState(0)
        self.late = None

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        if index < 2:
            return self.rng.rand()
        self.late = self.late or random.Random(1)
        return self.rng.rand() + self.late.random()


class AugmentedStream(ShuffledThenSkipped):
    def __iter__(self):
        while self.done < SIZE // 2:
            self.done += 1
            yield self.rng.random()
        self.done = 0


def sampled(kind, **more):
    return lambda **options: DataLoader(range(SIZE), 2, sampler=kind(), **more, **options)


def of(kind, **more):
    return lambda **options: DataLoader(kind(), 2, **more, **options)


def with_generator(**options):
    return DataLoader(range(SIZE), 2, True, generator=torch.Generator().manual_seed(1), **options)


EXACT = {
    "generator": (with_generator, None),
    "distributed": (sampled(lambda: data.DistributedSampler(range(SIZE), 1, 0)), of_sampler),
    "buckets": (lambda **more: DataLoader(range(SIZE), batch_sampler=Buckets(), **more), None),
    "in place": (sampled(InPlace), of_sampler),
    "in place, told by the loader": (sampled(InPlace), of_loader),
    "in place by epoch": (sampled(InPlaceByEpoch), of_sampler),
    "counts its epochs": (sampled(SelfCounting), None),
    "epoch in its state": (sampled(EpochInState), of_sampler),
    "epoch in its state, seeded": (sampled(EpochInState, seed=0), of_loader),
    "state": (lambda **options: DataLoader(range(7), 3, sampler=Counting(), **options), None),
    "stream counts its epochs": (of(Passes), None),
    "stream is told its epoch": (of(Told), of_dataset),
    "stream makes its generator late": (of(LateShuffle), None),
    "stream shuffles, then skips": (of(ShuffledThenSkipped), None),
    "stream draws up to its position": (of(DrawsUpToItsPosition), None),
    "own iterator": (of(Lines), None),
    "own generators": (of(Augmented, track_rng=True), None),
    "stream with its own generator": (of(AugmentedStream, track_rng=True), None),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("options", [{}, pytest.param(PERSISTENT, marks=pytest.mark.full)])
def test_twice_resumed_run_is_the_unbroken_run(name, options):
    make, set_epoch = EXACT[name]
    if options and set_epoch is of_dataset:  # only the loader reaches persistent workers
        set_epoch = of_loader
    check_exact(lambda: make(**options), set_epoch, every=4 if options else 1)


class Windows(data.Dataset):
    """Draws from every kind of generator, as a dataset of random windows of a token file does."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.late = None

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.late = self.late or random.Random(0)
        draws = [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]
        return torch.tensor([*draws, self.rng.random(), self.late.random()], dtype=torch.float64)


class WindowStream(Windows, data.IterableDataset):
    done = 0

    def __iter__(self):
        while self.done < SIZE:
            self.done += 1
            yield self[0]
        self.done = 0


class ResumableWindows(WindowStream):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def draws_in(batches):
    return [(kind, draw) for _, batch in batches for row in batch for kind, draw in enumerate(row)]


ONE = {"num_workers": 1, "persistent_workers": True}


@pytest.mark.parametrize("kind", [Windows, WindowStream, ResumableWindows])
@pytest.mark.parametrize("options", [{}, pytest.param(ONE, marks=pytest.mark.full)])
def test_no_draw_is_repeated_by_default(kind, options):
    whole, *others = resumed_runs(
        lambda: DataLoader(kind(), 3, **options), every=3 if options else 1
    )
    for number, batches in enumerate(others):
        assert len(set(draws_in(batches))) == len(draws_in(whole)), number


@pytest.mark.parametrize("kind", [Windows, WindowStream, ResumableWindows])
@pytest.mark.parametrize("batches", [0, 1])
def test_trainer_that_restores_its_own_generators_goes_on_exactly(kind, batches):
    first, resumed = DataLoader(kind(), 2), DataLoader(kind(), 2)
    list(first)
    rest = iter(first) if batches else first
    for _ in range(batches):
        next(rest)
    state, trainers = first.state_dict(), randomness.capture()
    expected = plain(list(rest))
    resumed.load_state_dict(state)
    randomness.restore(trainers)
    assert plain(list(resumed)) == expected


def test_no_draw_is_repeated_while_the_number_of_workers_changes():
    state, batches = {}, []
    for workers in (2, 0, 1, 2, 0, 2):
        torch.manual_seed(0)
        loader = DataLoader(Windows(), 1, num_workers=workers)
        loader.load_state_dict(state)
        batches.append((0, next(iterator := iter(loader)).tolist()))
        state = loader.state_dict()
        del iterator
    assert len(set(draws_in(batches))) == 5 * SIZE


@pytest.mark.parametrize("kind", [Windows, ResumableWindows])
def test_restarted_worker_repeats_no_draw(kind):
    died = torch.multiprocessing.Value("i", 0, lock=False)

    def collate(samples):
        died.value += 1
        if died.value in (3, 6):
            os._exit(1)
        return torch.stack(samples)

    loader = DataLoader(kind(), 1, num_workers=1, max_worker_restarts=2, collate_fn=collate)
    with pytest.warns(RuntimeWarning, match="Restart"):
        batches = [(0, batch.tolist()) for batch in loader]
    assert len(set(draws_in(batches))) == 5 * SIZE


class BucketsWithGlobalRandom:
    def __iter__(self):
        buckets = [list(range(start, 12, 2)) for start in range(2)]
        while buckets := [bucket for bucket in buckets if bucket]:
            bucket = random.choice(buckets)
            yield [bucket.pop(random.randrange(len(bucket))) for _ in range(2)]


@pytest.mark.filterwarnings("ignore:The resumed epoch is empty")
def test_a_sampler_that_draws_from_a_global_generator_as_it_goes_resumes_twice():
    check_exact(lambda: DataLoader(range(12), batch_sampler=BucketsWithGlobalRandom()), of_loader)
