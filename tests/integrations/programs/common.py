"""What the programs share."""

import json
import os
from pathlib import Path

import torch

import pinlane
from pinlane.loader.iterator import LoaderIterator

SAMPLES = 24


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index, torch.rand(1)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return ((index, torch.rand(1)) for index in range(first, SAMPLES, step))


def ids(tensor):
    """Torch cannot pin for the host accelerator, so a pinned batch came from pinlane's iterator."""
    assert pinlane.is_pinned(tensor), "this batch came from a stock loader"
    return tensor.tolist()


def watch_iterators():
    """A list that gains the ids of each batch that pinlane's iterators deliver.

    For frameworks that copy a batch before handing it on, as Accelerate does to "cpu:0".
    """
    delivered, original = [], LoaderIterator.__next__

    def watched(self):
        batch = original(self)
        delivered.append(ids(batch[0] if isinstance(batch, list) else batch["labels"]))
        return batch

    LoaderIterator.__next__ = watched
    return delivered


def report(result, rank=None, folder="."):
    rank = os.environ.get("RANK", 0) if rank is None else rank
    Path(folder, f"rank{rank}.json").write_text(json.dumps(result))
