"""Without workers, a write reaches the dataset wherever it does under torch."""

import array
import mmap
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import pinlane


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(8),
        lambda: memoryview(bytearray(8)),
        lambda: mmap.mmap(-1, 8),
        lambda: array.array("B", bytes(8)),
        lambda: np.zeros(8, np.uint8).view(np.recarray),
        lambda: torch.zeros(8, dtype=torch.uint8),
    ],
    ids=["bytearray", "memoryview", "mmap", "array", "subclass", "tensor"],
)
def test_a_tensor_over_the_datasets_memory_stays_there(host, make):
    class Records:
        def __init__(self):
            self.memory = make()

        def bytes(self):
            if isinstance(self.memory, torch.Tensor):
                return self.memory.numpy()
            return np.frombuffer(self.memory, np.uint8)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            own = torch.from_numpy(self.bytes()[index : index + 1])
            return SimpleNamespace(own=own, new=torch.from_numpy(np.zeros(3)))

    dataset = Records()
    for records in pinlane.DataLoader(dataset, 2, collate_fn=list, pin_memory=True):
        for record in records:
            record.own += 1
            assert pinlane.is_pinned(record.new)
    assert dataset.bytes().tolist() == [1] * 8


class Marked(torch.Tensor):
    pass


def sparse(array):
    return torch.sparse_coo_tensor([[0, 1]], torch.from_numpy(array), (2,), check_invariants=True)


def jagged(array):
    return torch.nested.nested_tensor_from_jagged(torch.from_numpy(array), torch.tensor([0, 1, 2]))


# How a batch gets a tensor over an array, and how the loop gets at its values.
OVER_AN_ARRAY = {
    "from_numpy": (torch.from_numpy, lambda tensor: tensor),
    "as_tensor of a view": (lambda array: torch.as_tensor(array[:])[:], lambda tensor: tensor),
    "frombuffer": (lambda array: torch.frombuffer(array, dtype=torch.float64), lambda t: t),
    "memoryview": (lambda array: torch.from_numpy(np.frombuffer(array.data)), lambda t: t),
    "there and back": (lambda array: torch.from_numpy(array).numpy(), lambda array: array),
    "subclass": (lambda array: torch.from_numpy(array).as_subclass(Marked), lambda t: t),
    "parameter": (lambda array: torch.nn.Parameter(torch.from_numpy(array), False), lambda t: t),
    "sparse": (sparse, lambda tensor: tensor._values()),
    "jagged": (jagged, lambda tensor: tensor.values()),
    "dlpack": (torch.from_dlpack, lambda tensor: tensor),
}


@pytest.mark.parametrize("kind", OVER_AN_ARRAY)
def test_an_array_that_is_kept_from_late_in_the_epoch_gets_the_writes(host, kind):
    make, values = OVER_AN_ARRAY[kind]
    kept = []  # not even the dataset holds it

    def collate(samples):
        kept.append(np.zeros(2))
        return SimpleNamespace(own=make(kept[-1]), new=make(np.zeros(2)))

    for batch in pinlane.DataLoader(range(4), collate_fn=collate, pin_memory=True):
        values(batch.own)[...] += 1
        assert pinlane.is_pinned(values(batch.new)) == (kind != "dlpack")
    assert [array.tolist() for array in kept] == [[1, 1]] * 4


@pytest.mark.parametrize("is_kept", [False, True])
def test_tensors_over_one_array_keep_sharing_it(host, is_kept):
    kept = []

    def collate(samples):
        ids = np.zeros(4)
        batch = SimpleNamespace(ids=ids, head=torch.from_numpy(ids[:3]), all=torch.from_numpy(ids))
        kept.append(batch.head[1:] if is_kept else None)
        return batch

    (batch,) = pinlane.DataLoader([0], collate_fn=collate, pin_memory=True)
    batch.all += 1
    assert batch.ids.tolist() == [1] * 4
    assert batch.head.tolist() == [1] * 3
    assert [pinlane.is_pinned(each) for each in vars(batch).values()] == [not is_kept] * 3
    assert not is_kept or kept[0].tolist() == [1, 1]
