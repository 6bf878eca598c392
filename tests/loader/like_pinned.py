"""Batches with aliases and the dataset's own objects, and what a training loop can see of them.

A batch is built from a recipe, which is a nest of tuples. `observe` runs it under a loader.
"""

import collections
import dataclasses
import itertools

import numpy as np
import torch
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils.pin_memory import pin_memory

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Plain:
    """A class that torch leaves alone."""

    first: object
    second: object


class PinsItself(Plain):
    def pin_memory(self):
        return PinsItself(pin_memory(self.first), pin_memory(self.second))


class Record:
    def __init__(self, index):
        self.values, self.visits = torch.full((3,), index), 0


class Store(Dataset):
    """Its one sample is an index. The batch refers to what it holds."""

    def __init__(self):
        self.tensor = torch.arange(24).reshape(2, 12)
        self.shared = torch.arange(24).reshape(2, 12).share_memory_()
        self.array = np.arange(24).reshape(2, 12)
        self.records = [Record(index) for index in range(2)]
        self.notes = [{"visits": 0} for _ in range(2)]

    def __len__(self):
        return 1  # a worker would read what the loop edits, sooner or later

    def __getitem__(self, index):
        return 1


NEW = {
    "whole": lambda ids: ids,
    "head": lambda ids: ids[:, :-1],
    "tail": lambda ids: ids[:, 1:],
    "row": lambda ids: ids[1],
    "column": lambda ids: ids[:, 2],
    "transposed": lambda ids: ids.T,
    "clone": lambda ids: ids.clone(),
    "array": lambda ids: ids.numpy(),
    "text": lambda ids: "text",
}
STORED = {
    "stored tensor": lambda store, index: store.tensor,
    "stored row": lambda store, index: store.tensor[index],
    "shared row": lambda store, index: store.shared[index],
    "stored array": lambda store, index: store.array,
    "stored array's row": lambda store, index: store.array[index],
    "tensor of stored array": lambda store, index: torch.from_numpy(store.array[index]),
    "record": lambda store, index: store.records[index],
    "note": lambda store, index: store.notes[index],
}
CONTAINERS = {
    "dict": lambda first, second: {"first": first, "second": second},
    "list": lambda first, second: [first, second],
    "twice": lambda first, second: [[first, second]] * 2,
    "named": Pair,
    "ordered": lambda first, second: collections.OrderedDict(first=first, second=second),
    "user dict": lambda first, second: collections.UserDict(first=first, second=second),
    "deque": lambda first, second: collections.deque([first, second]),
    "plain": Plain,
    "pins itself": PinsItself,
}


def recipes(leaves, containers):
    def joined(parts):
        return st.tuples(st.sampled_from(containers), parts, parts)

    return joined(st.recursive(st.sampled_from(leaves), joined, max_leaves=3))


def collate_by(recipe, store, columns):
    def build(part, ids, index):
        if isinstance(part, tuple):
            return CONTAINERS[part[0]](build(part[1], ids, index), build(part[2], ids, index))
        return NEW[part](ids) if part in NEW else STORED[part](store, index)

    def collate(samples):
        rows = [torch.arange(columns) + 10 * row + samples[0] for row in range(2)]
        return build(recipe, torch.stack(rows), samples[0])

    return collate


def parts_of(batch):
    """Every container, object and array in a batch, once for each place."""
    yield batch
    if isinstance(batch, dict | collections.UserDict):
        children = batch.values()
    elif isinstance(batch, list | tuple | collections.deque):
        children = batch
    else:
        children = vars(batch).values() if isinstance(batch, Plain | Record) else ()
    for child in children:
        yield from parts_of(child)


def arrays_in(batch):
    parts = [part for part in parts_of(batch) if isinstance(part, torch.Tensor | np.ndarray)]
    return [part.numpy() if isinstance(part, torch.Tensor) else part for part in parts]


def observe(load, recipe, columns, **options):
    """What a loop that edits its batches sees of them, and of the dataset."""
    store, seen = Store(), []
    own = list(parts_of([store.tensor, store.shared, store.array, *store.records, *store.notes]))
    for batch in load(store, collate_fn=collate_by(recipe, store, columns), **options):
        parts = [part for part in parts_of(batch) if not isinstance(part, int | str)]
        arrays = arrays_in(batch)
        step = {
            "types": [type(part) for part in parts],
            "the dataset's own": [any(part is other for other in own) for part in parts],
            "sharing": [np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2)],
        }
        if not options["num_workers"]:
            step["the same"] = [one is other for one, other in itertools.combinations(parts, 2)]
        for number, array in enumerate(arrays):
            array += 100 << number % 40
        for part in parts:
            if isinstance(part, Record):
                part.visits += 1
            elif isinstance(part, dict) and "visits" in part:
                part["visits"] += 1
        seen.append(step | {"edited": [array.ravel()[:30].tolist() for array in arrays]})
    visits = [store.records[1].visits, store.notes[1]["visits"]]
    return seen, visits, [array.tolist() for array in arrays_in(own)]


def pinned_by_copies(dataset, **options):
    """torch's loader and its own pinning function, where a plain copy stands for a pinned one."""

    class Copying(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.pin_memory:
                return args[0].clone()
            return function(*args, **kwargs or {})

    for batch in DataLoader(dataset, **options):
        with Copying():
            batch = pin_memory(batch)
        yield batch
