import subprocess
import sys
import time

import pytest
import torch

from pinlane.compute import tunable
from pinlane.compute.tunable import cpu_kernels, files
from pinlane.errors import PinlaneError

from .helpers import SAMPLES, SMALL, recorded, results_file, training_step, tune, write

OTHER = "GemmTunableOp_float_NN,nn_2_2_2_ld_2_2_2"


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results.csv"


@pytest.fixture
def untuned(tmp_path):
    return write(tmp_path / "untuned.csv", SMALL, OTHER)


def race_against_a_slow_default(monkeypatch, **candidates):
    def slow(a, b, bias):
        time.sleep(0.02)
        return a @ b

    monkeypatch.setattr(cpu_kernels, "default", slow)
    monkeypatch.setattr(cpu_kernels, "candidates", lambda gemm: candidates)


def test_record_tune_apply(tmp_path, results):
    step = training_step()
    lines = recorded(tmp_path, step)
    report = tune(tmp_path / "recorded.csv", results)
    assert [f"{entry.op},{entry.params}" for entry in report] == lines
    assert all(entry.time_ms > 0 and entry.default_ms >= entry.time_ms for entry in report)
    assert not any(entry.rejected for entry in report)
    with tunable.apply(results):
        during = step()
        assert recorded(tmp_path, step) == []
    torch.testing.assert_close(during, step(), rtol=1e-4, atol=1e-4)


def test_the_results_have_torchs_layout(untuned, results):
    tune(untuned, results)
    rows = [line.split(",") for line in results.read_text().splitlines()]
    assert rows[:2] == [
        ["Validator", "PINLANE_FORMAT", "1"],
        ["Validator", "PT_VERSION", torch.__version__],
    ]
    assert [len(row) for row in rows] == [3] * 6 + [4] * 2
    assert [",".join(row[:2]) for row in rows[6:]] == [SMALL, OTHER]


def test_the_stored_sample_tunes(results):
    report = tune(SAMPLES / "untuned_v1.csv", results)
    assert len(report) == 6
    assert not any(entry.skipped for entry in report)


def test_the_fastest_correct_kernel_wins(monkeypatch, tmp_path, results):
    def refuses(a, b, bias):
        raise RuntimeError("no such primitive\nC++ frames")

    race_against_a_slow_default(
        monkeypatch,
        Right=lambda a, b, bias: (time.sleep(0.001), a @ b)[1],
        Rounds=lambda a, b, bias: (a.bfloat16() @ b.bfloat16()).float(),
        Nan=lambda a, b, bias: (a @ b).index_put((torch.tensor(2),) * 2, torch.tensor(torch.nan)),
        Refuses=refuses,
    )
    (entry,) = tune(write(tmp_path / "untuned.csv", SMALL), results)
    assert entry.solution == "Right"
    assert [reason.partition(" by ")[0] for reason in entry.rejected] == [
        "Rounds: differs from the default",
        "Nan: differs from the default",
        "Refuses: no such primitive",
    ]
    assert f"{SMALL},Right," in results.read_text()


def test_the_default_keeps_a_gemm_that_no_kernel_does_faster(monkeypatch, untuned, results):
    slower = {"Slower": lambda a, b, bias: (time.sleep(0.002), a @ b)[1]}
    monkeypatch.setattr(cpu_kernels, "candidates", lambda gemm: slower)
    assert [entry.solution for entry in tune(untuned, results)] == ["Default"] * 2


def test_an_interrupted_run_keeps_its_results_and_resumes(untuned, results):
    def interrupt(done, total):
        if done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(untuned, results, progress=interrupt)
    first, steps = results.read_bytes(), []
    report = tune(untuned, results, progress=lambda *step: steps.append(step))
    assert [entry.reused for entry in report] == [True, False]
    assert steps == [(0, 2), (1, 2), (2, 2)]
    assert results.read_bytes().startswith(first)
    assert len(files.read_results(results).choices) == 2


def test_gemms_that_cannot_be_tuned_are_skipped_with_the_reason(tmp_path, results):
    huge = "GemmTunableOp_float_NN,nn_9000000_9000000_9000000_ld_9000000_9000000_9000000"
    untuned = write(tmp_path / "untuned.csv", huge, SMALL.replace("float", "tf32"), OTHER)
    first, second, third = tune(untuned, results)
    assert "over the memory limit" in first.skipped
    assert "tf32" in second.skipped
    assert (first.solution, second.solution, third.skipped) == (None, None, None)
    assert list(map(str, files.read_results(results).choices)) == [OTHER]


def test_a_skipped_gemm_is_tuned_once_the_limit_allows(untuned, results):
    assert [bool(entry.skipped) for entry in tune(untuned, results, max_memory=200)] == [1, 0]
    assert [(e.skipped, e.reused) for e in tune(untuned, results)] == [(None, False), (None, True)]


@pytest.mark.full
def test_memory_does_not_grow_with_the_number_of_gemms(tmp_path, results):
    program = """
import pathlib, sys
from pinlane.compute.tunable import tune_gemm_in_file
def peak(path):
    report = tune_gemm_in_file(path, sys.argv[3], device="cpu", duration_ms=1, max_memory=2**27)
    assert not any(entry.skipped for entry in report)
    return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
print(-peak(sys.argv[1]) + peak(sys.argv[2]))
"""
    # Each result is a little larger than the last, and just small enough for glibc to keep.
    lines = [f"GemmTunableOp_float_NN,nn_2048_{4040 + i}_8_ld_2048_8_2048" for i in range(12)]
    paths = write(tmp_path / "warm.csv", SMALL), write(tmp_path / "big.csv", *lines), results
    growth = int(subprocess.check_output([sys.executable, "-c", program, *paths]))
    assert 2**25 < growth < 2 * 2**27  # the allocator adds slack to the tensors of the GEMM in hand


def test_tuning_leaves_the_random_stream_alone(untuned, results):
    state = torch.get_rng_state()
    tune(untuned, results)
    assert torch.equal(torch.get_rng_state(), state)


def test_results_from_another_setup_are_not_extended(tmp_path, untuned):
    path = results_file(tmp_path, "Validator,GCN_ARCH_NAME,gfx90a")
    before = path.read_bytes()
    with pytest.raises(PinlaneError, match="GCN_ARCH_NAME"):
        tune(untuned, path)
    assert path.read_bytes() == before


def test_mixed_up_files_are_refused_and_kept(tmp_path, untuned):
    results, other = results_file(tmp_path), write(tmp_path / "other.csv", SMALL)
    before = [path.read_bytes() for path in (untuned, results, other)]
    with pytest.raises(PinlaneError, match="is the untuned file"):
        tune(untuned, untuned)
    with pytest.raises(PinlaneError, match="this is a results file"):
        tune(results, untuned)
    with pytest.raises(PinlaneError, match="is this an untuned file"):
        tune(untuned, other)
    assert [path.read_bytes() for path in (untuned, results, other)] == before


def test_tuning_inside_a_block_is_refused(untuned, results):
    with tunable.record(untuned, device="cpu"), pytest.raises(PinlaneError, match="Leave the"):
        tune(untuned, results)


@pytest.mark.parametrize(
    "options", [{"max_memory": "a lot"}, {"duration_ms": 0}, {"duration_ms": float("nan")}]
)
def test_bad_options_are_named(untuned, results, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tunable.tune_gemm_in_file(untuned, results, **options)


TORCH_2_4 = ["GemmTunableOp_float_NT,nt_512_4096_64,Gemm_Rocblas_7,1.2"]
TORCH_2_4 += ["GemmStridedBatchedTunableOp_Half_NN,nn_64_32_16_B_8,Default,0.1"]


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        (["Validator,PT_VERSION,2.4.0", *TORCH_2_4], "PT_VERSION is '2.4.0'"),
        ([*TORCH_2_4, "Validator,PT_VERSION,2.4.0"], "PT_VERSION is '2.4.0'"),
        (["Validator,PT_VERSION,9.0.0", "FutureOp,any_spelling,Default,1"], "PT_VERSION is '9"),
        (TORCH_2_4, "no leading dimensions"),
    ],
)
def test_results_of_another_torch_are_refused_as_a_whole(untuned, results, lines, why):
    write(results, *lines)
    with pytest.raises(PinlaneError, match=f"tuned for another setup: .*{why}"):
        tune(untuned, results)
    with pytest.raises(PinlaneError, match=f"another setup: .*{why}"), tunable.apply(results):
        pass


def test_an_untuned_file_of_an_older_torch_is_refused_as_a_whole(untuned, results):
    write(untuned, *(line.rsplit(",", 2)[0] for line in TORCH_2_4))
    with pytest.raises(PinlaneError, match="recorded with another setup"):
        tune(untuned, results)


def test_many_tiny_matrices_are_not_multiplied_one_by_one(untuned, results, onednn_calls):
    write(untuned, "GemmStridedBatchedTunableOp_float_NN,nn_1_1_1_B_300000_ld_1_1_1")
    assert [entry.solution for entry in tune(untuned, results)] == ["Default"]
    assert onednn_calls == []
