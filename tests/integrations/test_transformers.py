import json

import pytest

from tests.integrations.launch import LOCAL_AND_QUIET, flat, launch
from tests.integrations.programs.common import SAMPLES
from tests.support import run_python

pytestmark = pytest.mark.full

EVERY_SAMPLE = list(range(SAMPLES))


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def ranks(request):
    reports = launch("with_transformers", request.param, ranks=request.param)
    assert len(reports) == request.param
    return reports


def test_batches_weights_and_loss_are_stocks(ranks):
    for rank in ranks:
        assert rank["ours"] == rank["stock"]
        assert rank["ours"]["types"] == ["BatchEncoding"]
        assert rank["restarts"] == 3


@pytest.mark.parametrize("step", [0, 1, 3, 4])
def test_each_sample_is_seen_once_an_epoch_after_resuming(ranks, step):
    runs = [rank["ours"] for rank in ranks]
    histories = [run["0"]["seen"][: 2 * step] + run[str(step)]["seen"] for run in runs]
    for epoch in (slice(0, 6), slice(6, None)):
        assert sorted(flat(flat(history[epoch] for history in histories))) == EVERY_SAMPLE
    assert all(run[str(step)]["weights"] == run["0"]["weights"] for run in runs)


def test_evaluation_and_prediction_see_each_sample_once(ranks):
    assert sorted(flat(flat(rank["ours"]["evaluated"] for rank in ranks))) == EVERY_SAMPLE
    assert ranks[0]["ours"]["predicted"] == EVERY_SAMPLE


TRACKED, WORKERS = {"track_rng": True}, {"dataloader_num_workers": 2}
REPEATABLE = {
    "tracked": {"options": TRACKED},
    "tracked workers": {"options": TRACKED, "arguments": WORKERS},
    "tracked persistent workers": {
        "options": TRACKED,
        "arguments": WORKERS | {"dataloader_persistent_workers": True},
    },
    "tracked stream": {"options": TRACKED, "stream": True},
    "tracked stream worker": {
        "options": TRACKED,
        "stream": True,
        "arguments": {"dataloader_num_workers": 1},
    },
    "seeded": {"options": {"seed": 5}},
    "auto": {"options": {"num_workers": "auto"}},
}


@pytest.mark.parametrize("ranks", [1, 2])
def test_augmentation_and_dropout_hold_across_a_resume(ranks):
    reports = launch("with_transformers_seeds", ranks, json.dumps(REPEATABLE), ranks=ranks)
    assert [list(report) for report in reports] == [list(REPEATABLE)] * ranks
    for name, runs in flat(report.items() for report in reports):
        whole = runs["0"]["seen"]
        assert len(whole) == 14
        for step, run in runs.items():
            assert run == {"seen": whole[2 * int(step) :], "warnings": []}, (name, step)


def test_checkpoint_without_a_loader_state_resumes_in_order_and_warns():
    case = {"old": {"options": {"seed": 5}, "without states": True}}
    [runs] = (report["old"] for report in launch("with_transformers_seeds", 1, json.dumps(case)))
    whole = [batch[:2] for batch in runs.pop("0")["seen"]]
    for step, run in runs.items():
        assert [batch[:2] for batch in run["seen"]] == whole[2 * int(step) :]
        assert len(run["warnings"]) == 1


def test_misplaced_mixin_and_unknown_options_are_refused():
    code = """
        import pytest, torch
        from transformers import Trainer, TrainingArguments
        from pinlane.integrations.transformers import TrainerMixin

        with pytest.raises(TypeError, match=r"class Late\\(TrainerMixin, Trainer\\)"):
            class Late(Trainer, TrainerMixin): ...

        class Mine(TrainerMixin, Trainer):
            loader_options = {"num_workers": 2}

        arguments = TrainingArguments("out", use_cpu=True, report_to="none")
        with pytest.raises(ValueError, match="got num_workers"):
            Mine(torch.nn.Linear(1, 1), arguments, train_dataset=[{}]).get_train_dataloader()
    """
    run_python(code, env=LOCAL_AND_QUIET)
