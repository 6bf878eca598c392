"""The integrations with the oldest frameworks that they accept, from requirements/oldest.txt."""

import json
import sys
import types
from importlib import metadata
from pathlib import Path

import pytest

import pinlane
from pinlane.integrations import _versions
from tests.integrations import test_accelerate, test_lightning
from tests.integrations.launch import launch
from tests.support import ROOT

OLDEST = {"PYTHONPATH": str(Path(sys.prefix, "oldest"))}


@pytest.mark.full
def test_the_installed_and_the_documented_versions_are_the_accepted_ones():
    found = {each.name: each.version for each in metadata.distributions(path=[*OLDEST.values()])}
    manual = (ROOT / "docs" / "frameworks.md").read_text()
    for package in ("accelerate", "lightning", "transformers"):
        assert found[package] == _versions.OLDEST[package]
        assert found[package] in manual


@pytest.mark.parametrize("package", _versions.OLDEST)
def test_an_older_version_is_refused(package, monkeypatch):
    module = types.SimpleNamespace(__version__=f"{_versions.OLDEST[package]}.post0")
    monkeypatch.setitem(sys.modules, package, module)
    _versions.require(package)
    module.__version__ = "1.9.0.dev0"
    with pytest.raises(pinlane.PinlaneError, match=f"needs {package} .* and 1.9.0.dev0 is"):
        _versions.require(package)


@pytest.mark.full
def test_lightning_resumes():
    names = ("steps", "epoch end", "epoch end of max_steps", "stream", "torchdata stream")
    cases = {name: test_lightning.ONE_RANK[name] for name in names}
    ranks = launch("with_lightning", 1, json.dumps(cases), env=OLDEST)
    for name in names:
        test_lightning.check_each_sample_once_an_epoch(ranks, name)
    for name in names[1:3]:
        test_lightning.test_first_epoch_after_the_end_of_one_has_the_unbroken_runs_order(
            ranks, name
        )


@pytest.mark.full
def test_the_trainer_resumes_on_the_oldest_accelerate():
    cases = {
        "seeded": {"options": {"seed": 5}},
        "stream": {"options": {"track_rng": True}, "stream": True},
        "no state": {"options": {"seed": 5}, "without states": True},
    }
    [report] = launch("with_transformers_seeds", 1, json.dumps(cases), env=OLDEST)
    for name, runs in report.items():
        # Without the state, only dropout may differ.
        kept = 2 if name == "no state" else 3
        whole = [batch[:kept] for batch in runs["0"]["seen"]]
        assert len(whole) == 14
        for step, run in runs.items():
            assert [batch[:kept] for batch in run["seen"]] == whole[2 * int(step) :], (name, step)
            assert len(run["warnings"]) == (name == "no state" and step != "0")


@pytest.mark.full
def test_accelerate_trains_and_resumes_on_two_ranks():
    ranks = launch("with_accelerate", ranks=2, env=OLDEST)
    test_accelerate.test_training_with_accumulation_is_stocks_and_sees_each_sample_once(ranks)
    test_accelerate.test_save_state_and_load_state_resume_mid_epoch(ranks)
    for name in test_accelerate.SHAPES:
        test_accelerate.test_every_way_of_sharding_skips_and_resumes_from_every_step(ranks, name)
