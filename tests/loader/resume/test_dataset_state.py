"""Datasets with a `state_dict()` of their own."""

import io
import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from pinlane import DataLoader
from tests.loader.datasets import ResumableStream, noise
from tests.loader.resume.test_resuming import WORKERS, check_every_step

pytestmark = pytest.mark.usefixtures("host")


class Lines(IterableDataset):
    """Its own iterator, which opens its source in `__iter__`. Each pass has other numbers."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        self.file = io.BytesIO(b"".join(b"%d\n" % number for number in range(5)))
        return self

    def __next__(self):
        if not (line := self.file.readline()):
            raise StopIteration
        return int(line) + 10 * self.passes

    def state_dict(self):
        return {"offset": self.file.tell(), "passes": self.passes}

    def load_state_dict(self, state):
        self.file.seek(state["offset"])
        self.passes = state["passes"]


@pytest.mark.parametrize("options", WORKERS)
def test_dataset_that_is_its_own_iterator_gets_its_state_after_iter(options):
    check_every_step(lambda: DataLoader(Lines(), 2, **options))


class WithGenerators(ResumableStream):
    def state_dict(self):
        numpy = np.random.get_state()
        generators = random.getstate(), (numpy[0], numpy[1].tolist(), *numpy[2:])
        return super().state_dict() | {"others": generators, "torch": torch.get_rng_state()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        random.setstate(state["others"][0])
        np.random.set_state(state["others"][1])
        torch.set_rng_state(state["torch"])


@pytest.mark.parametrize("options", [*WORKERS, {"seed": 3}])
def test_state_may_include_the_global_generators(options):
    def make():
        return DataLoader(WithGenerators(5, lambda _: noise()), 2, **options)

    # Before its first batch the dataset has given no state.
    check_every_step(make, next_epoch=False, skip_start=True)
