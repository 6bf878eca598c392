import pytest

from tests.integrations.launch import flat, launch
from tests.integrations.programs.common import SAMPLES

pytestmark = pytest.mark.full


def test_two_ranks_stop_and_resume_to_the_weights_of_an_unbroken_stock_run(tmp_path):
    before = launch("with_torchrun", "stop", tmp_path, ranks=2)
    after = launch("with_torchrun", "resume", tmp_path, ranks=2)
    ranks = []
    for stopped, resumed in zip(before, after, strict=True):
        assert len(stopped["ours"]["steps"]) == 5
        ranks.append(stopped["ours"]["steps"] + resumed["ours"]["steps"])
        assert ranks[-1] == resumed["stock"]["steps"]
        assert resumed["ours"]["weight"] == resumed["stock"]["weight"]
    for first in (0, 4, 8):
        seen = flat(flat(steps[first : first + 4] for steps in ranks))
        assert sorted(seen) == list(range(SAMPLES))
