import pytest

from tests.integrations.launch import flat, launch
from tests.integrations.programs.common import SAMPLES
from tests.support import run_python

pytestmark = pytest.mark.full

EVERY_SAMPLE = list(range(SAMPLES))
SHAPES = [
    "shuffled",
    "no workers",
    "seedable",
    "split",
    "batch sampler",
    "sharded stream",
    "dispatched stream",
    "dispatched table",
]


@pytest.fixture(scope="module")
def ranks():
    reports = launch("with_accelerate", ranks=2)
    assert len(reports) == 2
    return reports


def test_the_helper_is_still_needed(ranks):
    assert ranks[0]["without helper"] == "torch.utils.data.dataloader"


def test_training_with_accumulation_is_stocks_and_sees_each_sample_once(ranks):
    for rank in ranks:
        assert rank["ours"] == rank["stock"]
        assert rank["ours"]["types"] == ["BatchEncoding"]
        assert rank["ours"]["synced"][:6] == [False, False, False, True, False, True]
    for epoch in range(2):
        assert sorted(flat(flat(rank["ours"]["epochs"][epoch] for rank in ranks))) == EVERY_SAMPLE


@pytest.mark.parametrize("name", SHAPES)
def test_every_way_of_sharding_skips_and_resumes_from_every_step(ranks, name):
    runs = [rank["shapes"][name] for rank in ranks]
    assert sorted(flat(flat(run["whole"] for run in runs))) == EVERY_SAMPLE
    for run in runs:
        assert run["skipped"] == run["whole"][1:]
        assert run["resumed"] == [run["whole"][step:] for step in (1, 2, 3)]


def test_save_state_and_load_state_resume_mid_epoch(ranks):
    states = [rank["state"] for rank in ranks]
    assert [state["resumed"] for state in states] == [state["rest"] for state in states]
    assert sorted(flat(state["first"] + flat(state["resumed"]) for state in states)) == EVERY_SAMPLE


def test_unprepared_loaders_double_preparation_and_misuse():
    run_python(
        """
        import pytest, torch, pinlane
        from accelerate import Accelerator
        from pinlane.integrations.accelerate import prepare, skip_first_batches
        from tests.integrations.programs.common import Stream, ids

        loader = pinlane.DataLoader(range(6), 2, pin_memory=True, track_rng=True)
        rest = skip_first_batches(loader, 1)
        assert type(rest) is pinlane.DataLoader and rest.track_rng
        assert [ids(batch) for batch in rest] == [[2, 3], [4, 5]]
        rest = skip_first_batches(pinlane.DataLoader(Stream(), 11, pin_memory=True), 2)
        assert [ids(batch[0]) for batch in rest] == [[22, 23]]

        accelerator = Accelerator(cpu=True)
        once = prepare(accelerator, loader)
        assert prepare(accelerator, once) is once
        assert [ids(batch) for batch in once] == [[0, 1], [2, 3], [4, 5]]
        rows = pinlane.DataLoader(torch.arange(4).view(2, 2), None, pin_memory=True)
        assert [ids(row) for row in prepare(accelerator, rows)] == [[0, 1], [2, 3]]

        with pytest.raises(TypeError, match="swaps the loader"):
            skip_first_batches(accelerator.prepare(loader), 1)
        with pytest.raises(TypeError, match="must be the Accelerator"):
            prepare(loader)
    """,
        env={"PINLANE_ACCELERATOR": "host"},
    )


@pytest.fixture(scope="module")
def seeded_ranks():
    reports = launch("with_seeds", ranks=2)
    assert len(reports) == 2
    return reports


def test_ranks_with_their_own_global_seeds_still_see_each_sample_once(seeded_ranks):
    for name, epochs in seeded_ranks[0]["epochs"].items():
        assert epochs[0] != epochs[1], name
        for epoch in range(2):
            seen = flat(flat(rank["epochs"][name][epoch] for rank in seeded_ranks))
            assert sorted(seen) == EVERY_SAMPLE, name


def test_a_seeded_loader_follows_the_wrappers_epoch_and_keeps_its_options(seeded_ranks):
    for rank in seeded_ranks:
        assert rank["rest of 1"] == rank["whole"][1][1:]
        assert rank["rest of 2"] == rank["whole"][2][1:]
        assert rank["set to 2"] == rank["whole"][2] != rank["whole"][0]
        assert rank["options"] == [5, 2, "AutoWorkers"]
