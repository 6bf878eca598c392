"""The benchmark of fused transforms and the cache runs, and notices batches that differ."""

import click
import pytest

from benchmarks.harness import Readings
from benchmarks.images.speeds import require_torchs_batches
from benchmarks.images.workloads import JPEGS
from tests.benchmarks.support import run

pytestmark = pytest.mark.vision


def test_the_options_give_torchs_batches():
    found = run("images", "--tiny", "-wtraining", "-cboth", "-chalf")["readings"]
    assert found["training/both"][0]["hit_rate"] == 1
    assert 0 < found["training/half"][0]["hit_rate"] < 1
    found["training/both"][0]["fingerprint"] += 1
    with pytest.raises(click.ClickException, match="batches of both are not torch's"):
        require_torchs_batches(Readings(found), "training")


def test_every_file_is_distinct(tmp_path):
    JPEGS.tiny().write(tmp_path)
    assert len({path.read_bytes() for path in tmp_path.rglob("*.jpg")}) == JPEGS.tiny().count
