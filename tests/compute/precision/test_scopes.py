import itertools
import subprocess
import sys
import warnings
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import backends
from torch.export._trace import _ignore_backend_decomps

from pinlane.compute import precision
from pinlane.compute.precision import scopes, state
from pinlane.compute.precision.layers import CUDNN, DEFAULT
from pinlane.errors import PinlaneError

NODES = {
    "cuda.matmul": backends.cuda.matmul,
    "cuda.conv": backends.cudnn.conv,
    "cuda.rnn": backends.cudnn.rnn,
    "mkldnn.matmul": backends.mkldnn.matmul,
    "mkldnn.conv": backends.mkldnn.conv,
    "mkldnn.rnn": backends.mkldnn.rnn,
}


def in_torch():
    """What torch's own public getters say of each operator."""
    return {key: node.fp32_precision.replace("none", "ieee") for key, node in NODES.items()}


def predicted(chosen):
    """The rule of the docs, written without the code under test."""
    result = {}
    for key in NODES:
        values = (chosen.get(layer, "none") for layer in (key, key.split(".")[0], "all"))
        default = "tf32" if key in ("cuda.conv", "cuda.rnn") and key not in chosen else "ieee"
        value = next((value for value in values if value != "none"), default)
        result[key] = "ieee" if key.startswith("cuda") and value == "bf16" else value
    return result


def export(strict=False):
    return torch.export.export(torch.nn.Identity(), (torch.ones(1),), strict=strict)


def as_export_does():
    """The part of an export that reads and writes the settings, at a thousandth of the cost."""
    with _ignore_backend_decomps():
        pass


def setting(key):
    values = ["ieee", "tf32", "none"] + ([] if key.startswith("cuda") else ["bf16"])
    return st.tuples(st.just(key), st.sampled_from(values))


mappings = st.lists(st.sampled_from(["all", "cuda", "mkldnn", *NODES]).flatmap(setting), max_size=4)


def check_legacy_flags(now):
    assert backends.cuda.matmul.allow_tf32 == (now["cuda.matmul"] == "tf32")
    if now["cuda.matmul"] == "tf32":
        level = "medium" if now["mkldnn.matmul"] == "bf16" else "high"
        assert torch.get_float32_matmul_precision() == level
    elif now["mkldnn.matmul"] == "ieee":
        assert torch.get_float32_matmul_precision() == "highest"
    if now["cuda.conv"] == now["cuda.rnn"]:
        assert backends.cudnn.allow_tf32 == (now["cuda.conv"] == "tf32")


def check_nest(nest, exporting, chosen):
    if not nest:
        return
    before, chosen = state.read(), chosen | dict(nest[0])
    expected = predicted(chosen)
    with precision.scope(dict(nest[0])):
        for inner in (nest[1:], []):
            assert in_torch() == expected
            assert {key: precision.get(key).replace("none", "ieee") for key in NODES} == expected
            check_legacy_flags(expected)
            if exporting and expected["cuda.conv"] == expected["cuda.rnn"]:
                as_export_does()
                assert in_torch() == expected
            check_nest(inner, exporting, chosen)
    assert state.read() == before


@settings(
    max_examples=200,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],  # each example restores the state
)
@given(st.lists(mappings, min_size=1, max_size=4), st.booleans())
def test_any_nest_of_scopes_follows_the_rule_and_restores(nest, exporting):
    check_nest(nest, exporting, {})


@pytest.mark.parametrize(
    "mapping",
    [
        {"all": "ieee"},
        {"all": "tf32"},
        {"all": "bf16"},
        {"all": "ieee", "cuda": "tf32"},
        {"all": "tf32", "cuda": "ieee"},
        {"all": "tf32", "cuda.conv": "ieee", "cuda.rnn": "ieee"},
    ],
    ids=str,
)
def test_export_works_in_a_scope_and_changes_nothing(mapping):
    set_flags = backends.cudnn.set_flags
    with precision.scope(mapping):
        export()
        export(strict=True)
        with backends.cudnn.flags(enabled=True):
            pass
        assert in_torch() == predicted(mapping)
        assert backends.fp32_precision == mapping["all"]
        assert precision.explain("mkldnn.conv").source == "all"
    assert backends.cudnn.set_flags is set_flags


def test_a_refused_export_leaves_the_scope_as_it_was():
    with precision.scope({"cuda.conv": "ieee", "mkldnn": "tf32"}):
        before = state.read()
        with pytest.raises(PinlaneError, match="one flag for both"):
            export()
        assert state.read() == before
        assert backends.mkldnn.enabled


def test_an_inherited_setting_comes_back_as_inherited():
    backends.fp32_precision = "tf32"
    with precision.scope({"mkldnn.conv": "ieee", "cuda.matmul": "ieee", "mkldnn": "bf16"}):
        pass
    backends.fp32_precision = "ieee"
    assert backends.mkldnn.conv.fp32_precision == backends.cuda.matmul.fp32_precision == "ieee"


@pytest.mark.parametrize(("backend", "other"), list(itertools.permutations(["cuda", "mkldnn"])))
def test_a_back_end_leaves_the_other_and_the_root_alone(backend, other):
    def outside():
        return {key: value for key, value in state.read().layers.items() if backend not in key}

    before = outside()
    assert {"all", other} < before.keys()
    with precision.scope({backend: "tf32"}):
        assert outside() == before


def test_settings_made_through_torch_are_seen_and_kept():
    torch.set_float32_matmul_precision("medium")
    with precision.scope({"mkldnn.conv": "tf32"}):
        assert precision.get("mkldnn.matmul") == "bf16"
        backends.mkldnn.conv.fp32_precision = "bf16"
        assert precision.get("mkldnn.conv") == "bf16"
    assert torch.get_float32_matmul_precision() == "medium"
    assert backends.mkldnn.conv.fp32_precision == "none"


def test_an_error_restores_and_a_scope_decorates():
    @precision.scope({"all": "ieee"})
    def fail():
        raise RuntimeError(backends.cudnn.conv.fp32_precision)

    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"^ieee$"):
            fail()
        assert backends.cudnn.conv.fp32_precision == "tf32"


def test_scopes_that_end_out_of_order_still_restore():
    before, first, second = state.read(), ExitStack(), ExitStack()
    first.enter_context(precision.scope({"all": "ieee"}))
    second.enter_context(precision.scope({"mkldnn": "bf16"}))
    first.close()
    assert backends.mkldnn.conv.fp32_precision == "bf16"
    second.close()
    assert state.read() == before


@pytest.mark.parametrize(
    ("mapping", "read", "why"),
    [
        ({"cuda.conv": "ieee"}, export, "cuda.conv is ieee and cuda.rnn is tf32.*same value"),
        ({"cuda.rnn": "ieee"}, lambda: backends.cudnn.allow_tf32, "one flag for both"),
        ({"mkldnn": "bf16"}, torch.get_float32_matmul_precision, "mkldnn.matmul is bf16"),
    ],
)
def test_a_state_beyond_the_legacy_flags_says_why(mapping, read, why):
    before = state.read()
    with pytest.raises(PinlaneError, match=why), precision.scope(mapping):
        read()
    assert state.read() == before
    assert backends.mkldnn.enabled
    export()


@pytest.mark.parametrize(
    ("key", "value", "layer", "source"),
    [
        ("mkldnn.rnn", "ieee", "operator", "mkldnn.rnn"),
        ("mkldnn.conv", "tf32", "backend", "mkldnn"),
        ("cuda.conv", "ieee", "all", "all"),
    ],
)
def test_explain_names_the_layer_that_decided(key, value, layer, source):
    with precision.scope({"all": "ieee", "mkldnn": "tf32", "mkldnn.rnn": "ieee"}):
        explanation = precision.explain(key)
    assert explanation == precision.Explanation(key, value, layer, source)
    assert str(explanation) == f"{key} is {value}, set by {source!r} (layer: {layer})"


def test_explain_covers_defaults_and_bf16_on_cuda():
    assert "tf32, by default" in str(precision.explain("cuda.conv"))
    assert "means ieee" in str(precision.explain("mkldnn.conv"))
    with precision.scope({"all": "bf16"}):
        assert "CUDA has no bf16" in str(precision.explain("cuda.matmul"))


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
def test_miopen_immediate_is_a_setting_of_its_own(flags, monkeypatch):
    monkeypatch.setattr(backends.cudnn, "benchmark", flags[0])
    monkeypatch.setattr(backends.cudnn, "deterministic", flags[1])
    with precision.scope({"miopen.immediate": flags[2]}), precision.scope({"all": "ieee"}):
        cudnn = backends.cudnn
        assert (cudnn.benchmark, cudnn.deterministic, backends.miopen.immediate) == flags
        assert precision.get("miopen.immediate") is flags[2]
    assert not backends.miopen.immediate


@pytest.mark.parametrize("native", [False, True])
def test_emulated_bf16_warns_once(native, monkeypatch):
    def fake_cpu(device, including_emulation=True):
        assert device == "cpu"
        return native or including_emulation

    monkeypatch.setattr(scopes, "is_bf16_supported", fake_cpu)
    monkeypatch.setattr(scopes, "_warned_of_emulation", False)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for mapping in ({"all": "tf32"}, {"all": "bf16"}, {"mkldnn.conv": "bf16"}):
            with precision.scope(mapping):
                pass
    assert [("emulates" in str(w.message), w.filename) for w in said] == (
        [] if native else [(True, __file__)]
    )


@pytest.mark.parametrize(
    ("key", "value", "good"),
    [
        ("cudnn.conv", "ieee", "all, cuda, mkldnn, cuda.matmul, cuda.conv, .*miopen.immediate"),
        ("mkldnn", "fp16", "'ieee', 'tf32', 'bf16', 'none'"),
        ("mkldnn", None, "'ieee', 'tf32', 'bf16', 'none'"),
        ("cuda.matmul", "bf16", "'ieee', 'tf32', 'none'"),
        ("miopen.immediate", "false", "True, False"),
    ],
)
def test_a_bad_setting_lists_the_good_ones_and_changes_nothing(key, value, good):
    before = state.read()
    with pytest.raises(ValueError, match=good), precision.scope({"all": "ieee", key: value}):
        pass
    assert state.read() == before


def test_other_bad_arguments():
    with pytest.raises(ValueError, match="use one of: all"):
        precision.get("gpu")
    with pytest.raises(TypeError, match="takes a mapping"), precision.scope("ieee"):
        pass


FRESH_PROCESS = """
import itertools, os, torch
from torch import backends
from torch.backends import cudnn
from pinlane.compute import precision

def use_flags():
    with cudnn.flags(enabled=True):
        pass

WRITES = [
    *[(setattr, backends, "fp32_precision", v) for v in ("ieee", "tf32", "bf16", "none")],
    *[(setattr, cudnn, "fp32_precision", v) for v in ("ieee", "none")],
    *[(setattr, cudnn.conv, "fp32_precision", v) for v in ("tf32", "none")],
    *[(setattr, cudnn, "allow_tf32", v) for v in (True, False)],
    (use_flags,),
]
SCOPES = [{"all": "ieee"}, {"cuda.conv": "ieee"}, {"cuda": "ieee", "cuda.rnn": "tf32"}, {}]

def attempt(function, *arguments):
    try:
        return function(*arguments)
    except RuntimeError:
        return "raises"

def observe(writes, mapping):
    # In a child, since torch cannot go back to the state of a new process.
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        seen = []
        for write in [*writes, WRITES[0], WRITES[3]]:
            if mapping is not None:
                with precision.scope(mapping):
                    pass
            seen += [node.fp32_precision for node in (cudnn.conv, cudnn.rnn, cudnn, backends)]
            seen += [attempt(getattr, cudnn, "allow_tf32"), attempt(*write)]
            seen += [cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision]
        os.write(writer, repr(seen).encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as file:
        seen = file.read()
    assert os.waitpid(child, 0)[1] == 0
    return seen

pairs = itertools.product(WRITES, repeat=2)
for writes, mapping in zip(pairs, itertools.cycle(SCOPES)):
    expected, found = observe(writes, None), observe(writes, mapping)
    assert found == expected, (writes, mapping, expected, found)

setter = torch._C._set_fp32_precision_setter
for mapping in ({"mkldnn": "tf32"}, {"all": "tf32"}, {"cuda.matmul": "tf32"}):
    with precision.scope(mapping):
        assert cudnn.allow_tf32
assert torch._C._set_fp32_precision_setter is setter

for _ in range(2):
    with precision.scope({"all": "ieee"}):
        assert cudnn.conv.fp32_precision == "ieee" and not cudnn.allow_tf32
    assert cudnn.conv.fp32_precision == "tf32" and cudnn.allow_tf32
    assert precision.explain("cuda.conv").layer == "default"
assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
torch.export.export(torch.nn.Identity(), (torch.ones(1),))
assert torch._C._set_fp32_precision_setter is setter
"""


@pytest.mark.full
def test_after_a_scope_a_fresh_process_answers_every_setting_as_it_would_without():
    result = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_cudnn_follows_the_root_after_a_scope_if_it_did_before():
    state.write(replace(state.read(), layers=state.read().layers | dict.fromkeys(CUDNN, DEFAULT)))
    with precision.scope({"all": "ieee"}):
        pass
    for root, expected in [("none", "tf32"), ("ieee", "ieee"), ("none", "tf32")]:
        backends.fp32_precision = root
        assert in_torch()["cuda.conv"] == in_torch()["cuda.rnn"] == expected


def test_a_setting_of_torchs_that_defeats_the_scope_is_named():
    torch.set_float32_matmul_precision("high")
    with (
        pytest.warns(
            UserWarning, match="leaves cuda.matmul at tf32, mkldnn.matmul at tf32"
        ) as said,
        precision.scope({"all": "ieee"}),
    ):
        assert precision.get("cuda.matmul") == "tf32"
    assert said[0].filename == __file__
    with precision.scope({"all": "ieee", "cuda.matmul": "ieee", "mkldnn.matmul": "ieee"}):
        assert set(in_torch().values()) == {"ieee"}


@pytest.mark.parametrize(
    "through_torch",
    [
        {"cuda.matmul": "tf32"},
        {"cuda.conv": "ieee", "cuda.rnn": "ieee"},
        {"cuda.matmul": "tf32", "mkldnn.matmul": "bf16"},
    ],
    ids=str,
)
@pytest.mark.parametrize("mapping", [{}, {"mkldnn.conv": "ieee"}], ids=str)
def test_legacy_getters_work_after_a_library_used_the_new_flags(through_torch, mapping):
    for key, value in through_torch.items():
        NODES[key].fp32_precision = value
    before, expected = state.read(), in_torch()
    with precision.scope(mapping):
        assert in_torch() == expected
        check_legacy_flags(expected)
    assert state.read() == before
