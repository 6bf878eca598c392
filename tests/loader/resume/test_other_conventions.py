"""Methods called `state_dict` that do not save a position, or that fail."""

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
