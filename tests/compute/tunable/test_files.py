import re
import resource
import signal

import pytest

from pinlane.compute.tunable import files
from pinlane.compute.tunable.files import KernelChoice
from pinlane.compute.tunable.gemm import Gemm
from pinlane.errors import PinlaneError

from .helpers import SAMPLES, SMALL, write


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines()).encode()


SAVED_AS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "decimal commas": each_line(lambda line: re.sub(r";(\d+)\.(\d+)$", r";\1,\2", semi(line))),
    "sep line": lambda text: f"sep=;\n{semi(text)}".encode(),
    "quoted": each_line(lambda line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "padded": each_line(lambda line: line + "," * (4 - line.count(","))),
    "spaces": each_line(lambda line: f"  {line.replace(',', ' , ')} "),
    "blank lines": each_line(lambda line: f"\n{line}\n,,,"),
    "comments": lambda text: f"# rank 0, step 3\n{text}".encode(),
    "repeated lines": each_line(lambda line: f"{line}\n{line}"),
    "ranks joined": lambda text: text.encode() + semi(text).encode("utf-8-sig"),
}


def semi(text):
    return text.replace(",", ";")


def content(path):
    if "untuned" in path.name:
        return files.read_untuned(path)
    results = files.read_results(path)
    return {key: value for key, (value, _) in results.validators.items()}, results.choices


@pytest.mark.parametrize("style", SAVED_AS)
@pytest.mark.parametrize("sample", ["untuned_v1.csv", "results_cpu_v1.csv", "results_rocm.csv"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, sample, style):
    (tmp_path / sample).write_bytes(SAVED_AS[style]((SAMPLES / sample).read_text()))
    assert content(tmp_path / sample) == content(SAMPLES / sample)


@pytest.mark.parametrize("style", SAVED_AS)
def test_a_file_can_be_extended_however_it_was_saved(tmp_path, style):
    path = tmp_path / "untuned.csv"
    path.write_bytes(SAVED_AS[style]((SAMPLES / "untuned_v1.csv").read_text()))
    files.append(path, [SMALL])
    assert content(path) == [*content(SAMPLES / "untuned_v1.csv"), Gemm(*SMALL.split(","))]


def test_the_gpu_sample_reads():
    validators, choices = content(SAMPLES / "results_rocm.csv")
    assert validators["GCN_ARCH_NAME"] == "gfx942:sramecc+:xnack-"
    assert validators["GPU_NAME"] == "AMD Instinct MI300X"
    gemm = Gemm("GemmTunableOp_BFloat16_TN", "tn_1920_392_640_ld_640_640_1920")
    assert choices[gemm] == KernelChoice(0.0095, "Gemm_Hipblaslt_19986")
    assert len(choices) == 4


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_ranks_choices_the_faster_is_taken(tmp_path, order):
    path = write(tmp_path / "r.csv", *[f"{SMALL},Slow,2", f"{SMALL},Fast,1e-1"][::order])
    assert list(files.read_results(path).choices.values()) == [KernelChoice(0.1, "Fast")]


def test_ranks_with_different_setups_do_not_merge(tmp_path):
    path = write(tmp_path / "r.csv", "Validator,PT_VERSION,2.11", "", "Validator,PT_VERSION,2.13")
    with pytest.raises(PinlaneError, match=r"line 3: PT_VERSION is '2.13', but '2.11' on line 1"):
        files.read_results(path)


def test_torchs_blas_log_is_ignored(tmp_path):
    log = ",BLAS_PARAMS: - { function: matmul, M: 5, N: 3 }"
    assert list(map(str, content(write(tmp_path / "untuned.csv", SMALL + log)))) == [SMALL]
    _, choices = content(write(tmp_path / "r.csv", f"{SMALL},Default,2{log}"))
    assert list(choices.values()) == [KernelChoice(2, "Default")]


@pytest.mark.parametrize("read", [files.read_untuned, files.read_results])
def test_a_newer_format_asks_for_an_upgrade(tmp_path, read):
    path = write(tmp_path / "new.csv", "Validator,PINLANE_FORMAT,2", "a line of the future")
    with pytest.raises(PinlaneError, match=r"line 1: PINLANE_FORMAT is '2'.*Upgrade pinlane"):
        read(path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("op,params,kernel,time", "'op' is not an operator"),
        ("GemmTunableOp_float_NN,nn_5_3,Default,1", "not a list of sizes"),
        ("GemmTunableOp_float_NN,nn_5_0_4_ld_5_4_5,Default,1", "not a list of sizes"),
        ("GemmTunableOp_float_NN,nn_5_3_4_B_2_ld_5_4_5,Default,1", "not a list of sizes"),
        ("GemmTunableOp_float_TN,nn_5_3_4_ld_5_4_5,Default,1", "disagree"),
        (f"{SMALL},Default,fast", "'fast' is not a time"),
        (f"{SMALL},Default,-1", "'-1' is not a time"),
        (f"{SMALL},Default,nan", "'nan' is not a time"),
        (f"{SMALL},,1", "expected 'operator,sizes,kernel,time'"),
        (f"{SMALL},Default,1{SMALL},Default,1", "expected 'operator,sizes,kernel,time'"),
        ("Validator,PT_VERSION", "expected 'Validator,KEY,value'"),
        ("PK\x03\x04\x00", "expected"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    path = write(tmp_path / "r.csv", f"{SMALL},Default,1", "", line)
    with pytest.raises(PinlaneError, match=f"r.csv, line 3: .*{re.escape(cause)}"):
        files.read_results(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PinlaneError, match=r"Cannot read .*absent.csv: No such file"):
        files.read_untuned(tmp_path / "absent.csv")


def test_a_write_that_runs_out_of_room_leaves_the_file_as_it_was(tmp_path):
    path = write(tmp_path / "untuned.csv", SMALL)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 10, limits[1]))
    try:
        with pytest.raises(PinlaneError, match="is full"):
            files.append(path, [SMALL])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == before
