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
        return getattr(self, name).permutation(items).tolist() if name else items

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
    def make():
        return DataLoader(Noisy(**shuffle), None, track_rng=True, snapshot_every_n_steps=1)

    unbroken = make()
    items = iter(unbroken)
    for _ in range(taken):
        next(items)
    state = unbroken.state_dict()
    expected = [*items, *unbroken]
    resumed = make()
    resumed.load_state_dict(state)
    assert [*resumed, *resumed] == expected
