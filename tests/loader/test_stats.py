import time

import pytest
import torch

from pinlane import DataLoader
from tests.loader.datasets import Table, filled


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_count_batches_and_name_the_slowest_index(host, workers):
    def sample(index):
        time.sleep(1.2 if index == 13 else 0)
        return filled(index)

    loader = DataLoader(Table(20, sample), 2, num_workers=workers, pin_memory=True)
    assert loader.stats().advice == "No batch has been loaded yet."
    for _ in loader:
        pass
    stats = loader.stats()
    assert (stats.batches, stats.bytes, stats.unpinned_batches) == (10, 20 * 80_000, 0)
    assert stats.slowest[0].index == 13
    assert stats.fetch_seconds >= stats.slowest[0].seconds >= 1
    assert stats.collate_seconds > 0
    assert stats.wait_seconds > stats.train_seconds
    assert "index 13" in stats.advice
    assert [worker.private_bytes > 0 for worker in stats.workers] == [True] * workers


def test_spans_show_in_the_profiler():
    with torch.profiler.profile(acc_events=True) as profile:
        list(DataLoader(range(2), num_workers=1))
    assert {event.name for event in profile.events()} >= {
        "enumerate(DataLoader)#ParallelIterator.__next__",
        "pinlane.wait",
        "pinlane.deliver",
    }
