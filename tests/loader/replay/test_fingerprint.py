"""A stream without a state is read again, and its fingerprint proves that it repeated."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from pinlane import DataLoader
from pinlane.loader.dataloader import extra_options
from pinlane.loader.engine import engine_of
from pinlane.loader.replay import refetch
from tests.loader.resume.test_resuming import stored

pytestmark = pytest.mark.usefixtures("host")

SIZE = 400
ROWS = torch.rand(SIZE, 3, generator=torch.Generator().manual_seed(0))
LABELS = random.Random(0).choices(range(10), k=SIZE)


class Items(IterableDataset):
    """Another `run` stands for what an unseeded generator does in another process."""

    def __init__(self, item, run, shuffles_from=SIZE, size=SIZE):
        self.item = item
        self.run = run
        self.shuffles_from = shuffles_from
        self.size = size

    def __iter__(self):
        rng, order = np.random.default_rng(self.run), np.arange(self.size)
        rng.shuffle(order[self.shuffles_from :])
        for count, index in enumerate(order.tolist()):
            yield self.item(count, index, torch.from_numpy(rng.random(3)))


def resumed(first, second, batches=2, **options):
    loader = DataLoader(first, 4, **options)
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
        torch.rand(())  # the trainer draws too
    later = DataLoader(second, 4, **options)
    later.load_state_dict(stored(loader.state_dict()))
    return later


SHUFFLED = {
    "ids": lambda count, index, noise: index,
    "floats": lambda count, index, noise: ROWS[index],
    "floats beside a counter": lambda count, index, noise: (count, ROWS[index]),
    "floats beside a key": lambda count, index, noise: {"key": f"s{count}", "x": ROWS[index]},
    "floats beside counts": lambda count, index, noise: (torch.full((2,), count), ROWS[index]),
    "floats beside a seeded draw": lambda count, index, noise: (LABELS[count], ROWS[index]),
    "augmented, with a label": lambda count, index, noise: (count, noise, LABELS[index]),
    "augmented": lambda count, index, noise: ROWS[index] + noise,
    "text": lambda count, index, noise: f"{LABELS[index]} {index} words",
}


@pytest.mark.parametrize("name", SHUFFLED)
def test_stream_in_another_order_is_refused(name):
    loader = resumed(
        *(Items(SHUFFLED[name], run, 0) for run in (0, 1)), 20 if "draw" in name else 2
    )
    with pytest.raises(ValueError, match=r"items differ in item.* load_state_dict\(\{\}\)"):
        iter(loader)
    loader.load_state_dict({})
    assert len(list(loader)) == SIZE // 4


@pytest.mark.parametrize("workers", [0, 1])
def test_order_that_differs_only_late_is_refused(workers):
    streams = (Items(SHUFFLED["ids"], run, 300) for run in (0, 1))
    with pytest.raises(ValueError, match="items differ"):
        list(resumed(*streams, batches=85, num_workers=workers))


def test_stream_that_has_become_shorter_is_refused():
    with pytest.raises(ValueError, match="ended before the 2 batches"):
        iter(resumed(Items(SHUFFLED["ids"], 0), Items(SHUFFLED["ids"], 0, size=4)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("item", "doubts"),
    [
        (lambda count, index, noise: (index, ROWS[index] + noise, LABELS[index]), 0),
        (lambda count, index, noise: (index, ROWS[index] + torch.rand(3), LABELS[index]), 0),
        (lambda count, index, noise: (index, ROWS[index] + noise), 1),
    ],
)
def test_augmentation_over_the_same_order_resumes(item, doubts, workers):
    loader = resumed(Items(item, 0), Items(item, 1), num_workers=workers)
    with warnings.catch_warnings(record=True, action="always") as said:
        assert torch.cat([batch[0] for batch in loader]).tolist() == list(range(8, SIZE))
    assert ["no field proves" in str(warning.message) for warning in said] == [True] * doubts


class Unrepeatable:
    def __init__(self, run):
        self.order = tuple(random.Random(run).sample(range(SIZE), SIZE))

    def __iter__(self):
        return iter(self.order)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("part", ["stream", "sampler"])
def test_under_a_framework_the_epoch_begins_anew(part, workers):
    def make(run):
        if part == "sampler":
            return DataLoader(range(SIZE), 50, sampler=Unrepeatable(run), num_workers=workers)
        return DataLoader(Items(SHUFFLED["ids"], run, 0), 50, num_workers=workers)

    first, later = make(0), make(1)
    first.set_epoch(5)
    next(iter(first))
    engine_of(later, extra_options).tracker.is_lenient = True
    later.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="begins its epoch anew"):
        seen = torch.cat(list(later)).tolist()
    assert sorted(seen) == list(range(SIZE))
    assert later.state_dict()["epoch"] == 6


def test_long_replay_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(refetch, "monotonic", itertools.count(step=4).__next__)
    iter(resumed(*(Items(SHUFFLED["ids"], 0) for _ in range(2)), batches=7))
    assert [line.split("; ") for line in capsys.readouterr().err.splitlines()] == [
        [f"pinlane: resuming has read {done} of 7 earlier batches again", f"about {left} s to go"]
        for done, left in [(3, 16), (6, 4)]
    ]


def test_another_ranks_replay_cannot_be_proved_and_says_so(monkeypatch):
    loader = DataLoader(Items(SHUFFLED["ids"], 0, 0), 4)
    next(iter(loader))
    state, other = loader.state_dict(), DataLoader(Items(SHUFFLED["ids"], 1, 0), 4)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 1)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    other.load_state_dict(state)
    with pytest.warns(UserWarning, match="fetches and drops 1 batches"):
        assert len(list(other)) == SIZE // 4 - 1
