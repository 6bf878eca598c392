"""Checks across real ranks, and under `pinlane run --check`."""

import subprocess
import sys
import textwrap

import pytest

from tests.support import run_python

pytestmark = pytest.mark.full

RANKS = """
    import multiprocessing, os
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler
    import pinlane
    from pinlane.checking import ranks
    from tests.checking.datasets import Items, Rows

    def main(rank):
        store = "file://" + os.path.abspath("store")
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
        ranks._ARRIVAL_SECONDS = 600

        def found(dataset, seed=0, **options):
            torch.manual_seed(seed)
            report = pinlane.check(DataLoader(dataset, 4, **options), timeout=600)
            judged = any("their own batches" in line for line in report.passed)
            return [(each.kind, each.attribute) for each in report.findings] or judged

        rows = Rows(length=31)
        noise = Rows(lambda self, index: index + torch.rand(()))
        assert found(rows, sampler=DistributedSampler(rows)) is True
        assert found(rows) is False
        assert found(rows, shuffle=True) == [("shared_samples", "sampler")]
        assert found(Items(lambda self: range(64))) == [("shared_samples", "dataset.__iter__")]
        sampler = DistributedSampler(rows, seed=rank)
        assert found(rows, sampler=sampler) == [("shared_samples", "sampler.seed")]
        sampler = DistributedSampler(rows, rank=0)
        assert found(rows, sampler=sampler) == [("shared_samples", "sampler.rank")]
        sampler = DistributedSampler(noise)
        assert found(noise, sampler=sampler) == [("repeated_draws", "torch.default_generator")]
        assert found(noise, seed=rank, sampler=sampler) is True

        talking = Items(lambda self: dist.broadcast(torch.ones(1), 0) or range(8))
        report = pinlane.check(DataLoader(rows, sampler=talking), timeout=600)
        assert "it talks to other ranks" in report.not_judged[0], report
        if rank == 0:
            ranks._ARRIVAL_SECONDS = 0
            assert "rank 1 did not check" in str(pinlane.check(DataLoader(rows), timeout=600))
        dist.all_reduce(total := torch.ones(1))
        assert total == 2
        dist.destroy_process_group()

    processes = [multiprocessing.Process(target=main, args=(rank,)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
"""
PROGRAM = """
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    rows = range(16)
    torch.manual_seed(0)
    forgetful = DataLoader(rows, 2, sampler=DistributedSampler(rows, 1, 0))
    right = DataLoader(rows, 2, sampler=DistributedSampler(rows, 1, 0))
    validation = DataLoader(rows, 2, sampler=DistributedSampler(rows, 1, 0))
    next(iter(right))
    list(right)
    for epoch in range(3):
        right.sampler.set_epoch(epoch)
        print(list(forgetful), list(right), list(DataLoader(rows, 2, shuffle=True)))
        with torch.no_grad():
            list(validation)

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    training, validation = (
        DataLoader(rows, 2, sampler=DistributedSampler(rows, 1, 0)),
        DataLoader(rows, 2, sampler=DistributedSampler(rows, 1, 0)),
    )
    for epoch in range(3):
        for batch in training:
            optimizer.step()
        list(validation)
"""


def test_ranks_compare_themselves_without_a_collective():
    run_python(RANKS, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=280)


def test_run_checks_each_loader_once_and_sees_a_missing_set_epoch(tmp_path, capsys):
    program = textwrap.dedent(PROGRAM)
    (tmp_path / "train.py").write_text(program)
    command = [sys.executable, "-m", "pinlane", "run", "--check", "train.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    exec(program, {})
    assert result.stdout == capsys.readouterr().out
    assert [line for line in result.stderr.splitlines() if line.startswith("pinlane check")] == [
        *(f"pinlane check: no mistakes found in DataLoader at train.py:{n}" for n in (8, 7, 14, 9)),
        "pinlane check: 1 mistake found in DataLoader at train.py:7",
        *(f"pinlane check: no mistakes found in DataLoader at train.py:{n}" for n in (20, 21)),
        "pinlane check: 1 mistake found in DataLoader at train.py:20",
    ]
    assert "call sampler.set_epoch(epoch)" in result.stderr
