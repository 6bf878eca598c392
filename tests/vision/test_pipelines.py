"""The benchmark's real pipelines run, and give the same batches under both loaders."""

import click
import pytest

from benchmarks.harness import Readings
from benchmarks.pipelines.speeds import require_same_batches
from benchmarks.pipelines.workloads import PIPELINES
from tests.benchmarks.support import run

pytestmark = pytest.mark.vision


def test_every_pipeline_gives_torchs_batches():
    found = run("pipelines", "-c", "stock", "-c", "pinlane")["readings"]
    for name in PIPELINES:
        (ours,), (theirs,) = found[f"{name}/pinlane"], found[f"{name}/stock"]
        assert ours["fingerprint"] == theirs["fingerprint"]
    mixed = Readings({"x/stock": found["hdf5/stock"], "x/pinlane": found["cutmix/pinlane"]})
    with pytest.raises(click.ClickException, match="batches differ"):
        require_same_batches(mixed, "x")


def test_the_limit_and_grain_are_measured():
    sides = ["limit", "grain-threads", "grain-processes"]
    found = run("pipelines", "-w", "hdf5", *(f"-c{side}" for side in sides))["readings"]
    assert list(found) == [f"hdf5/{side}" for side in sides]
