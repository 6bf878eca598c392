"""Datasets for on_ray.py, apart from it so that workers need not import pytest."""

import os
import random
import time
from pathlib import Path

import numpy as np
import ray
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

import pinlane

offset = 0
scale = 1


def set_offset(worker):
    global offset
    offset = 1000


class Mixed:
    """Random samples of all kinds. Index 13 always fails."""

    def __init__(self):
        self.epoch = torch.zeros(()).share_memory_()
        self.labels = torch.zeros(48, 1000).share_memory_().numpy()

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index == 13:
            raise ValueError("unlucky")
        return {
            "index": index,
            "offset": offset,
            "epoch": int(self.epoch),
            "label": float(self.labels[index, 0]),
            "image": scale * torch.rand(3, 128, 128),
            "array": np.random.rand(5),
            "text": str(random.random()) * (3000 if index % 8 == 0 else 1),
        }


def ragged(samples):
    """Batches whose sizes and layouts differ, with a tensor that is in shared memory."""
    batch = default_collate(samples)
    batch["ragged"] = torch.rand(samples[0]["index"] * 4000)
    batch["shared"] = torch.rand(3).share_memory_()
    batch["sparse"] = torch.eye(3).to_sparse()
    return batch


class Noted:
    """Gives its index, its node, its `step` and a hash, and leaves a file for each fetch.

    Indices from `held_from` on wait for the file "go". One in `traps` acts once.
    """

    def __init__(self, folder, length, held_from=None, traps=None, seconds=0):
        self.folder = Path(folder)
        self.length = length
        self.held_from = held_from
        self.traps = traps or {}
        self.seconds = seconds
        self.step = torch.zeros((), dtype=torch.int64).share_memory_()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        mark = self.folder / str(index)
        is_first = not mark.exists()
        mark.touch()
        if is_first and index in self.traps:
            self.traps[index](self)
        while self.held_from is not None and index >= self.held_from:
            if (self.folder / "go").exists():
                break
            time.sleep(0.01)
        time.sleep(self.seconds)
        node = ray.get_runtime_context().get_node_id()
        return index, node, int(self.step), hash("text"), torch.full((40_000,), index)


def die():
    os._exit(1)


def hang(dataset):
    time.sleep(3000)


def count_a_step(dataset):
    dataset.step += 1


def read_missing_file(dataset):
    Path("/no/such/image.jpg").read_bytes()


class Counting(IterableDataset):
    """Each worker counts from its own start. With a `mark`, worker 1 dies once."""

    def __init__(self, mark=None):
        self.mark = mark
        self.at = 0

    def __iter__(self):
        info = get_worker_info()
        while self.at < 6 + 2 * info.id:
            if self.mark and (info.id, self.at) == (1, 4) and not self.mark.exists():
                self.mark.touch()
                die()
            self.at += 1
            yield 100 * info.id + self.at, info.num_workers, torch.rand(())
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pinlane.cached
def square(index):
    return np.full(100, index * index)


class Squares:
    """Its indices lie in Ray's object store."""

    def __init__(self):
        self.numbers = ray.put(list(range(8)))

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return square(ray.get(self.numbers)[index])
