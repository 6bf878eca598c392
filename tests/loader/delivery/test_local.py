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
