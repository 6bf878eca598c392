"""Methods called `state_dict` that do not save a position, or that fail."""

import os
import threading

import pytest
import torch

import pinlane
from tests.loader.datasets import Stream

pytestmark = pytest.mark.usefixtures("host")


class OtherConvention:
    """As in MosaicML's and Lightning's streaming datasets."""

    def state_dict(self, samples_seen):
        return {"seen": samples_seen}

    def load_state_dict(self, state):
        raise AssertionError


class Refusing(OtherConvention):
    def state_dict(self):
        raise OSError("not now")


class Unpicklable(OtherConvention):
    def state_dict(self):
        return {"lock": threading.Lock()}


def loader_with(mixin, part, workers):
    if part == "sampler":
        sampler = type("Sampler", (mixin, list), {})(range(4))
        return pinlane.DataLoader(range(4), sampler=sampler, num_workers=workers)
    return pinlane.DataLoader(type("Data", (mixin, list), {})(range(4)), num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("part", ["dataset", "sampler"])
def test_state_dict_of_another_convention_is_left_alone(part, workers):
    loader = loader_with(OtherConvention, part, workers)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert [int(batch) for batch in loader] == [1, 2, 3]


@pytest.mark.parametrize(
    ("mixin", "part", "workers"),
    [
        (Refusing, "dataset", 0),
        (Refusing, "dataset", 1),
        (Refusing, "sampler", 0),
        (Unpicklable, "dataset", 1),
    ],
)
def test_state_that_cannot_be_saved_fails_only_whoever_asks_for_it(mixin, part, workers):
    loader = loader_with(mixin, part, workers)
    for _ in range(2):
        assert [int(batch) for batch in loader] == [0, 1, 2, 3]
    next(iter(loader))
    with pytest.raises(pinlane.PinlaneError, match=rf"(?s){part}.*(not now|lock)"):
        loader.state_dict()


def test_weights_of_a_dataset_that_is_a_module_are_not_its_position():
    class Generating(Stream, torch.nn.Module):
        pass

    loader = pinlane.DataLoader(Generating(3, int), None)
    torch.nn.Module.__init__(loader.dataset)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == [1, 2]


def test_a_worker_with_such_a_stream_is_restarted_by_reading_it_again():
    class Rows(OtherConvention, torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(6))

    calls = torch.multiprocessing.Value("i", 0, lock=False)

    def collate(samples):
        calls.value += 1
        if calls.value == 4:
            os._exit(1)
        return samples[0]

    loader = pinlane.DataLoader(Rows(), num_workers=1, max_worker_restarts=1, collate_fn=collate)
    with pytest.warns(RuntimeWarning, match="Restart"):
        assert list(loader) == list(range(6))
