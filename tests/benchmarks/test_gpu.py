"""The GPU benchmark survives bad rows and judges correctly. `make bench-gpu-tiny` runs it whole."""

import os
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from benchmarks.gpu import plan, training
from benchmarks.gpu.fake_cuda import FakeGraph
from benchmarks.gpu.runner import Runner
from benchmarks.gpu.table import Result, Row, markdown
from tests.support import ROOT


def row(variant, measure):
    return Row("subject", variant, "ms", measure, "process", baseline="first")


def test_a_row_that_raises_or_crashes_costs_only_itself():
    rows = [
        row("first", partial(Result, 2.0)),
        row("raises", partial(int, "a | b")),
        row("crashes", partial(os._exit, 3)),
        row("last", partial(Result, 5.0, 1234.0, "fine")),
    ]
    results = {r.name: result for r, result in plan.run(rows, time.monotonic() + 200, {})}
    raises, crashes, last = markdown("machine", rows, results).splitlines()[-3:]
    assert "FAILED: ValueError: invalid literal for int() with base 10: 'a \\| b'" in raises
    assert "FAILED: its process ended with exit code 3" in crashes
    assert last == "| subject | last | 5 | ms | 2.50 | 1,234 | fine |"


def test_a_row_that_hangs_is_given_up():
    runner = Runner({})
    try:
        assert "no result within 1 s" in runner.run(partial(time.sleep, 600), 1).note
    finally:
        runner.close()


def test_rows_beyond_the_budget_are_marked():
    rows = [row("first", partial(Result, 2.0))]
    assert list(plan.run(rows, time.monotonic(), {})) == []
    assert "NOT RUN" in markdown("machine", rows, {})


def test_every_model_has_every_loader_at_every_worker_count():
    names = [row.name for row in plan.training_rows((4, 12), tiny=False)]
    assert len(set(names)) == len(names) == 2 * 2 * (1 + 2 * 3) + len(plan.IMAGE_CONTENDERS)
    assert set(plan.MODELS) == set(training.MODELS)


@pytest.mark.full
@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_trains_and_notices_another_batchs_data(graphs):
    trainer = training.Trainer("transformer", graphs, tiny=True)
    before = [weight.clone() for weight in trainer.model.parameters()]
    trainer.run(trainer.resident(), 1)
    assert not all(map(torch.equal, before, trainer.model.parameters()))
    with pytest.raises(RuntimeError, match="belonged to another batch"):
        trainer.run(iter([(1, trainer.first_batch)]), 1)


def test_the_fake_graph_refuses_what_would_break_a_real_capture():
    with FakeGraph(), pytest.raises(RuntimeError, match="breaks a graph capture"):
        torch.ones(1).item()


@pytest.mark.full
def test_without_a_gpu_only_the_rehearsal_runs(tmp_path):
    def run(*options):
        command = [sys.executable, "-m", "benchmarks.gpu", "-o", tmp_path / "table.md", *options]
        hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(command, cwd=ROOT, env=hidden, capture_output=True, text=True)

    refused = run()
    assert refused.returncode == 1
    assert "finds no GPU" in refused.stderr
    rehearsed = run("--tiny", "-k", "slot")
    assert rehearsed.returncode == 0, rehearsed.stderr
    assert "REHEARSAL" in (table := (tmp_path / "table.md").read_text())
    assert table.count("| Unregister a slot |") == 2
    assert table.count("| Prove that a slot can be lent |") == 3
