"""A stream with a state resumes exactly, however it uses its generators at the start of a pass."""

import numpy as np
import pytest
from torch.utils.data import IterableDataset

from pinlane import DataLoader


class Noisy(IterableDataset):
    """Shuffles in `__iter__` itself or at its first item, with the generator of that name."""

    def __init__(self, at_once=None, at_first_item=None):
        self.at_once = at_once
        self.at_first_item = at_first_item
        self.position = self.start = 0
        self.noise = np.random.default_rng(1)
        self.order = np.random.default_rng(2)

    def __iter__(self):
        self.position = self.start
        self.start = 0
        return self.items(self.shuffled(list(range(12)), self.at_once))

    def shuffled(self, items, name):
        generators = {"order": self.order, "noise": self.noise, "global": np.random}
        return generators[name].permutation(items).tolist() if name else items

    def items(self, items):
        for item in self.shuffled(items, self.at_first_item)[self.position :]:
            self.position += 1
            yield item, self.noise.random()

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = self.start = state["position"]


@pytest.mark.parametrize("taken", [1, 2, 11])
@pytest.mark.parametrize(
    "shuffle", [{}, {"at_once": "order"}, {"at_once": "noise"}, {"at_first_item": "order"}], ids=str
)
def test_order_and_noise_are_those_of_the_unbroken_run(shuffle, taken):
    assert_resumes(shuffle, taken, track_rng=True)


@pytest.mark.parametrize("options", [{"track_rng": True}, {"seed": 0}], ids=str)
@pytest.mark.parametrize("when", ["at_once", "at_first_item"])
def test_a_shuffle_by_a_global_generator_is_repeated(when, options):
    assert_resumes({when: "global"}, 5, **options)


def assert_resumes(shuffle, taken, **options):
    def make():
        np.random.seed(0)
        return DataLoader(Noisy(**shuffle), None, snapshot_every_n_steps=1, **options)

    unbroken = make()
    items = iter(unbroken)
    for _ in range(taken):
        next(items)
    state = unbroken.state_dict()
    expected = [*items, *unbroken]
    resumed = make()
    resumed.load_state_dict(state)
    assert [*resumed, *resumed] == expected


class Uneven(Noisy):
    """Shuffles at its first item, and draws for each one with the same generator."""

    def items(self, items):
        generator = np.random if self.at_first_item == "global" else self.noise
        for place, item in enumerate(self.shuffled(items, self.at_first_item)):
            if place >= self.position:
                self.position += 1
                generator.random(100 if place == 1 else 1)  # more than the shuffle takes
                yield item


@pytest.mark.parametrize("options", [{}, {"track_rng": True}, {"seed": 0}], ids=str)
@pytest.mark.parametrize("generator", ["global", "noise"])
@pytest.mark.parametrize("taken", [1, 2, 11])
def test_one_generator_for_the_shuffle_and_the_items_keeps_the_order(generator, taken, options):
    def make():
        np.random.seed(0)
        return DataLoader(
            Uneven(at_first_item=generator), None, snapshot_every_n_steps=1, **options
        )

    unbroken = make()
    items = iter(unbroken)
    for _ in range(taken):
        next(items)
    state = unbroken.state_dict()
    rest = list(items)
    resumed = make()
    resumed.load_state_dict(state)
    assert list(resumed) == rest
