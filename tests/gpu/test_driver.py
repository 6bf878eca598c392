"""The driver passes its trials, they would catch a fault, and other contexts are respected."""

import pytest

from pinlane.accelerator.proofs import Proofs, proofs_of
from tests.gpu.contexts import another_context
from tests.gpu.support import load
from tests.support import run_python

pytestmark = pytest.mark.gpu


@pytest.fixture
def fences_contexts(hooks):
    if hooks.name != "cuda" or "device_fence" not in hooks.proofs.claims:
        pytest.skip("this needs CUDA 12.5 or later")


def test_it_passes_every_trial(hooks):
    if (proofs := proofs_of(hooks)) is None:
        pytest.skip(f"there are no trials for {hooks.name}")
    hooks.synchronize()
    outcomes = proofs.run_all()
    for outcome in outcomes:
        print(f"\n{outcome}")
    assert {outcome.status for outcome in outcomes} == {"passed"}


@pytest.mark.usefixtures("fences_contexts")
def test_a_fence_on_the_default_stream_alone_would_be_caught(hooks, monkeypatch):
    api = hooks.runtime
    monkeypatch.setattr(api, "cuCtxRecordEvent", lambda _, event: api.cuEventRecord(event, 0))
    hooks.synchronize()
    proofs = Proofs(hooks, ("device_fence",))
    for outcome in proofs.run_all():
        proofs.free_probe(outcome.device)
        assert outcome.problem == "the fence passed before the copy had arrived"


@pytest.mark.usefixtures("fences_contexts")
def test_batches_are_copied_while_another_context_is_current(hooks):
    with load() as loader:
        with another_context(hooks.runtime):
            assert [int(label[0]) for _, label in loader][:2] == [1, 2]
            assert "primary" in loader.stats().route
        next(iter(loader))
        assert loader.stats().route.startswith("lent")


@pytest.mark.parametrize("sets_device", [False, True])
def test_rank_one_makes_no_context_on_gpu_zero(hooks, device, sets_device):
    if hooks.name not in ("cuda", "rocm") or hooks.device_count() < 2:
        pytest.skip("this needs two CUDA or ROCm devices")
    code = f"""
        import pinlane
        from tests.gpu.contexts import work_on_device_one

        work_on_device_one({sets_device})
        assert pinlane.current_accelerator().devices_in_use() == {{1}}
        """
    run_python(code)
