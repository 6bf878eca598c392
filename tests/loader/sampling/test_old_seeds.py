"""Seeded batches and states against those that pinlane 0.2.0 made.

`record()` wrote the sample file, with that release installed.
"""

import gzip
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from pinlane import DataLoader

SAMPLE = Path(__file__).with_name("samples") / "seeded-0.2.pickle.gz"


class Noisy(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, random.randrange(999), np.random.randint(999), torch.randint(999, ())


class KeepsItsGenerator(Noisy):
    def __init__(self):
        self.generator = np.random.default_rng(1)

    def __getitem__(self, index):
        return index, self.generator.bit_generator.random_raw() % 999

    def state_dict(self):
        return self.generator.bit_generator.state

    def load_state_dict(self, state):
        self.generator.bit_generator.state = state


class Lazy:
    def __iter__(self):
        for _ in range(12):
            yield random.randrange(4) + np.random.randint(4) + int(torch.randint(4, ()))


def generator():
    return torch.Generator().manual_seed(1)


SAME_VALUES = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": generator()},
    "own generator": lambda: {"sampler": data.RandomSampler(Noisy(), True, 40, generator())},
    "lazy": lambda: {"sampler": Lazy()},
}
LOADERS = SAME_VALUES | {
    "stateful": lambda: {"dataset": KeepsItsGenerator()},
    "drawn seed": lambda: {"shuffle": True, "num_workers": "auto", "seed": None},
    "second rank": lambda: {"shuffle": True},
}


def make(name, monkeypatch):
    if name == "second rank":
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_world_size", lambda: 2)
        monkeypatch.setattr(dist, "get_rank", lambda: 1)
    return DataLoader(**{"dataset": Noisy(), "batch_size": 3, "seed": 5} | LOADERS[name]())


def values(batches):
    return [[column.tolist() for column in batch] for batch in batches]


def record():
    found = {}
    for name in LOADERS:
        with pytest.MonkeyPatch.context() as monkeypatch:
            loader = make(name, monkeypatch)
            first, batches = values(loader), iter(loader)
            next(batches)
            found[name] = {"first": first, "state": loader.state_dict(), "rest": values(batches)}
    SAMPLE.write_bytes(gzip.compress(pickle.dumps(found)))


def recorded(name):
    return pickle.loads(gzip.decompress(SAMPLE.read_bytes()))[name]


@pytest.mark.parametrize("name", SAME_VALUES)
def test_a_dataset_without_generators_keeps_its_values(name, monkeypatch):
    assert values(make(name, monkeypatch)) == recorded(name)["first"]


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_finishes_its_epoch_even_if_it_is_saved_again(name, monkeypatch):
    old = recorded(name)
    loader, again = make(name, monkeypatch), make(name, monkeypatch)
    loader.load_state_dict(old["state"])
    batches = iter(loader)
    first = values([next(batches)])
    again.load_state_dict(loader.state_dict())
    assert first + values(batches) == first + values(again) == old["rest"]
    assert values(again) != old["first"]
