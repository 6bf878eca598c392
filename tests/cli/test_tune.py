import json

import pytest
import torch
from click.testing import CliRunner

from pinlane.cli.main import main
from pinlane.compute import tunable
from tests.support import run_python

SMALL = "GemmTunableOp_float_NN,nn_5_3_4_ld_5_4_5"
LARGER = "GemmTunableOp_float_NN,nn_64_64_64_ld_64_64_64"


@pytest.fixture
def untuned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "untuned.csv").write_text(f"{SMALL}\n{LARGER}\n")
    return tmp_path / "untuned.csv"


def tune(*options, env=None):
    arguments = ["tune", "untuned.csv", "results.csv", "--device=cpu", "--duration-ms=0.1"]
    return CliRunner().invoke(main, [*arguments, *options], env=env, catch_exceptions=False)


def test_help_lists_the_options():
    result = CliRunner().invoke(main, ["tune", "--help"])
    assert result.exit_code == 0
    assert all(word in result.output for word in ("UNTUNED RESULTS", "--json", "--max-memory"))


def test_the_results_apply_and_a_second_run_keeps_them(untuned):
    first = tune()
    assert (first.exit_code, first.stderr) == (0, "")
    assert "nn_64_64_64_ld_64_64_64" in first.stdout
    assert "results.csv: 2 tuned, 0 kept from before, 0 skipped." in first.stdout
    with tunable.apply("results.csv"):
        assert (torch.ones(64, 64) @ torch.ones(64, 64)).eq(64).all()
    assert "0 tuned, 2 kept from before" in tune().stdout


def test_json_reports_each_gemm(untuned):
    result = tune("--json", "--max-memory=1KiB")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["tuned"], report["reused"], report["skipped"]) == (0, 1, 0, 1)
    small, larger = report["gemms"]
    assert f"{small['op']},{small['params']}" == SMALL
    assert small["time_ms"] > 0
    assert "over the memory limit of 1.0 KiB" in larger["skipped"]


def test_a_terminal_gets_a_progress_bar_beside_clean_json(untuned):
    result = tune("--json", env={"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm"})
    assert all(step in result.stderr for step in ("Tuning", "0/2", "1/2", "2/2"))
    assert json.loads(result.stdout)["tuned"] == 2


def test_threads_are_those_of_the_run_to_come(untuned):
    threads = torch.get_num_threads()
    try:
        assert tune(f"--threads={threads + 1}").exit_code == 0
    finally:
        torch.set_num_threads(threads)
    refused = tune()
    assert refused.exit_code == 1
    assert f"NUM_THREADS is '{threads + 1}'" in refused.stderr


@pytest.mark.parametrize(
    ("text", "option", "status", "message"),
    [
        (None, "--json", 1, "Cannot read untuned.csv"),
        ("\n", "--json", 1, "lists no GEMMs"),
        (f"{SMALL}\nnonsense\n", "--json", 1, "untuned.csv, line 2"),
        (SMALL, "--max-memory=1", 1, "Every GEMM was skipped"),
        (SMALL, "--max-memory=lots", 2, "--max-memory"),
        (SMALL, "--duration-ms=0", 2, "--duration-ms"),
        (SMALL, "--device=mps", 2, "'cpu' or 'cuda'"),
        (SMALL, "--device=cuda:99", 1, "Cannot tune on cuda:99"),
    ],
)
def test_a_failure_has_a_status_and_a_cause(untuned, text, option, status, message):
    untuned.unlink() if text is None else untuned.write_text(text)
    result = tune(option)
    assert result.exit_code == status
    assert message in result.stderr


@pytest.mark.full
def test_many_shapes_and_many_matrices_stay_within_the_memory_limit(tmp_path):
    shapes = [f"GemmTunableOp_float_NN,nn_40_{m}_33_ld_40_33_40" for m in range(1, 200)]
    batch = "GemmStridedBatchedTunableOp_float_NN,nn_1_1_1_B_300000_ld_1_1_1"
    (tmp_path / "warm.csv").write_text(LARGER)
    (tmp_path / "many.csv").write_text("\n".join([*shapes, batch]))
    run_python(f"""
        import os, pathlib
        from pinlane.cli.main import main
        os.chdir({str(tmp_path)!r})
        def peak(name):
            options = ["--device=cpu", "--threads=1", "--duration-ms=0.01", "--max-memory=64MiB"]
            main(["tune", name, "results.csv", "--json", *options], standalone_mode=False)
            status = pathlib.Path("/proc/self/status").read_text()
            return int(status.split("VmHWM:")[1].split()[0]) * 1024
        warm = peak("warm.csv")
        assert peak("many.csv") - warm < 64 << 20
    """)
