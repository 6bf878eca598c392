"""Datasets for the loader's tests. They are importable, so that spawned workers can load them."""

import collections
import dataclasses
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import pinlane
from tests.support import assert_same

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Bundle:
    data: object
    names: list


def noise():
    """Draws from all three global generators, as augmentation does."""
    return torch.rand(1).item() + random.random() + float(np.random.rand())


SAMPLES = {
    "tuple": lambda i: (torch.full((3, 2), i + noise()), i),
    "large": lambda i: (torch.full((3, 64, 64), i + noise()), np.full(9000, i), float(i)),
    "dict": lambda i: {"a": np.full(4, noise()), "b": [i, "text", np.float32(i)], "c": i % 2 == 0},
    "wide": lambda i: {n: torch.full((n % 3, 2), i + n) for n in range(12)},
    "named": lambda i: Point(torch.tensor(i, dtype=torch.bfloat16), {"only": noise()}),
    "strided": lambda i: collections.OrderedDict(x=torch.rand(96, 64, 3).permute(2, 0, 1), y=b"b"),
}


class Table(Dataset):
    def __init__(self, length, sample="tuple"):
        self.length, self.sample = length, sample

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return SAMPLES.get(self.sample, self.sample)(index)


class Bulk(Table):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class Stream(IterableDataset):
    """Workers get shards of different lengths, so that they finish at different times."""

    def __init__(self, length, sample="tuple"):
        self.length, self.sample = length, sample

    def shard(self):
        info = get_worker_info()
        worker = info.id if info else 0
        return range(1000 * worker, 1000 * worker + self.length // (1 + 2 * (worker % 2)))

    def __iter__(self):
        return map(SAMPLES.get(self.sample, self.sample), self.shard())


class ResumableStream(Stream):
    position = 0

    def __iter__(self):
        for index in self.shard()[self.position :]:
            sample = SAMPLES.get(self.sample, self.sample)(index)
            self.position += 1
            yield sample
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def filled(index, items=20_000):
    """Large enough to be lent in its slot."""
    return torch.full((items,), index, dtype=torch.int32)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def compare(dataset, then=lambda batch: batch, **options):
    """Assert that our loader gives what torch's gives."""
    options = {"num_workers": 1} | options
    ours = [then(batch) for batch in pinlane.DataLoader(dataset, pin_memory=True, **options)]
    assert_same(ours, [then(batch) for batch in torch.utils.data.DataLoader(dataset, **options)])
