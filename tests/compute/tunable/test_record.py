import subprocess
import sys

import pytest
import torch

from pinlane.compute import tunable
from pinlane.errors import AcceleratorUnavailableError, PinlaneError

from .helpers import SMALL, recorded, results_file, training_step, write


def test_forward_and_backward_are_each_written_once(tmp_path):
    layer, batch = torch.nn.Linear(4, 5), torch.randn(3, 4, requires_grad=True)
    lines = recorded(tmp_path, lambda: [layer(batch).square().sum().backward() for _ in range(3)])
    assert sorted(lines) == [
        "GemmAndBiasTunableOp_float_TN,tn_5_3_4_ld_4_4_5",
        "GemmTunableOp_float_NN,nn_4_3_5_ld_4_5_4",
        "GemmTunableOp_float_NT,nt_4_5_3_ld_4_5_4",
    ]


def test_recording_tunes_nothing_and_changes_no_bit(tmp_path, onednn_calls):
    step = training_step()
    with tunable.record(tmp_path / "untuned.csv", device="cpu"):
        during = step()
    torch.testing.assert_close(during, step(), rtol=0, atol=0)
    assert not onednn_calls
    assert [path.name for path in tmp_path.iterdir()] == ["untuned.csv"]


@pytest.mark.parametrize(
    "line",
    [
        "GemmTunableOp_float_NN,nn_5_3_4_ld_5_4_5",
        "GemmTunableOp_double_TN,tn_5_3_4_ld_4_4_5",
        "GemmTunableOp_Half_NT,nt_5_3_4_ld_5_3_5",
        "GemmTunableOp_c10::complex<float>_TT,tt_5_3_4_ld_4_3_5",
        "GemmTunableOp_float_NN,nn_5_3_4_ld_9_7_5",
        "GemmTunableOp_BFloat16_TN,tn_1920_392_640_ld_640_640_1920",
        "GemmAndBiasTunableOp_float_NT,nt_5_3_4_ld_5_3_5",
        "GemmStridedBatchedTunableOp_float_TN,tn_5_3_4_B_2_ld_4_4_5",
    ],
)
def test_torchs_own_reader_builds_the_gemm_that_we_name(tmp_path, monkeypatch, line):
    for name in ("rand", "randn"):
        real = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *a, real=real, device, **k: real(*a, **k))
    # torch's reader sets this flag, which must not outlast the test.
    monkeypatch.setattr(torch.backends.cuda, "matmul", type("Flags", (), {})())
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    run = torch.cuda.tunable._process_single_offline_gemm
    assert recorded(tmp_path, lambda: run(line, 0)) == [line]


def test_autocast_is_recorded_in_the_type_that_runs(tmp_path):
    with torch.autocast("cpu", torch.bfloat16):
        lines = recorded(tmp_path, lambda: torch.ones(3, 4) @ torch.ones(4, 5))
    assert lines == [SMALL.replace("float", "BFloat16")]


def test_empty_and_integer_products_are_left_out(tmp_path):
    integers = torch.ones(2, 2, dtype=torch.int64)
    assert (
        recorded(tmp_path, lambda: (torch.ones(0, 3) @ torch.ones(3, 2), integers @ integers)) == []
    )


def test_a_second_run_adds_only_what_is_new(tmp_path):
    path = write(tmp_path / "untuned.csv", SMALL)
    with tunable.record(path, device="cpu"):
        torch.ones(3, 4) @ torch.ones(4, 5)
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert path.read_text().splitlines() == [SMALL, "GemmTunableOp_float_NN,nn_2_2_2_ld_2_2_2"]


def test_gemms_that_are_tuned_already_are_left_out(tmp_path):
    with tunable.apply(results_file(tmp_path, f"{SMALL},Default,0.1")):
        lines = recorded(tmp_path, lambda: [torch.ones(n, 4) @ torch.ones(4, 5) for n in (3, 6)])
    assert lines == ["GemmTunableOp_float_NN,nn_5_6_4_ld_5_4_5"]


def test_recording_ends_with_the_block_even_on_an_error(tmp_path):
    path = tmp_path / "untuned.csv"
    with pytest.raises(RuntimeError, match="cannot be multiplied"):  # noqa: PT012, SIM117
        with tunable.record(path, device="cpu"):
            torch.ones(3, 4) @ torch.ones(4, 5)
            torch.ones(3, 4) @ torch.ones(3, 4)
    torch.ones(2, 2) @ torch.ones(2, 2)
    assert path.read_text() == f"{SMALL}\n"


def test_a_results_file_is_not_recorded_into(tmp_path):
    path = results_file(tmp_path, f"{SMALL},Default,0.1")
    before = path.read_bytes()
    with pytest.raises(PinlaneError, match="this is a results file"), tunable.record(path):
        pass
    assert path.read_bytes() == before


def test_a_missing_folder_fails_before_the_run(tmp_path):
    with pytest.raises(PinlaneError, match="Cannot write"), tunable.record(tmp_path / "no" / "u"):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("device", "error"),
    [("mps", ValueError), ("gpu", ValueError), ("cuda:99", AcceleratorUnavailableError)],
)
def test_a_bad_device_is_refused(tmp_path, device, error):
    with pytest.raises(error, match="'cpu'"), tunable.record(tmp_path / "u", device=device):
        pass


def test_import_overrides_nothing_and_a_killed_run_keeps_its_lines(tmp_path):
    program = """
import os, sys, torch
kernels = lambda: [torch._C._dispatch_dump(f"aten::{op}") for op in ("mm", "addmm", "bmm")]
before = kernels()
from pinlane.compute import sparse, tunable
assert kernels() == before
with tunable.record(sys.argv[1], device="cpu"):
    assert kernels() != before
    torch.ones(3, 4) @ torch.ones(4, 5)
    os._exit(7)
"""
    path = tmp_path / "untuned.csv"
    run = subprocess.run([sys.executable, "-W", "error", "-c", program, path], capture_output=True)
    assert (run.returncode, run.stderr) == (7, b"")
    assert path.read_text() == f"{SMALL}\n"
