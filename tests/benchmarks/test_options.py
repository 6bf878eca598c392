"""The benchmarks of the loader's options run on the real loader. No test looks at a speed."""

import pytest

from tests.benchmarks.support import run

pytestmark = pytest.mark.full


def test_seeds_locked_memory_and_auto_reach_verdicts():
    found = run("options", "-w", "tokens", "-w", "sleeps", "-w", "uneven", "--count", "8")
    (rows,) = found["tables"].values()
    assert [row["name"] for row in rows if row["met"] is not None] == [
        "seed= on tokens",
        "seed=, 16 workers, sleeps",
        "auto on tokens",
        "auto on uneven",
    ]


def test_starting_is_held_against_torch_and_the_cpu_work():
    (rows,) = run("options", "-w", "forkserver", "--workers", "1")["tables"].values()
    assert [row["against"] for row in rows] == ["torch", "the CPU work"]
