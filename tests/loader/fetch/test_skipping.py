"""`max_skipped_samples=`."""

import contextlib
import gc
import weakref

import pytest

from pinlane import DataLoader, memory_stats
from tests.loader.datasets import Stream, Table, filled

every_mode = pytest.mark.parametrize(
    "mode",
    [
        {},
        {"concurrency": 3},
        {"num_workers": 2},
        {"num_workers": 2, "seed": 0},
        {"num_workers": 2, "concurrency": 3},
    ],
    ids=str,
)


class Damaged(Table):
    def __init__(self, length, bad):
        super().__init__(length)
        self.bad = bad

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"file {index} is truncated")
        return filled(index)


class DamagedBulk(Damaged):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def firsts(batch):
    assert (batch == batch[:, :1]).all()
    return batch[:, 0].tolist()


@every_mode
@pytest.mark.parametrize("kind", [Damaged, DamagedBulk])
def test_bad_samples_are_left_out_listed_and_counted_per_epoch(host, mode, kind):
    loader = DataLoader(kind(10, {0, 5, 7}), 4, max_skipped_samples=3, pin_memory=True, **mode)
    with pytest.warns(RuntimeWarning, match="(?s)left index 0 out.*file 0 is truncated") as caught:
        epochs = [[firsts(batch) for batch in loader] for _ in range(2)]
    assert epochs == [[[1, 2, 3], [4, 6], [8, 9]]] * 2
    assert len([found for found in caught if "left index" in str(found.message)]) == 1
    assert loader.stats().skipped == (0, 5, 7) * 2


@every_mode
@pytest.mark.filterwarnings("ignore:The DataLoader left")
def test_one_failure_too_many_raises_its_own_error(mode):
    batches = iter(DataLoader(Damaged(12, {0, 5, 7}), 4, max_skipped_samples=2, **mode))
    assert firsts(next(batches)) == [1, 2, 3]
    with pytest.raises(OSError, match=r"(?s)file 7 is truncated.*max_skipped_samples=2"):
        next(batches)


@every_mode
def test_a_batch_with_no_sample_left_raises(mode):
    with pytest.raises(OSError, match="file 2 is truncated"):
        list(DataLoader(Damaged(6, {2, 3}), 2, max_skipped_samples=9, **mode))


@pytest.mark.filterwarnings("ignore:The DataLoader left")
def test_the_count_survives_a_resume():
    first, second = (DataLoader(Damaged(8, {0, 5}), 4, max_skipped_samples=1) for _ in "12")
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(OSError, match="file 5"):
        list(second)


def test_an_iterable_dataset_is_refused():
    with pytest.raises(ValueError, match="max_skipped_samples needs a map-style dataset"):
        DataLoader(Stream(4), max_skipped_samples=1)


@pytest.mark.filterwarnings("ignore:The DataLoader left index")
@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize(
    ("allowed", "bad"),
    [(9, {1, 5}), (0, {5}), (1, {1, 5}), (9, {4, 5, 6, 7})],
    ids=["skipped", "raised", "too many", "whole batch"],
)
def test_errors_leave_nothing_for_the_garbage_collector(sim, concurrency, allowed, bad):
    def run():
        options = {"max_skipped_samples": allowed, "concurrency": concurrency}
        batches = iter(DataLoader(Damaged(12, bad), 4, pin_memory=True, **options))
        with contextlib.suppress(OSError):
            list(batches)
        return weakref.ref(batches)

    gc.disable()  # as large training programs do
    try:
        assert run()() is None
        assert memory_stats().requested_bytes == 0
    finally:
        gc.enable()
