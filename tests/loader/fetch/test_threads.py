"""Fetch threads beside a fork, at exit, and when the system has none left."""

import asyncio
import sys
import threading
import time

import pytest

from pinlane import DataLoader, PinlaneError, WorkerError
from pinlane.loader.fetch import threads
from tests.loader.datasets import Table
from tests.support import run_python


class AsyncTable(Table):
    async def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.mark.parametrize("kind", [Table, AsyncTable])
def test_a_new_worker_inherits_no_lock_that_a_fetch_holds(kind, monkeypatch):
    lock, held = threading.Lock(), threading.Event()

    def hold(index):
        if index == 2:
            with lock:
                held.set()
                time.sleep(0.3)
        return index

    batches = iter(DataLoader(kind(4, hold), 2, concurrency=2))
    first = threading.Thread(target=next, args=(batches,))
    first.start()
    assert held.wait(60)
    monkeypatch.setattr(threads, "_QUIET_SECONDS", 20)  # however slow the machine is
    assert list(DataLoader(Table(1, lambda _: lock.locked()), None, num_workers=1)) == [False]
    first.join()
    assert next(batches).tolist() == [2, 3]


def test_a_fetch_that_never_returns_does_not_prevent_a_fork(monkeypatch):
    monkeypatch.setattr(threads, "_GRACE_SECONDS", 0)
    go = threading.Event()
    batches = iter(DataLoader(Table(3, lambda index: index and go.wait()), None, concurrency=2))
    try:
        next(batches)
        assert list(DataLoader(range(2), None, num_workers=1)) == [0, 1]
    finally:
        go.set()


def test_a_program_ends_cleanly_while_fetches_compute_or_hang():
    result = run_python("""
        import threading, time, torch, pinlane
        from pinlane.loader.fetch import threads

        threads._GRACE_SECONDS = 0.1
        threads._QUIET_SECONDS = 1.5
        torch.set_num_threads(1)
        never = threading.Event()

        def fetch(index):
            if index == 1:
                never.wait()
            while index:
                torch.rand(200, 200).exp()
                time.sleep(0.0005)
            return index

        class Threads:
            def __len__(self):
                return 9

            def __getitem__(self, index):
                return fetch(index)

        class Tasks(Threads):
            async def __getitem__(self, index):
                import asyncio
                await asyncio.sleep(0.2 * bool(index))
                return fetch(2 * index)

        kept = [iter(pinlane.DataLoader(kind(), concurrency=3)) for kind in (Tasks, Threads)]
        assert [next(batches).item() for batches in kept] == [0, 0]
    """)
    assert result.stderr == ""


class Exits(Table):
    async def __getitem__(self, index):
        async def leave():
            sys.exit(3)

        return await (asyncio.gather(leave()) if self.sample == "in a task" else leave())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("where", ["directly", "in a task"])
def test_sys_exit_in_an_async_sample_ends_the_loop_over_batches(workers, concurrency, where):
    with pytest.raises((SystemExit, WorkerError), match="3"):
        list(DataLoader(Exits(1, where), num_workers=workers, concurrency=concurrency))
    assert list(DataLoader(AsyncTable(2, int), None, concurrency=2)) == [0, 1]


def allow_threads(monkeypatch, count):
    start, started = threading.Thread.start, []

    def start_or_refuse(thread):
        if thread.name == "pinlane-fetch":
            if len(started) == count:
                raise RuntimeError("can't start new thread")
            started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)


def test_too_few_threads_give_a_warning_and_every_batch(monkeypatch):
    allow_threads(monkeypatch, 2)
    with pytest.warns(RuntimeWarning, match="concurrency=8 got 2 of its threads.*ulimit -u"):
        batches = [batch.tolist() for batch in DataLoader(range(16), 8, concurrency=8)]
    assert batches == [list(range(8)), list(range(8, 16))]


def test_no_thread_at_all_is_an_error_that_names_the_option(monkeypatch):
    allow_threads(monkeypatch, 0)
    with pytest.raises(PinlaneError, match=r"concurrency=8 got 0 of its threads.*ulimit -u"):
        list(DataLoader(range(16), 8, concurrency=8))
