"""`loader.set_epoch` reaches the datasets inside torch's wrappers."""

import warnings

import pytest
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DistributedSampler,
    IterableDataset,
    StackDataset,
    Subset,
)

from pinlane import DataLoader
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("host")


class Epochs:
    """Each sample is the epoch that the dataset was last told."""

    def __init__(self):
        self.told = [-1]

    def set_epoch(self, epoch):
        self.told.append(epoch)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.told[-1]


class EpochStream(Epochs, IterableDataset):
    def __iter__(self):
        yield self.told[-1]


WRAPPED = {
    "subset": (lambda: Subset(Epochs(), [1]), [7]),
    "nested": (lambda: Subset(ConcatDataset([[0], Subset(Epochs(), [0])]), [1, 0]), [7, 0]),
    "stack": (lambda: StackDataset(Epochs(), [0, 1]), [[7, 0], [7, 1]]),
    "named stack": (lambda: StackDataset(a=Subset(Epochs(), [0])), [{"a": 7}]),
    "chain": (lambda: ChainDataset([EpochStream(), EpochStream()]), [7, 7]),
}


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("name", WRAPPED)
def test_wrapped_datasets_are_told(name, options):
    make, expected = WRAPPED[name]
    with DataLoader(make(), None, **options) as loader:
        assert list(loader) != expected
        loader.set_epoch(7)
        assert list(loader) == expected


def test_resumed_loader_tells_them_the_saved_epoch():
    first, resumed = (DataLoader(Subset(Epochs(), [0, 1]), None) for _ in range(2))
    first.set_epoch(7)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert list(resumed) == [7]


@pytest.mark.parametrize("on_sampler", [False, True])
def test_later_epoch_than_the_loaded_states_begins_whole(on_sampler):
    def at_epoch(epoch, state):
        loader = DataLoader(range(4), 2, sampler=DistributedSampler(range(4), 1, 0))
        loader.load_state_dict(state)
        (loader.sampler if on_sampler else loader).set_epoch(epoch)
        return loader

    first = at_epoch(3, {})
    batches = iter(first)
    next(batches)
    with pytest.warns(UserWarning, match=r"set_epoch\(4\).* inside epoch 3, after 1 batches"):
        assert len(list(at_epoch(4, first.state_dict()))) == 2
    next(batches)  # all of them, but the loader has not seen the epoch end
    with warnings.catch_warnings(action="error"):
        assert_same(list(at_epoch(4, first.state_dict())), list(at_epoch(4, {})))
        assert list(at_epoch(3, first.state_dict())) == []
        assert list(batches) == []
        assert len(list(at_epoch(4, first.state_dict()))) == 2


def test_each_is_told_once_and_a_wrappers_own_method_decides():
    class Doubling(Subset):
        def set_epoch(self, epoch):
            self.dataset.set_epoch(2 * epoch)

    shared, inner = Epochs(), Epochs()
    DataLoader(ConcatDataset([shared, Subset(shared, [0]), Doubling(inner, [0])])).set_epoch(7)
    assert (shared.told, inner.told) == ([-1, 7], [-1, 14])


def test_chain_over_a_generator_is_not_used_up():
    loader = DataLoader(ChainDataset(EpochStream() for _ in range(2)), None)
    loader.set_epoch(7)
    assert list(iter(loader)) == [-1, -1]
