"""Each piece of advice is followed, and the wait must fall. All waits here are sleeps."""

import dataclasses
import os
import re
import time

import pytest

from pinlane import DataLoader
from pinlane.loader.advice import Circumstances, advise
from pinlane.loader.options import ExtraOptions, Options
from tests.loader.datasets import Stream, Table


def sleeping(seconds):
    return lambda index: time.sleep(seconds(index) if callable(seconds) else seconds) or index


class Sharded(Stream):
    def shard(self):
        from torch.utils.data import get_worker_info

        return range(get_worker_info().id, self.length, get_worker_info().num_workers)


def run(dataset, step, epochs=1, **options):
    with DataLoader(dataset, **options) as loader:
        for _ in range(epochs):
            for _ in loader:
                time.sleep(step)
        return loader.stats()


def followed(advice):
    """The option that the advice names."""
    if "pass seed=" in advice:
        return {"seed": 0}
    name, value = re.search(r"(?:pass|raise) (\w+)(?:=|.* to )(\w+)\.$", advice).groups()
    return {name: True if value == "True" else int(value)}


@pytest.mark.parametrize(
    ("option", "dataset", "step", "options"),
    [
        ("concurrency", Table(48, sleeping(0.04)), 0.01, {"batch_size": 4}),
        ("concurrency", Table(96, sleeping(0.04)), 0.01, {"batch_size": 4, "num_workers": 2}),
        ("num_workers", Sharded(48, sleeping(0.04)), 0.01, {"batch_size": 4, "num_workers": 1}),
        (
            "seed",
            Table(32, sleeping(0.04)),
            0.12,
            {"batch_size": 8, "num_workers": 4, "persistent_workers": True, "epochs": 3},
        ),
        (
            "persistent_workers",
            Table(2, int),
            0.01,
            {"num_workers": 1, "worker_init_fn": sleeping(0.4), "epochs": 4},
        ),
        (
            "prefetch_factor",
            Table(48, sleeping(lambda index: 0.25 if index % 4 == 3 else 0.001)),
            0.001,
            {"num_workers": 4, "seed": 0, "prefetch_factor": 1},
        ),
    ],
)
def test_following_the_advice_cuts_the_wait(option, dataset, step, options):
    before = run(dataset, step, **options)
    change = followed(before.advice)
    assert list(change) == [option]
    assert run(dataset, step, **options | change).wait_seconds < 0.85 * before.wait_seconds


@pytest.mark.parametrize(
    ("workers", "cores", "totals", "expected"),
    [
        (2, 8, {"fetch_seconds": 20, "fetch_cpu_seconds": 19}, "raise num_workers from 2 to 8"),
        (0, 8, {"fetch_seconds": 9, "fetch_cpu_seconds": 9}, "raise num_workers from 0 to 8"),
        (8, 2, {"fetch_seconds": 80, "fetch_cpu_seconds": 19}, "every core in use"),
        (8, 2, {"fetch_seconds": 80, "fetch_cpu_seconds": 1}, "pass concurrency="),
        (2, 8, {"fetch_seconds": 2, "collate_seconds": 18}, "speed up collate_fn"),
        (2, 8, {"fetch_seconds": 1, "batches": 10**5}, "larger batches"),
        (2, 8, {"wait_seconds": 0.01}, "keeps up"),
    ],
)
def test_cpu_time_against_wall_time_decides(workers, cores, totals, expected):
    loader = DataLoader(range(4), num_workers=workers)
    base = {"batches": 100, "wait_seconds": 9.0, "train_seconds": 1.0}
    stats = dataclasses.replace(loader.stats(), **base | totals)
    known = Circumstances(Options.read(loader, ExtraOptions()), workers, cores, 1, 0.0)
    assert expected in advise(stats, known)


def spin(index):
    until = time.thread_time() + 0.02
    while time.thread_time() < until:
        pass
    return index


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_waiting_for_a_core_is_not_taken_for_waiting_for_storage():
    core = min(os.sched_getaffinity(0))
    on_one_core = {"num_workers": 4, "worker_init_fn": lambda _: os.sched_setaffinity(0, {core})}
    with DataLoader(Table(48, spin), 2, persistent_workers=True, **on_one_core) as loader:
        list(loader)
        assert "every core in use" in loader.stats().advice


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_sampler_is_named(workers):
    sampler = map(sleeping(0.03), range(24))
    assert "sampler is slow" in run(range(24), 0, sampler=sampler, num_workers=workers).advice


def test_advice_names_what_following_it_takes():
    slow = {"batch_size": 2, "seed": 0}
    assert "sample_seed()" in run(Table(8, sleeping(0.02)), 0, **slow).advice
    advice = run(Sharded(16, sleeping(0.04)), 0, num_workers="auto", **slow).advice
    assert "shard the dataset by worker and raise num_workers from 1 to" in advice


def test_the_stats_print_as_a_short_table():
    stats = run(Table(8, sleeping(0.01)), 0, batch_size=2, num_workers=1)
    lines = str(stats).splitlines()
    assert stats.fetch_cpu_seconds < stats.fetch_seconds / 2
    assert len(lines) <= 14
    assert max(map(len, lines)) <= 100
    assert re.fullmatch(r"batches +4 \(64 B\)", lines[0])
    assert " ".join(str(stats).split()).endswith(f"advice {stats.advice}")
