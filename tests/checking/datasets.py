"""Datasets with the classic mistakes, and right ones that look like them."""

import itertools
import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class Rows(Dataset):
    """Each sample is `make(self, index)`. The keywords become attributes."""

    def __init__(self, make=lambda self, index: index, length=32, **attributes):
        vars(self).update(attributes, make=make, length=length)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(self, index)


class Items(IterableDataset):
    """Yields `make(self)`. The keywords become attributes."""

    def __init__(self, make, **attributes):
        vars(self).update(attributes, make=make)

    def __iter__(self):
        return iter(self.make(self))


class Flip:
    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self, value):
        return -value if self.rng.random() < 0.5 else value


class Unseeded(Rows):
    def __init__(self):
        super().__init__(own_noise, rng=np.random.default_rng())


class Counting(IterableDataset):
    """A stream with a position, which it may forget when an epoch begins."""

    def __init__(self, forgets):
        self.forgets = forgets
        self.position = 0

    def __iter__(self):
        if self.forgets:
            self.position = 0
        while self.position < 64:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def noisy(self, index):
    return index, torch.rand(()) + np.random.random() + random.random()


def own_noise(self, index):
    return index + self.rng.random()


def entropy(*ignored):
    return int.from_bytes(os.urandom(6))


def strided(items):
    worker = get_worker_info()
    return itertools.islice(items, worker.id, None, worker.num_workers)


def contiguous(items):
    worker = get_worker_info()
    return np.array_split(items, worker.num_workers)[worker.id]
