import pytest

from tests.integrations.launch import flat, launch
from tests.integrations.programs.common import SAMPLES
from tests.integrations.programs.with_other_sizes import LENGTH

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


@pytest.fixture(scope="module")
def saved_by_two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return folder, launch("with_other_sizes", "stop", folder, ranks=2)


def interleaved(ranks):
    """The samples of all ranks' batches, in the order in which a DistributedSampler deals them."""
    return flat(zip(*map(flat, ranks), strict=True))


@pytest.mark.parametrize("name", ["seeded", "tracked", "stream"])
def test_distributed_checkpoint_gives_each_of_two_ranks_its_own_rest(saved_by_two, name):
    first, second = saved_by_two[1]
    assert first[name]["from_dcp"] == first["stopped"][name]["rest"]
    assert second[name]["from_dcp"] == second["stopped"][name]["rest"] != first[name]["from_dcp"]


@pytest.mark.parametrize("size", [3, 1])
def test_two_ranks_resume_as_another_number(saved_by_two, size):
    folder, two = saved_by_two
    ranks = launch("with_other_sizes", "resume", folder, ranks=size, torchrun=True)
    assert len(ranks) == size
    for name, source in [("seeded", "from_dcp"), ("seeded", "from_json"), ("tracked", "from_json")]:
        before, rest = (
            interleaved(rank["stopped"][name][part] for rank in two) for part in ("before", "rest")
        )
        batches = [rank[name][source] for rank in ranks]
        assert len(set(map(len, batches))) == 1
        after, left = interleaved(batches), LENGTH - len(before)
        assert left <= len(after) < left + size
        assert sorted(index for index, _ in before + after[:left]) == list(range(LENGTH))
        if name == "seeded":
            assert after[:left] == rest[:left]
    for rank in ranks:
        assert f"world size was 2 and is now {size}" in rank["stream"]["from_json"]
        # A third rank has no key in the checkpoint, which torch notices before we are asked.
        cause = "Missing key in checkpoint" if size == 3 else "world size was 2 and is now 1"
        assert cause in rank["stream"]["from_dcp"]
