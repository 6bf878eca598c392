"""The short cuts of the default collation are really taken."""

import numpy as np
import pytest
import torch

import pinlane
from pinlane.system import torch_private
from tests.loader.datasets import Table, filled
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("host")


@pytest.mark.parametrize("workers", [0, 1])
def test_common_samples_never_reach_torchs_collation(workers, monkeypatch):
    dataset = Table(
        8, lambda i: (filled(i, 3), {"a": np.full(3, i), "b": filled(i, 2)}, i, 0.5, "s")
    )
    expected = list(torch.utils.data.DataLoader(dataset, 4))
    monkeypatch.setattr(torch_private.collate_module, "collate", None)
    loader = pinlane.DataLoader(dataset, 4, num_workers=workers, pin_memory=True)
    assert_same(list(loader), expected)


def test_the_small_tensors_of_a_wide_dict_are_stacked_in_one_call(monkeypatch):
    dataset = Table(4, lambda i: {key: filled(10 * key + i, 3) for key in range(12)})
    expected = list(torch.utils.data.DataLoader(dataset, 4))
    stack, calls = torch.stack, []
    monkeypatch.setattr(torch, "stack", lambda rows: calls.append(len(rows)) or stack(rows))
    assert_same(list(pinlane.DataLoader(dataset, 4, pin_memory=True)), expected)
    assert calls == [4 * 12]
