"""The benchmark of the advice runs on the real loader. No test looks at a speed."""

import pytest

from benchmarks.advice import settings
from tests.benchmarks.support import run


def test_the_settings_are_read_from_the_sentence():
    assert settings('pass a_b=True and seed="auto", or c=3.') == {
        "a_b": True,
        "seed": "auto",
        "c": 3,
    }
    assert settings("raise num_workers from 1 to 4, which") == {"num_workers": 4}


@pytest.mark.full
def test_a_workload_reaches_a_verdict():
    ((row,),) = run("advice", "-w", "remote")["tables"].values()
    assert row["met"] is not None
