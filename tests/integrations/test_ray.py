import pytest

from benchmarks.ray.isolation import ISOLATED
from tests.integrations.launch import flat, launch
from tests.integrations.programs.common import SAMPLES

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def ranks():
    reports = launch("with_ray", through=ISOLATED, timeout=1400)
    assert len(reports) == 2
    return reports


def test_workers_see_each_sample_once_in_the_order_of_rays_own_helper(ranks):
    for rank in ranks:
        assert rank["ours"] == rank["stock"]
        assert rank["ours"][0] != rank["ours"][1]
        assert rank["options kept"]
    for epoch in range(2):
        assert sorted(flat(flat(rank["ours"][epoch] for rank in ranks))) == list(range(SAMPLES))


def test_sharded_loader_resumes(ranks):
    assert [rank["resumed"] for rank in ranks] == [rank["ours"][1][1:] for rank in ranks]


def test_unshuffled_loader_stays_in_order(ranks):
    assert [rank["in order"] for rank in ranks] == [[list(range(i, SAMPLES, 2))] for i in (0, 1)]


def test_loaders_that_shard_themselves_are_left_alone(ranks):
    assert ranks[0]["left alone"] == [True] * 3


def test_samplers_that_sharding_would_change_and_stock_loaders_are_refused(ranks):
    weighted, batched, stock = ranks[0]["refusals"]
    assert "WeightedRandomSampler" in weighted
    assert "add_dist_sampler=False" in batched
    assert "needs a pinlane.DataLoader" in stock


def test_a_worker_on_ray_knows_the_rank_and_cannot_communicate(ranks):
    first, error = ranks[1]["on ray"]
    assert first == [1, 3, 5, 7]
    assert "cannot communicate with the other ranks" in error
