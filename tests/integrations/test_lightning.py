import json

import pytest

from tests.integrations.launch import flat, launch
from tests.integrations.programs.common import SAMPLES

pytestmark = pytest.mark.full

WORKERS = {"num_workers": 2}
TRACKED = {"num_workers": 1, "track_rng": True}
SEEDED = {"seed": 1}
BY_STEPS = {"max_steps": 9}
ONE_RANK = {
    "steps": {},
    "steps with workers": {"loader": WORKERS},
    "steps with persistent workers": {"loader": WORKERS | {"persistent_workers": True}},
    "steps of max_steps": {"trainer": BY_STEPS},
    "steps of a short epoch": {"trainer": {"max_epochs": 3, "limit_train_batches": 2}},
    "epoch end": {"saving": "epoch end", "loader": WORKERS},
    "epoch end of max_steps": {"saving": "epoch end", "trainer": BY_STEPS},
    "validation end": {"saving": "validation end", "loader": WORKERS},
    "tracked": {"loader": TRACKED},
    "tracked epoch end": {"saving": "epoch end", "loader": TRACKED},
    "seeded epoch end": {"saving": "epoch end", "loader": SEEDED},
    "refused epoch end": {"saving": "epoch end", "loader": SEEDED, "resumed with": {"seed": 2}},
    "other workers": {"resumed with": WORKERS},
    "stream": {"stream": True},
    "stream with workers": {"stream": True, "loader": {"num_workers": 3}},
    "stream at validation end": {"stream": True, "saving": "validation end"},
    "torchdata": {"from torchdata": True, "loader": {"num_workers": 1}},
    "torchdata stream": {"from torchdata": True, "stream": True},
    "torchdata epoch end": {"from torchdata": True, "saving": "epoch end"},
}
TWO_RANKS = {
    "steps": {},
    "steps with workers": {"loader": WORKERS},
    "epoch end": {"saving": "epoch end", "loader": {"num_workers": 1}},
    "validation end": {"saving": "validation end", "loader": {"num_workers": 1}},
    "resumed twice": {"resumed before": True},
    "resumed twice with workers": {"resumed before": True, "loader": {"num_workers": 1}},
    "tracked": {"loader": TRACKED},
    "seeded epoch end": {"saving": "epoch end", "loader": SEEDED | {"num_workers": 1}},
    "own state": {"stream": "own state"},
    "as of 0.2": {"as of 0.2": True},
    "torchdata": {
        "from torchdata": True,
        "own sampler": True,
        "loader": {"num_workers": 1},
        "trainer": {"max_epochs": 3, "use_distributed_sampler": False},
    },
    "smaller batches": {"resumed with": {"batch_size": 3, "num_workers": 1}},
    "larger batches": {"loader": {"batch_size": 3}, "resumed with": {"batch_size": 6}},
}


@pytest.fixture(scope="module")
def one_rank():
    return launch("with_lightning", 1, json.dumps(ONE_RANK))


@pytest.fixture(scope="module")
def two_ranks():
    return launch("with_lightning", 2, json.dumps(TWO_RANKS), ranks=2)


def histories(rank, name):
    """The steps of the whole run; then, for each checkpoint, those before it and after resuming."""
    whole, resumed = rank[name]["whole"], rank[name]["resumed"]
    assert len(resumed) >= 2
    return [whole, *(whole[:step] + rest for step, rest in resumed)]


def check_each_sample_once_an_epoch(ranks, name, samples=SAMPLES):
    for history in zip(*(histories(rank, name) for rank in ranks), strict=True):
        steps = flat(history)
        assert {step["epoch"] for step in steps} == {0, 1, 2}
        for epoch in range(3):
            seen = flat(step["ids"] for step in steps if step["epoch"] == epoch)
            assert len(seen) == len(set(seen)) == samples


@pytest.mark.parametrize("name", ONE_RANK)
def test_one_rank_sees_each_sample_once_an_epoch_from_every_checkpoint(one_rank, name):
    check_each_sample_once_an_epoch(one_rank, name, 16 if "short" in name else SAMPLES)


@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_ranks_see_each_sample_once_an_epoch_from_every_checkpoint(two_ranks, name):
    assert len(two_ranks) == 2
    check_each_sample_once_an_epoch(two_ranks, name)


def test_track_rng_repeats_the_whole_run(one_rank):
    whole, *resumed = histories(one_rank[0], "tracked")
    assert resumed == [whole] * 6


def test_seed_and_track_rng_hold_from_the_end_of_an_epoch(one_rank, two_ranks):
    runs = [(rank, "seeded epoch end") for rank in one_rank + two_ranks]
    for rank, name in [*runs, (one_rank[0], "tracked epoch end")]:
        whole, *resumed = histories(rank, name)
        assert resumed == [whole] * 2


@pytest.mark.parametrize("name", ["epoch end", "epoch end of max_steps", "validation end"])
def test_first_epoch_after_the_end_of_one_has_the_unbroken_runs_order(one_rank, name):
    whole, *resumed = ([step["ids"] for step in steps] for steps in histories(one_rank[0], name))
    assert whole[:3] != whole[3:6] != whole[6:]
    assert resumed[0][3:6] == whole[3:6]
    assert resumed[1][6:] == whole[6:]


def test_each_rank_goes_on_with_its_own_generators(two_ranks):
    for rank in two_ranks:
        whole, *resumed = histories(rank, "tracked")
        assert resumed == [whole] * 6


def test_stored_checkpoint_gives_each_rank_its_own_position(two_ranks):
    assert [flat(rank["stored"]) for rank in two_ranks] == [[*range(4, 12)], [*range(16, 24)]]


def test_what_lightning_left_out_of_torchdatas_state_is_refused(two_ranks):
    for rank in two_ranks:
        shuffle, stream = rank["refusals"]
        assert "the order was not saved" in shuffle
        assert "only the first rank's position" in stream


def test_saving_takes_large_states_and_does_not_hang_on_a_missing_rank(two_ranks):
    assert two_ranks[0]["gathered"] == [[[9_000_000, 0], [9_000_000, 1]], ["first", None]]


@pytest.mark.parametrize(
    "name", ["steps", "steps with workers", "epoch end", "validation end", "own state", "torchdata"]
)
def test_distributed_order_is_that_of_the_whole_run(two_ranks, name):
    for rank in two_ranks:
        whole, *resumed = ([step["ids"] for step in steps] for steps in histories(rank, name))
        assert whole[:3] != whole[3:6] or name == "own state"
        assert all(order == whole for order in resumed)


def test_first_ranks_state_does_not_give_all_ranks_its_augmentation(two_ranks):
    for first, second in zip(*(histories(rank, "tracked") for rank in two_ranks), strict=True):
        noise = [set(flat(step["noise"] for step in steps)) for steps in (first, second)]
        assert not noise[0] & noise[1]


def test_the_manuals_edit_takes_a_checkpoint_back_to_torchs_loader(one_rank):
    unedited, edited = one_rank[0]["back to torch"]
    assert "stateful" in unedited
    assert edited == [1, 2, 3, 4, 5]


def test_a_stream_that_does_not_repeat_warns_and_begins_the_epoch_anew(one_rank):
    batches, warnings = one_rank[0]["changed stream"]
    assert flat(batches) == list(range(SAMPLES))[::-1]
    assert sum("begins its epoch anew" in warning for warning in warnings) == 1


def test_rebuilt_loader_keeps_its_extra_arguments(two_ranks):
    assert {step["restarts"] for rank in two_ranks for step in rank["steps"]["whole"]} == {3}


def test_prediction_covers_each_sample_once(two_ranks):
    assert sorted(flat(flat(rank["predicted"] for rank in two_ranks))) == list(range(SAMPLES))
