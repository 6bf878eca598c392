"""A state describes the batches that the loop has received, whenever it is taken or loaded."""

import contextlib
import itertools
import os
import random
import sys

import pytest
import torch
from torch.utils.data import IterableDataset

import pinlane
from pinlane import DataLoader
from tests.loader.datasets import ResumableStream, Table, seed_all
from tests.loader.resume.test_resuming import Counting, noisy, stored
from tests.support import assert_same, run_python

pytestmark = pytest.mark.usefixtures("host")


class Buffered(IterableDataset):
    """Shuffles with a global generator, which is not part of its state."""

    def __init__(self):
        self.left = list(range(12))

    def __iter__(self):
        while self.left:
            yield self.left.pop(random.randrange(len(self.left)))
        self.left = list(range(12))

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class Summing:
    """A map-style dataset whose samples depend on all that it has fetched."""

    total = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.total = 3 * self.total % 1009 + index
        return self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def states_at_every_call(loader):
    """All batches, and each distinct state from where a signal handler could run in `next()`."""
    batches, states, pid = [], [], os.getpid()

    def handler(frame, event, _):
        if event in ("call", "c_return") and os.getpid() == pid:
            state = (len(batches), loader.state_dict())
            if state not in states[-1:]:
                states.append(state)

    iterator = iter(loader)
    with contextlib.suppress(StopIteration):
        while True:
            sys.setprofile(handler)
            try:
                batch = iterator.__next__()
            finally:
                sys.setprofile(None)
            batches.append(batch)
            random.random()  # the trainer draws too
    return batches, states


CASES = {
    "map": lambda: DataLoader(Table(7, noisy), 3, True, track_rng=True),
    "sampler": lambda: DataLoader(range(7), 3, sampler=Counting()),
    "stream": lambda: DataLoader(ResumableStream(7, noisy), 3, track_rng=True),
    "seeded stream": lambda: DataLoader(ResumableStream(7, noisy), 3, seed=1),
    "workers": lambda: DataLoader(ResumableStream(4, noisy), 3, num_workers=2, track_rng=True),
    "seldom": lambda: DataLoader(Buffered(), 2, track_rng=True, snapshot_every_n_steps=4),
    "seldom, map": lambda: DataLoader(Summing(), 2, True, snapshot_every_n_steps=4),
}


@pytest.mark.parametrize("name", CASES)
def test_state_from_inside_next_resumes_after_the_last_batch_received(name):
    seed_all(0)
    batches, states = states_at_every_call(CASES[name]())
    checked = set()
    for received, state in states:
        assert state["begun"]  # the next epoch begins only once the loop has seen this one end
        # With workers the trainer's generators do not matter, and starting them takes time.
        if not (name == "workers" and received in checked and state is not states[-1][1]):
            checked.add(received)
            resumed, rest = CASES[name](), []
            resumed.load_state_dict(stored(state))
            for batch in resumed:
                rest.append(batch)
                random.random()
            assert_same(rest, batches[received:])
    assert checked >= set(range(len(batches) + 1))


@pytest.mark.parametrize("stop_at", [1, 4, 5])
def test_state_after_ctrl_c_in_a_fetch_loses_nothing(stop_at):
    def sample(index):
        if index == stop_at:
            raise KeyboardInterrupt
        return index

    loader, seen = DataLoader(ResumableStream(9, sample), 3), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(index for batch in loader for index in batch.tolist())
    resumed = DataLoader(ResumableStream(9, int), 3)
    resumed.load_state_dict(loader.state_dict())
    assert seen + torch.cat(list(resumed)).tolist() == list(range(9))


def test_child_that_the_user_forks_reports_the_inherited_position():
    run_python("""
        import os, pinlane
        loader = pinlane.DataLoader(range(40), 2, shuffle=True, num_workers=1)
        batches = iter(loader)
        next(batches), next(batches)
        state = loader.state_dict()
        if (pid := os.fork()) == 0:
            os._exit(loader.state_dict() != state)
        assert os.waitpid(pid, 0)[1] == 0 and state["yielded"] == 2
        assert len(list(batches)) == 18
    """)


def saved_after(batches, loader):
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
    return loader.state_dict(), iterator


@pytest.mark.parametrize("used", [0, 7])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_state_loaded_under_a_live_iterator_takes_effect(options, used):
    state, rest = saved_after(5, DataLoader(range(20), 2, True, **options))
    loader = DataLoader(range(20), 2, True, **options)
    _, batches = saved_after(used, loader)
    loader.load_state_dict(state)
    assert_same(next(batches), next(rest))
    assert loader.state_dict()["yielded"] == 6
    assert_same(list(batches), list(rest))


def test_cancelled_state_leaves_a_live_iterator_alone():
    loader = DataLoader(range(6), 2)
    state, batches = saved_after(1, loader)
    next(batches)
    loader.load_state_dict(state)
    loader.load_state_dict({})
    assert next(batches).tolist() == [4, 5]


def test_iterator_whose_loader_loaded_a_state_and_died_says_so():
    loader = DataLoader(range(6), 2)
    state, batches = saved_after(1, loader)
    loader.load_state_dict(state)
    del loader
    with pytest.raises(pinlane.PinlaneError, match="before iter"):
        next(batches)


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Infinite(DataLoader):
    """As in the YOLO projects: one iterator, made by the constructor, serves every epoch."""

    def __init__(self):
        super().__init__(range(6), 2, True, num_workers=1, generator=torch.Generator())
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = super().__iter__()

    def __iter__(self):
        return itertools.islice(self.iterator, 3)


def test_infinite_loader_resumes():
    first, second = Infinite(), Infinite()
    list(first), next(iter(first))
    second.load_state_dict(first.state_dict())
    assert_same([*second, *second], [*first, *first])
