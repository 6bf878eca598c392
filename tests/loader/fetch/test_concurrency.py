"""`concurrency=`: many samples in flight, in the same batches."""

import asyncio
import contextvars
import gc
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from pinlane import DataLoader, WorkerError, memory_stats, sample_seed
from tests.loader.datasets import Bulk, ResumableStream, Stream, Table, filled
from tests.support import assert_same

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


def late_and_uneven(index):
    time.sleep(0.002 * (index % 3))
    return {"x": filled(index), "name": str(index)}


@with_and_without_workers
@pytest.mark.parametrize("batch_size", [None, 4])
def test_order_and_batches_are_torchs(host, workers, batch_size):
    def run(kind, **options):
        generator = torch.Generator().manual_seed(0)
        dataset = Table(30, late_and_uneven)
        loader = kind(
            dataset, batch_size, True, num_workers=workers, generator=generator, **options
        )
        return [list(loader), list(loader)]

    assert_same(run(DataLoader, concurrency=5, pin_memory=True), run(torch.utils.data.DataLoader))


class Rendezvous(Table):
    """A fetch ends only when `count` are in flight in its process. It reports the most seen."""

    def __init__(self, length, count):
        super().__init__(length)
        self.count, self.barrier, self.inside = count, threading.Barrier(count), set()

    def __getitem__(self, index):
        self.inside.add(index)
        self.barrier.wait(30)
        seen = len(self.inside)
        self.barrier.wait(30)
        self.inside.remove(index)
        return seen


class AsyncRendezvous(Rendezvous):
    barrier_of_tasks = None

    async def __getitem__(self, index):
        self.barrier_of_tasks = self.barrier_of_tasks or asyncio.Barrier(self.count)
        self.inside.add(index)
        await asyncio.wait_for(self.barrier_of_tasks.wait(), 30)
        seen = len(self.inside)
        await self.barrier_of_tasks.wait()
        self.inside.remove(index)
        return seen


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Rendezvous, AsyncRendezvous])
def test_exactly_that_many_fetches_run_at_once_across_batches(kind, workers):
    loader = DataLoader(kind(36, 12), 2, num_workers=workers, concurrency=12)
    assert torch.cat(list(loader)).tolist() == [12] * 36


class Remote(Table):
    """Like a client session, it works only on the loop that first used it."""

    loop = None

    async def __getitem__(self, index):
        self.loop = self.loop or asyncio.get_running_loop()
        assert self.loop is asyncio.get_running_loop()
        seed = sample_seed()
        await asyncio.sleep(0.001 * (index % 3))
        assert seed == sample_seed()
        return index, np.random.default_rng(seed).random()


@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(d, range(12)), lambda d: ConcatDataset([d])]
)
def test_an_async_dataset_gives_the_same_at_any_concurrency(wrap):
    runs = []
    for workers, concurrency in [(0, 1), (0, 6), (2, 6)]:
        loader = DataLoader(
            wrap(Remote(12)), 4, num_workers=workers, concurrency=concurrency, seed=0
        )
        runs.append([list(loader), list(loader)])
    assert runs[0][0][1][0].tolist() == [4, 5, 6, 7]
    assert_same(runs[1], runs[0])
    assert_same(runs[2], runs[0])


def test_workers_await_an_unbatched_sample():
    assert [index for index, _ in DataLoader(Remote(4), None, num_workers=1)] == [0, 1, 2, 3]


@with_and_without_workers
def test_a_stack_of_async_datasets_is_refused(workers):
    with pytest.raises(TypeError, match="StackDataset cannot await"):
        list(DataLoader(StackDataset(Remote(4), Table(4)), 2, num_workers=workers))


def fails_at_5_and_6(index):
    time.sleep(0.05 * (index == 5))
    if index in (5, 6):
        raise KeyError(index)
    return index


class AsyncTable(Table):
    async def __getitem__(self, index):
        return super().__getitem__(index)


@with_and_without_workers
@pytest.mark.parametrize("kind", [Table, AsyncTable])
def test_the_first_error_of_a_batch_names_its_index_and_the_epoch_goes_on(kind, workers):
    batches = iter(DataLoader(kind(12, fails_at_5_and_6), 4, num_workers=workers, concurrency=8))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(KeyError, match="While fetching the dataset's index 5"):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[8, 9, 10, 11]]


@with_and_without_workers
def test_stop_iteration_does_not_end_the_epoch_quietly(workers):
    dataset = Table(4, lambda index: next(iter(())))
    with pytest.raises(WorkerError, match="would have ended the epoch early"):
        list(DataLoader(dataset, 2, num_workers=workers, concurrency=2))


@with_and_without_workers
def test_a_timeout_shows_the_stuck_threads_stack(workers, clock):
    def stuck_in_here(index):
        if index == 3:
            clock.hang()
        return index

    options = {"num_workers": workers, "concurrency": 4, "timeout": 1}
    batches = iter(DataLoader(Table(4, stuck_in_here), 4, **options))
    with pytest.raises(WorkerError, match=r"(?s)timed out after 1 seconds.*\b3\b.*stuck_in_here"):
        next(batches)
    clock.release()
    assert next(batches).tolist() == [0, 1, 2, 3]


def test_a_blocked_event_loop_is_shown_and_does_not_hold_up_later_loaders(clock, monkeypatch):
    blocking = AsyncTable(2, lambda index: index or clock.hang())
    with pytest.raises(WorkerError, match=r"(?s)blocks the event loop.*in hang"):
        list(DataLoader(blocking, concurrency=2, timeout=0.2))
    monkeypatch.undo()  # the real clock, while the first loop is still blocked
    assert len(list(DataLoader(AsyncTable(2, int), concurrency=2, timeout=60))) == 2


class CancelsOne(Table):
    async def __getitem__(self, index):
        read = asyncio.ensure_future(asyncio.sleep(0, index))
        if index == 1:
            read.cancel()
        return await read


@with_and_without_workers
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_cancellation_inside_the_dataset_is_an_error_of_that_sample(workers, concurrency):
    options = {"num_workers": workers, "concurrency": concurrency, "max_skipped_samples": 1}
    with pytest.warns(RuntimeWarning, match="CancelledError"):
        (batch,) = DataLoader(CancelsOne(3, int), 3, **options)
    assert batch.tolist() == [0, 2]


def test_fetch_threads_keep_what_worker_init_fn_set():
    def init(worker):
        torch.set_grad_enabled(False)
        np.seterr(divide="raise")

    dataset = Table(1, lambda index: (torch.is_grad_enabled(), np.geterr()["divide"]))
    loader = DataLoader(dataset, None, num_workers=1, concurrency=2, worker_init_fn=init)
    assert list(loader) == [[False, "raise" if np.__version__ >= "2" else "warn"]]


def test_without_workers_it_fetches_and_uploads_ahead(sim):
    batches = iter(DataLoader(Table(40, filled), 2, concurrency=2, device=0))
    next(batches)
    tasks = list(batches._scheduler.pending)
    assert 3 <= len(tasks) <= 8
    deadline = time.monotonic() + 60
    while not all(task.done or not task.made.left for task in tasks):  # with no further next()
        assert time.monotonic() < deadline
        time.sleep(0.01)
    next(batches)
    assert [task.upload is not None for task in tasks[1:3]] == [True, False]


def test_threads_end_with_the_epoch_and_after_a_break():
    def threads():
        return [t for t in set(threading.enumerate()) - earlier if t.name == "pinlane-fetch"]

    earlier = set(threading.enumerate())
    # An error that the dataset keeps must not keep the iterator through its traceback.
    kept = StopIteration()

    def fail(index):
        raise kept

    with pytest.raises(WorkerError):
        list(DataLoader(Table(8, fail), 2, concurrency=2))
    loader = DataLoader(Table(50, late_and_uneven), 2, concurrency=4)
    finished, abandoned = iter(loader), iter(loader)
    list(finished)
    next(abandoned)
    assert threads()
    del abandoned
    gc.collect()
    for thread in threads():
        thread.join(30)
    assert not threads()


@with_and_without_workers
def test_getitems_is_called_with_whole_batches(workers):
    loader = DataLoader(Bulk(8, int), 4, num_workers=workers, concurrency=3)
    assert [batch.tolist() for batch in loader] == [[3, 2, 1, 0], [7, 6, 5, 4]]


class Counting(Table):
    state_dict, load_state_dict = ResumableStream.state_dict, ResumableStream.load_state_dict


@pytest.mark.parametrize(
    ("dataset", "why"), [(Stream(4), "map-style"), (Counting(4), "state_dict")]
)
def test_what_cannot_be_fetched_concurrently_is_refused(dataset, why):
    with pytest.raises(ValueError, match=f"concurrency=2.*{why}.*Raise num_workers"):
        DataLoader(dataset, concurrency=2)


@with_and_without_workers
@pytest.mark.parametrize(
    ("sample", "options", "warnings_expected"),
    [
        ("tuple", {"seed": 0}, 1),
        ("tuple", {"generator": torch.Generator()}, 1),
        ("tuple", {}, 0),
        (late_and_uneven, {"seed": 0}, 0),
    ],
)
def test_global_draws_warn_once_if_they_were_to_repeat(workers, sample, options, warnings_expected):
    def collate(samples):
        return torch.rand(len(samples))

    loader = DataLoader(
        Table(12, sample), 2, num_workers=workers, concurrency=3, collate_fn=collate, **options
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            for _ in loader:
                torch.rand(1)
    assert sum("sample_seed()" in str(found.message) for found in caught) == warnings_expected


def test_a_connection_that_a_fetch_opens_does_not_keep_its_batch(sim):
    contexts = []  # asyncio keeps such a copy for each open connection

    def connect(index):
        contexts.append(contextvars.copy_context())
        return torch.zeros(1 << 16)

    assert len(list(DataLoader(AsyncTable(8, connect), 4, pin_memory=True))) == 2
    assert len(contexts) == 8
    assert memory_stats().requested_bytes == 0


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_collate_fn_that_fails_on_coroutines_is_told_of_concurrency():
    with pytest.raises(TypeError) as caught:
        list(DataLoader(AsyncTable(2, filled), 2, collate_fn=torch.stack))
    assert "Pass concurrency=2 or more" in caught.value.__notes__[-1]
    del caught
    gc.collect()
