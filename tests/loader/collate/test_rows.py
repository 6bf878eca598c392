"""Large samples are copied to their rows as they are fetched."""

import pytest
import torch

import pinlane
from tests.loader.datasets import Table, filled


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [lambda x: (x, 1), lambda x: [{"image": x.numpy()}]])
def test_each_sample_is_copied_before_the_next_is_fetched(host, workers, wrap):
    """A dataset that reuses one buffer shows when the copy was made."""
    buffer = filled(0)
    dataset = Table(12, lambda index: wrap(buffer.fill_(index)))
    firsts = [
        batch[0] for batch in pinlane.DataLoader(dataset, 4, num_workers=workers, pin_memory=True)
    ]
    images = [first["image"] if isinstance(first, dict) else first for first in firsts]
    assert torch.cat(images)[:, -1].tolist() == list(range(12))


def test_rows_are_not_copied_a_second_time(host):
    (batch,) = loader = pinlane.DataLoader(Table(8, filled), 8, num_workers=1, pin_memory=True)
    assert pinlane.memory_stats().reserved_bytes < 2 * batch.nbytes
    assert loader.stats().bytes == batch.nbytes
