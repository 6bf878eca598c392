"""States from just after `iter()`, and from after the last batch of an epoch."""

import warnings

import pytest
from torch.utils.data import DistributedSampler, IterableDataset

from pinlane import DataLoader
from tests.loader.datasets import ResumableStream
from tests.loader.resume.every_step import of_loader, of_sampler, plain
from tests.loader.resume.test_every_step import (
    PERSISTENT,
    SIZE,
    EpochInState,
    Told,
    sampled,
    with_generator,
)

pytestmark = [pytest.mark.usefixtures("host"), pytest.mark.filterwarnings("error")]


def counted(loader):
    return [plain(batch) for _, batch in zip(range(len(loader)), loader, strict=False)]


LOADERS = {
    "seed": (lambda **options: DataLoader(range(SIZE), 2, True, seed=0, **options), None),
    "generator": (with_generator, None),
    "distributed": (sampled(lambda: DistributedSampler(range(SIZE), 1, 0)), of_sampler),
    "epoch in its state": (sampled(EpochInState), of_loader),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, PERSISTENT])
def test_counted_epoch_has_ended_once_its_iterator_is_dropped(name, options):
    make, set_epoch = LOADERS[name]

    def epoch(loader, number):
        if set_epoch is not None:
            set_epoch(loader, number)
        return counted(loader)

    with make(**options) as unbroken, make(**options) as resumed:
        epoch(unbroken, 0)
        with warnings.catch_warnings(action="error"):
            resumed.load_state_dict(unbroken.state_dict())
            assert [epoch(resumed, n) for n in (1, 2)] == [epoch(unbroken, n) for n in (1, 2)]


def test_setting_the_counted_epoch_again_does_not_repeat_it():
    first, resumed = (DataLoader(range(SIZE), 2) for _ in range(2))
    first.set_epoch(3)
    counted(first)
    resumed.load_state_dict(first.state_dict())
    resumed.set_epoch(3)
    assert list(resumed) == []


@pytest.mark.parametrize("options", [{}, PERSISTENT])
@pytest.mark.parametrize("dataset", [lambda: range(SIZE), lambda: ResumableStream(SIZE, int)])
def test_empty_epoch_that_may_be_a_surprise_is_announced_once(dataset, options):
    with DataLoader(dataset(), 2, **options) as first, DataLoader(dataset(), 2, **options) as later:
        for _ in first:
            state = first.state_dict()
        later.load_state_dict(state)
        with pytest.warns(UserWarning, match="resumed epoch is empty") as said:
            assert list(later) == []
        assert plain(list(later)) == plain(list(first))
        assert [warning.filename for warning in said] == [__file__]


def test_later_epoch_of_the_dataset_begins_whole():
    first, resumed = (DataLoader(Told(), 2) for _ in range(2))
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    first.dataset.set_epoch(1), resumed.dataset.set_epoch(1)
    with pytest.warns(UserWarning, match="Epoch 1 begins whole"):
        assert plain(list(resumed)) == plain(list(first))


class Once(IterableDataset):
    """It never goes back to its start by itself."""

    at = 0

    def __iter__(self):
        while self.at < SIZE:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class OwnIterator(Once):
    def __iter__(self):
        return self

    def __next__(self):
        return next(super().__iter__())


@pytest.mark.parametrize("kind", [Once, OwnIterator])
def test_state_from_just_after_iter_gives_the_whole_epoch(kind):
    loader = DataLoader(kind(), 4)
    batches = iter(loader)
    state, whole = loader.state_dict(), plain(list(batches))
    loader.load_state_dict(state)
    assert plain(list(loader)) == whole == [[1, 2, 3, 4], [5, 6]]
