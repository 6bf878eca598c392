"""Datasets with a `state_dict()` of their own."""

import io
import multiprocessing
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from pinlane import DataLoader
from tests.loader.datasets import ResumableStream, noise
from tests.loader.resume.test_moments import Buffered, Summing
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


@pytest.mark.parametrize(
    "options",
    [{"track_rng": True}, {"seed": 1}, WORKERS[2] | {"track_rng": True}, WORKERS[1] | {"seed": 1}],
)
@pytest.mark.parametrize("kind", [Buffered, Summing])
def test_batches_since_the_last_snapshot_are_replayed(kind, options):
    check_every_step(lambda: DataLoader(kind(), 4, snapshot_every_n_steps=2, **options))


class Heavy(ResumableStream):
    """Counts the calls for its state, each of which takes as long as many batches."""

    def __init__(self):
        super().__init__(60, int)
        self.calls = multiprocessing.Value("i", 0)

    def state_dict(self):
        self.calls.value += 1
        time.sleep(0.05)
        return super().state_dict()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("every", "calls"), [(None, range(1, 6)), (20, range(3, 6))])
def test_costly_state_is_taken_seldom_and_still_resumes(every, calls, workers):
    loader = DataLoader(Heavy(), None, num_workers=workers, snapshot_every_n_steps=every)
    batches = iter(loader)
    assert [next(batches) for _ in range(50)] == list(range(50))
    assert loader.dataset.calls.value in calls
    resumed = DataLoader(Heavy(), None, num_workers=workers)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(range(50, 60))


def test_restarted_worker_replays_from_the_last_snapshot():
    died = multiprocessing.Value("b", False, lock=False)

    def sample(index):
        if index == 7 and not died.value:
            died.value = True
            os._exit(1)
        return index

    options = {"num_workers": 1, "max_worker_restarts": 1, "snapshot_every_n_steps": 5}
    with pytest.warns(RuntimeWarning, match="exit"):
        assert list(DataLoader(ResumableStream(10, sample), None, **options)) == list(range(10))
