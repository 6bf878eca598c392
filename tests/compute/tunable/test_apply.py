import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from pinlane.compute import tunable
from pinlane.compute.tunable.cpu import CpuTuner
from pinlane.errors import PinlaneError

from .helpers import SAMPLES, SMALL, forced, results_file, training_step


def small():
    return torch.ones(3, 4) @ torch.ones(4, 5)


def registered_kernels():
    return [torch._C._dispatch_dump(f"aten::{op}") for op in ("mm", "addmm", "bmm")]


@pytest.mark.parametrize("kernel", ["Gemm_OneDNN", "Gemm_OneDNN_Swapped"])
def test_a_training_step_runs_on_the_named_kernel(tmp_path, onednn_calls, kernel):
    step = training_step()
    expected = step()
    with tunable.apply(forced(tmp_path, step, kernel)):
        torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-4)
    assert len(onednn_calls) == 11  # four linear layers, three each, less the input's gradient


def test_only_the_named_gemm_moves(tmp_path, onednn_calls):
    with tunable.apply(forced(tmp_path, small)):
        torch.ones(3, 4) @ torch.ones(5, 4).t()
        torch.ones(3, 4).double() @ torch.ones(4, 5).double()
        torch.ones(3, 4) @ torch.ones(4, 6)
        assert not onednn_calls
        small()
    assert onednn_calls == [(3, 4)]


def test_leaving_restores_torchs_kernels_even_on_an_error(tmp_path, onednn_calls):
    before, results = registered_kernels(), forced(tmp_path, small)
    with pytest.raises(ZeroDivisionError), tunable.apply(results):
        (registered_kernels() != before) / 0
    small()
    assert registered_kernels() == before
    assert not onednn_calls


def test_results_in_which_the_default_won_override_nothing(tmp_path):
    before = registered_kernels()
    with tunable.apply(forced(tmp_path, small, "Default")):
        assert registered_kernels() == before


def test_the_inner_block_wins_until_it_ends(tmp_path, onednn_calls):
    with tunable.apply(forced(tmp_path, small)):
        with tunable.apply(results_file(tmp_path, f"{SMALL},Default,1", name="inner.csv")):
            small()
        assert not onednn_calls
        small()
    assert len(onednn_calls) == 1


def test_other_threads_use_the_results_too(tmp_path, onednn_calls):
    with tunable.apply(forced(tmp_path, small)), ThreadPoolExecutor(1) as pool:
        assert pool.submit(small).result().eq(4).all()
    assert len(onednn_calls) == 1


@pytest.mark.full
def test_a_thread_inside_a_gemm_survives_the_end_of_the_block(tmp_path):
    program = """
import sys, time, torch
from concurrent.futures import ThreadPoolExecutor
from pinlane.compute import tunable
a, deadline = torch.ones(8, 8), time.monotonic() + 1
def multiply():
    while time.monotonic() < deadline:
        assert (a @ a + torch.addmm(a[0], a, a)).eq(17).all()
with ThreadPoolExecutor(3) as pool:
    threads = [pool.submit(multiply) for _ in range(3)]
    while time.monotonic() < deadline:
        with tunable.record(sys.argv[1], device="cpu"):
            time.sleep(2e-4)
    [thread.result() for thread in threads]
"""
    run = subprocess.run([sys.executable, "-c", program, tmp_path / "u"], capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


def test_dispatch_modes_and_export_see_the_usual_operator(tmp_path):
    layer, batch = torch.nn.Linear(4, 5), torch.randn(3, 4)
    expected = layer(batch)
    with tunable.apply(forced(tmp_path, lambda: layer(batch))):
        with FlopCounterMode(display=False) as counter:
            torch.testing.assert_close(layer(batch), expected)
        program = torch.export.export(layer, (batch,))
    assert counter.get_total_flops() == 2 * 3 * 4 * 5
    assert "mkldnn" not in str(program.graph)


def test_second_derivatives_are_right(tmp_path, onednn_calls):
    a, b = torch.randn(3, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True)

    def run():
        (first,) = torch.autograd.grad((a @ b).square().sum(), a, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (a, b))

    with tunable.apply(forced(tmp_path, run)):
        during = run()
    torch.testing.assert_close(during, run(), rtol=1e-4, atol=1e-3)
    assert onednn_calls


def strided(draw, dtype, *shape):
    """Small whole numbers, which every kernel sums exactly, laid out in one of many ways."""
    *batch, rows, columns = shape
    big = torch.randint(-3, 4, (*batch, 16, 16)).to(dtype)
    ways = {
        "dense": lambda: big[..., :rows, :columns].contiguous(),
        "transposed": lambda: big[..., :columns, :rows].contiguous().mT,
        "padded": lambda: big[..., 1 : rows + 1, 1 : columns + 1],
        "padded and transposed": lambda: big[..., 1 : columns + 1, 1 : rows + 1].mT,
        "stepped": lambda: big[..., : 2 * rows : 2, : 2 * columns : 2],
        "one row": lambda: big[..., :1, :columns].expand(shape),
        "one value": lambda: big.flatten()[0].expand(shape),
    }
    return ways[draw(st.sampled_from(list(ways)))]()


@settings(
    max_examples=200, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(data=st.data(), sizes=st.tuples(*[st.integers(1, 6)] * 3))
def test_every_kernel_equals_the_default_on_any_strides(tmp_path, data, sizes):
    (m, k, n), draw = sizes, data.draw
    operator = draw(st.sampled_from(["mm", "bmm", "addmm"]))
    kernels = [(torch.float32, "Gemm_OneDNN"), (torch.float16, "Gemm_Float32")]
    kernels += [(torch.bfloat16, "Gemm_Float32")]
    kernels += [(torch.float32, "Gemm_OneDNN_Swapped")] * (operator != "bmm")
    kernels += [(torch.bfloat16, "Gemm_OneDNN")] * torch.ops.mkldnn._is_mkldnn_bf16_supported()
    dtype, kernel = draw(st.sampled_from(kernels))
    batch = (draw(st.integers(1, 3)),) * (operator == "bmm")
    operands = [strided(draw, dtype, *batch, m, k), strided(draw, dtype, *batch, k, n)]
    scales = {}
    if operator == "addmm":
        c = strided(draw, dtype, m, n)
        operands.insert(0, draw(st.sampled_from([c, c[0], c[:1], c[:, :1], c[0, 0]])))
        scale = st.sampled_from([0, 1, -2, 0.5])
        scales = draw(st.fixed_dictionaries({}, optional={"alpha": scale, "beta": scale}))

    def run():
        return getattr(torch, operator)(*operands, **scales)

    expected, copies = run(), [operand.clone() for operand in operands]
    with tunable.apply(forced(tmp_path, run, kernel)):
        result = run()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(operands, copies, rtol=0, atol=0)


def test_a_zero_scale_hides_nan_as_in_torch(tmp_path):
    nan, a, b = torch.full((3, 5), torch.nan), torch.ones(3, 4), torch.ones(4, 5)
    with tunable.apply(forced(tmp_path, small)):
        assert torch.addmm(nan, a, b, beta=0).eq(4).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: torch.mm(a, b.double()),
        lambda a, b: torch.mm(a, b.t()),
        lambda a, b: torch.mm(a.flatten(), b),
        lambda a, b: torch.addmm(torch.ones(5).double(), a, b),
        lambda a, b: torch.addmm(torch.ones(2, 5), a, b),
    ],
)
def test_bad_arguments_get_torchs_own_error(tmp_path, call):
    a, b = torch.ones(3, 4), torch.ones(4, 5)
    with pytest.raises(RuntimeError) as theirs:
        call(a, b)
    with tunable.apply(forced(tmp_path, small)), pytest.raises(RuntimeError) as ours:
        call(a, b)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("key", CpuTuner().validators())
def test_results_from_another_setup_are_refused_by_name(tmp_path, key):
    path = forced(tmp_path, small)
    path.write_text(re.sub(f"{key},.*", f"{key},other", path.read_text()))
    with pytest.raises(PinlaneError, match=f"{key} is 'other'"), tunable.apply(path):
        pass


def test_results_without_validators_are_refused(tmp_path):
    path = tmp_path / "results.csv"
    path.write_text(f"{SMALL},Default,0.1\n")
    with pytest.raises(PinlaneError, match=r"no Validator .*PT_VERSION"), tunable.apply(path):
        pass


def test_results_from_a_gpu_are_refused_by_name():
    refusal = pytest.raises(PinlaneError, match="GCN_ARCH_NAME is 'gfx942")
    with refusal, tunable.apply(SAMPLES / "results_rocm.csv"):
        pass


def test_an_unknown_kernel_names_its_line_and_the_known_ones(tmp_path):
    refusal = pytest.raises(PinlaneError, match=r"line 7: 'Gemm_Magic' .* Default, Gemm_OneDNN")
    with refusal, tunable.apply(forced(tmp_path, small, "Gemm_Magic")):
        pass


def test_the_stored_sample_still_applies(monkeypatch, onednn_calls):
    lines = (SAMPLES / "results_cpu_v1.csv").read_text().splitlines()
    there = dict(line.split(",")[1:] for line in lines if line.startswith("Validator"))
    assert there.keys() == CpuTuner().validators().keys()
    monkeypatch.setattr(CpuTuner, "validators", lambda self: there)
    with tunable.apply(SAMPLES / "results_cpu_v1.csv"):
        assert torch.nn.Linear(256, 512)(torch.ones(128, 256)).shape == (128, 512)
    assert len(onednn_calls) == 1
