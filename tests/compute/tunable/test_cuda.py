import os
import warnings

import pytest
import torch

from pinlane.compute import tunable
from pinlane.errors import PinlaneError

from .fake_gpu import VALIDATORS, FakeGpu
from .helpers import SMALL, write

HEADER = [f"Validator,{key},{value}" for key, value in VALIDATORS.items()]


@pytest.fixture
def fake(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return FakeGpu().install(monkeypatch)


def test_record_tune_apply_on_a_fake_gpu(fake, monkeypatch, tmp_path):
    settings, environment = fake.settings(), dict(os.environ)
    with tunable.record("untuned.csv"):
        assert [fake.gemm(SMALL), fake.gemm(SMALL)] == ["Default"] * 2
    assert (tmp_path / "untuned.csv").read_text() == f"{SMALL}\n"
    (entry,) = tunable.tune_gemm_in_file("untuned.csv", "results.csv", duration_ms=4.5)
    assert (entry.solution, entry.time_ms) == ("Gemm_Hipblaslt_7", 0.5)
    assert fake.tuned_with == [(5, (True, 1e-4, 1e-4))]
    assert (fake.settings(), dict(os.environ)) == (settings, environment)
    assert fake.filename == "tunableop_results0.csv"

    later = FakeGpu().install(monkeypatch)
    with tunable.apply("results.csv"):
        assert later.gemm(SMALL) == "Gemm_Hipblaslt_7"
        assert later.gemm(SMALL.replace("float", "Half")) == "Default"
    assert later.gemm(SMALL) == "Default"
    assert sorted(os.listdir()) == ["results.csv", "untuned.csv"]
    assert FakeGpu().read_file("results.csv"), "torch itself must be able to read our results"


def test_tuning_restores_the_precision_flag_and_the_random_stream(fake, tmp_path):
    untuned = write(tmp_path / "untuned.csv", SMALL.replace("float", "tf32"))
    state = torch.get_rng_state()
    (entry,) = tunable.tune_gemm_in_file(untuned, "results.csv")
    assert entry.solution
    assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.equal(torch.get_rng_state(), state)


def test_what_torch_turns_down_is_skipped_with_its_reason(fake, tmp_path):
    lines = SMALL.replace("_3_", "_1_"), SMALL.replace("_3_", "_999_"), SMALL
    report = tunable.tune_gemm_in_file(write(tmp_path / "untuned.csv", *lines), "results.csv")
    assert "not supported" in report[0].skipped
    assert "out of memory" in report[1].skipped
    assert report[2].solution == "Gemm_Hipblaslt_7"


def test_a_file_that_torch_could_not_parse_applies(fake, tmp_path):
    text = "\r\n".join([*HEADER, f"{SMALL},Gemm_Rocblas_3,1"]).replace(",", ";")
    (tmp_path / "results.csv").write_bytes(text.encode("utf-8-sig"))
    assert not FakeGpu().read_file("results.csv")
    with tunable.apply("results.csv"):
        assert fake.gemm(SMALL) == "Gemm_Rocblas_3"


@pytest.mark.parametrize(
    ("lines", "name"),
    [
        ([HEADER[0], "Validator,GCN_ARCH_NAME,gfx90a"], "GCN_ARCH_NAME is 'gfx90a'"),
        ([*HEADER, "# GPU_NAME: AMD Instinct MI300A"], "GPU_NAME is 'AMD Instinct MI300A'"),
    ],
)
def test_results_from_another_gpu_are_refused_by_name(fake, tmp_path, lines, name):
    with pytest.raises(PinlaneError, match=name), tunable.apply(write(tmp_path / "r.csv", *lines)):
        pass


def test_a_kernel_that_torch_cannot_replace_is_an_error(fake, tmp_path):
    with tunable.apply(write(tmp_path / "first.csv", *HEADER, f"{SMALL},Gemm_Rocblas_3,1")):
        pass
    second = write(tmp_path / "second.csv", *HEADER, f"{SMALL},Gemm_Rocblas_4,1")
    with pytest.raises(PinlaneError, match="line 3: torch already holds"), tunable.apply(second):
        pass
    assert not fake.enabled


def test_two_recordings_at_once_are_refused(fake):
    with tunable.record("a.csv"), pytest.raises(PinlaneError, match="recording GEMMs already"):
        tunable.record("b.csv").__enter__()


@pytest.mark.gpu
def test_record_tune_apply_on_a_real_gpu(tmp_path):
    a, b = torch.randn(96, 128, device="cuda"), torch.randn(128, 64, device="cuda")
    with tunable.record(tmp_path / "untuned.csv"):
        expected = a @ b
    with warnings.catch_warnings():  # expected before torch 2.14
        warnings.filterwarnings("ignore", ".*nothing to tune on NVIDIA")
        (entry,) = tunable.tune_gemm_in_file(tmp_path / "untuned.csv", tmp_path / "results.csv")
    assert (entry.params, entry.skipped) == ("nn_64_96_128_ld_64_128_64", None)
    with tunable.apply(tmp_path / "results.csv"):
        torch.testing.assert_close(a @ b, expected, rtol=1e-3, atol=1e-3)
    assert not torch.cuda.tunable.is_enabled()


def test_that_hardware_test_passes_on_a_fake_nvidia_gpu(fake, monkeypatch, tmp_path):
    monkeypatch.delitem(VALIDATORS, "GCN_ARCH_NAME")
    randn = torch.randn

    class OnGpu:
        def __init__(self, *shape, device):
            self.values = randn(*shape)

        def __matmul__(self, other):
            fake.gemm("GemmTunableOp_float_NN,nn_64_96_128_ld_64_128_64")
            return self.values @ other.values

    monkeypatch.setattr(torch, "randn", OnGpu)
    test_record_tune_apply_on_a_real_gpu(tmp_path)


NEWER_KEYS = [
    f"{SMALL}_compute_bf16x9_r",
    "GemmTunableOp_float_NN,nn_5_*_4_ld_5_4_5",
    "GemmStridedBatchedTunableOp_Half_TN,tn_*_3_4_B_*_ld_4_4_*",
    "GemmAndBiasTunableOp_Half_TN,tn_5_3_4_ld_4_4_5_act_GELU",
    "GemmAndBiasTunableOp_Half_TN,tn_5_3_4_ld_4_4_5_act_RELU_bias_None",
    "ScaledGemmTunableOp_Float8_e4m3fn_TN,tn_16_16_16_ld_16_16_16_a_Float8_e4m3fn_b_Float8_e5m2"
    "_ast_1_bias_None",
]


def test_keys_of_newer_torch_are_read_and_reach_torch_unchanged(fake, tmp_path):
    untuned = write(tmp_path / "untuned.csv", *NEWER_KEYS)
    report = tunable.tune_gemm_in_file(untuned, "results.csv")
    assert ["dynamic" in (entry.skipped or "") for entry in report] == [
        "*" in k for k in NEWER_KEYS
    ]
    assert all(entry.skipped for entry in tunable.tune_gemm_in_file(untuned, "cpu", device="cpu"))
    lines = [f"{key},Gemm_Hipblaslt_7,0.5" for key in NEWER_KEYS]
    with tunable.apply(write(tmp_path / "theirs.csv", *HEADER, *lines)):
        assert {fake.gemm(key) for key in NEWER_KEYS} == {"Gemm_Hipblaslt_7"}


def test_tuning_on_nvidia_warns_while_torch_has_only_the_default(fake, monkeypatch, tmp_path):
    untuned, newer = write(tmp_path / "untuned.csv", SMALL), "set_cublaslt_requested_algo_count"
    monkeypatch.delitem(VALIDATORS, "GCN_ARCH_NAME")
    monkeypatch.delattr(torch.cuda.tunable, newer, raising=False)
    with pytest.warns(UserWarning, match="nothing to tune on NVIDIA"):
        tunable.tune_gemm_in_file(untuned, "results.csv")
    monkeypatch.setattr(torch.cuda.tunable, newer, print, raising=False)
    assert tunable.tune_gemm_in_file(untuned, "results.csv")[0].reused
