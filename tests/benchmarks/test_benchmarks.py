"""The benchmarks run and judge correctly. No test here looks at a speed."""

import pickle
from xml.etree import ElementTree

import pytest

import pinlane
from benchmarks import loader, trials, workloads
from benchmarks.harness import Readings
from benchmarks.report import Row
from pinlane.cli.bench.measure import digest
from tests.benchmarks.support import run


@pytest.mark.parametrize(
    ("ours", "target", "met"),
    [
        (20, {"at_least": 2}, True),
        (19, {"at_least": 2}, False),
        (5, {"at_most": 0.5}, True),
        (6, {"at_most": 0.5}, False),
        (6, {}, None),
        (None, {"at_least": 2}, None),
    ],
)
def test_a_row_is_met_only_within_its_bound(ours, target, met):
    assert Row("name", "unit", ours, "stock", 10, **target).met is met


def test_pinlane_is_held_against_the_median_of_the_fastest_peer():
    speeds = {"pinlane": [12] * 3, "stock": [1, 2, 99], "nodes": [9, 10, 11], "limit": [50]}
    readings = Readings(
        {f"tokens/{name}": [{"batches_per_s": s} for s in speeds[name]] for name in speeds}
    )
    row = next(loader.GROUPS["peers"].rows(readings, "tokens"))
    assert (row.against, row.ratio, row.met) == ("nodes", 1.2, False)
    assert readings.unsteady() == ["tokens/stock"]


def test_a_wrong_or_unpinned_batch_fails_its_trial():
    workload = workloads.tokens()
    with pinlane.use_accelerator("host"):
        pinned = pinlane.pin_memory(workload.batch(3))
    trials.check(workload, 3, pinned)
    with pytest.raises(RuntimeError, match="not what the dataset"):
        trials.check(workload, 4, pinned)
    with pytest.raises(RuntimeError, match="not pinned"):
        trials.check(workload, 3, workload.batch(3))


def test_a_workload_is_built_again_and_not_pickled():
    workload = workloads.build(workloads.features)
    assert len(pickled := pickle.dumps(workload)) < 200
    assert digest(pickle.loads(pickled).batch(2)) == digest(workload.batch(2))


@pytest.mark.full
def test_every_contender_runs_and_is_drawn(tmp_path):
    found = run("loader", "-w", "tokens", "--chart", tmp_path / "chart.svg")
    assert {f"tokens/{name}" for name in loader.CONTENDERS} <= set(found["readings"])
    assert [len(rows) for rows in found["tables"].values()] == [3, 4]
    assert "best peer" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


@pytest.mark.full
@pytest.mark.parametrize(
    ("module", "rows", "count"), [("memory", "empty", 2), ("scale", "leaves", 4)]
)
def test_the_other_benchmarks_reach_verdicts(module, rows, count):
    (table,) = run(module, "--rows", rows)["tables"].values()
    assert [type(row["met"]) for row in table if row["against"] != "tuned"] == [bool] * count


@pytest.mark.full
def test_tuned_torch_really_locks_less_than_its_default():
    readings = Readings(run("memory", "--rows", "gpt2", "-c", "stock", "-c", "tuned")["readings"])
    default, tuned = (readings.median(name, "locked_mib") for name in readings)
    assert tuned < default
