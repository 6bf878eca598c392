"""The waiting workloads have the right limit, and check what they are given."""

import contextlib
import dataclasses
import itertools
import types

import numpy as np
import pytest

from benchmarks.waiting import datasets, shares
from benchmarks.waiting.contenders import PEERS, setups
from benchmarks.waiting.workloads import WORKLOADS, Reference, open_dataset
from tests.benchmarks.support import run


def batch_of(dataset, indices):
    return np.stack([dataset.content(i % datasets.DISTINCT) for i in indices]), np.array(indices)


def test_the_waits_have_their_stated_distributions():
    logs = np.log(datasets.log_normal_waits())
    assert (np.exp(logs.mean()), logs.std()) == pytest.approx((0.030, 0.5), rel=0.02)
    waits, counts = np.unique(datasets.uneven_waits(), return_counts=True)
    assert waits.tolist() == [0.004, 0.160]
    assert counts[1] / counts.sum() == pytest.approx(1 / 50, rel=0.1)


@pytest.mark.parametrize(("step", "limit"), [(0, 0.8), (0.5, 0.8), (2, 2)])
def test_the_limit_is_the_samples_time_over_the_fetchers_or_the_step(step, limit):
    workload = dataclasses.replace(WORKLOADS["remote"], step_seconds=step)  # 32 over 64 fetchers
    reference = Reference(workload, datasets.Sleeping(np.array([1.6])))
    assert reference.limit_seconds(3) == pytest.approx(limit, rel=0.01)


def test_a_batch_with_other_indices_or_other_content_is_refused():
    dataset = datasets.Sleeping(np.zeros(1))
    reference, batch = Reference(WORKLOADS["short"], dataset), batch_of(dataset, range(32, 64))
    reference.check(1, batch)
    reference.check(13, batch)  # of the second epoch
    with pytest.raises(RuntimeError, match="Batch 2 is not"):
        reference.check(2, batch)
    batch[0][-1, -1] += 1
    with pytest.raises(RuntimeError, match="Batch 1 is not"):
        reference.check(1, batch)


def test_a_loader_that_takes_twice_the_limit_has_half_of_it(monkeypatch):
    clock, workload = [0.0], WORKLOADS["uneven"]
    monkeypatch.setattr(shares, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    def batches(dataset):
        for first in itertools.count(0, workload.batch_size):
            indices = range(first, first + workload.batch_size)
            clock[0] += 2 * sum(map(dataset.wait, indices)) / workload.fetchers
            yield batch_of(dataset, indices)

    reading = shares.measure(lambda _, d: contextlib.nullcontext(batches(d)), workload, seconds=3)
    assert reading["share"] == pytest.approx(0.5, rel=0.02)


def test_the_http_server_gives_each_sample_its_own_picture():
    with open_dataset(WORKLOADS["http"]) as dataset:
        (first, _), (second, index) = dataset[0], dataset[40]
    assert index == 40
    assert np.array_equal(second, dataset.content(40 % datasets.DISTINCT))
    assert not np.array_equal(first, second)


@pytest.mark.full
@pytest.mark.parametrize("name", ["http", "short"])
def test_every_peer_delivers_the_right_batches(name):
    found = run("waiting", "-w", name, *(f"-c{peer}" for peer in PEERS))
    labels = [label for peer in PEERS for label in setups(peer, WORKLOADS[name])]
    assert list(found["readings"]) == [f"{name}/{label}" for label in labels]
