"""The loader, with real workers, on every accelerator that can copy."""

import pytest
import torch

import pinlane
from tests.backends.rigs import choice
from tests.support import assert_same

rig = choice.rig


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return {"x": torch.full((3, 64), float(index)), "y": index, "name": f"sample {index}"}


def expected():
    return list(torch.utils.data.DataLoader(Samples(), batch_size=4))


@pytest.mark.parametrize(("workers", "pin"), [(2, True), (2, False), (0, True)])
def test_batches_arrive_on_the_device_although_their_copies_lag(rig, workers, pin):
    options = {"num_workers": workers, "pin_memory": pin, "device": 0}
    with pinlane.DataLoader(Samples(), batch_size=4, **options) as loader, rig.gate():
        batches = list(loader)
    assert not any(pinlane.is_pinned(batch["x"]) for batch in batches)
    assert_same(pinlane.to_host(batches), expected())


def test_batches_are_pinned_and_survive_their_own_late_copies(rig):
    moved = []
    with pinlane.DataLoader(Samples(), 4, num_workers=2, pin_memory=True) as loader, rig.gate():
        for batch in loader:
            assert pinlane.is_pinned(batch)
            moved.append(pinlane.to_device(batch))
    assert_same(pinlane.to_host(moved), expected())
