"""Arrays that share memory go on sharing it."""

import pytest
import torch

import pinlane
from tests.backends.rigs import choice
from tests.support import assert_same

rig = choice.rig
COPIES = [pinlane.pin_memory, lambda nest: pinlane.to_host(pinlane.to_device(nest))]


@pytest.mark.parametrize("shift", [0, 1, 2, 7])
@pytest.mark.parametrize("copy", COPIES)
def test_tied_tensors_are_copied_once_however_they_are_aligned(rig, copy, shift):
    file = bytearray(shift) + torch.arange(64.0).numpy().tobytes()
    weight, again = (torch.frombuffer(file, dtype=torch.float32, offset=shift) for _ in range(2))
    source = [weight, again.view(8, 8).t(), weight[5:9]]
    result = copy(source)
    assert_same(result, source)
    assert result[0].data_ptr() % 4 == 0
    assert [t.data_ptr() - result[0].data_ptr() for t in result] == [0, 0, 20]
