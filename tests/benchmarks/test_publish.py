"""A run's results reach the manual. The trials are faked, and everything after them is real."""

import collections
import json
import re
import shutil
from unittest import mock
from xml.etree import ElementTree

import click
import pytest
from click.testing import CliRunner

from benchmarks import __main__ as bench
from benchmarks import loader, memory, options, overhead
from benchmarks.harness import Readings
from benchmarks.images import speeds as images
from benchmarks.images.workloads import Files
from benchmarks.pipelines import speeds
from benchmarks.publish import pages, sentences
from benchmarks.publish.results import Results
from benchmarks.ray import speeds as ray
from benchmarks.waiting import shares
from tests.support import ROOT

PARTS = {
    "pipelines": speeds,
    "images": images,
    "waiting": shares,
    "options": options,
    "loader": loader,
    "memory": memory,
    "ray": ray,
    "overhead": overhead,
}
FIGURES = (
    *("batches_per_s", "cpu_ms", "locked_mib", "resident_mib", "batch_mib", "batch_ms", "share"),
    *("first_batch_ms", "epoch_ms", "seconds", "cpu_bound", "asked_mib", "calls_per_1000"),
    *("replace_us", "mean_replace_us", "gb_per_s", "copy_gb_per_s", "us", "torch_us"),
    *("images_per_s", "first_images_per_s", "start_s", "cache_mib", "calls"),
    *("host_ms", "thread_ms"),
)
VALUES = collections.defaultdict(
    lambda: 10.0,
    {
        "hdf5/limit": 50.0,
        "hdf5/grain-processes": 20.0,
        "remote/pinlane-options": 0.5,
        "training/fused": 20.0,
        "training/both": 80.0,
        "remote/torch": 0.03,
        "remote/grain-threads": 0.7,
        "remote/grain-processes": 0.8,
        "remote/torchdata-threads": 0.9,
        "remote/torchdata-processes": 0.6,
        "remote/spdl-threads": 0.6,
        "remote/spdl-processes": 0.6,
        "training/dali": 15.0,
        "tokens/pinlane": 110.0,
        "tokens/nodes": 100.0,
    },
)
UNEVEN = {"hdf5/pinlane": (36.0, 44.0), "single/pinlane-0": (8.0, 11.0)}


def fake_in_turns(trials, *arguments, **keywords):
    """Two rounds, which differ only for a few trials."""

    def rounds(name):
        values = UNEVEN.get(name, (VALUES[name],) * 2)
        return [{**dict.fromkeys(FIGURES, value), "fingerprint": 1} for value in values]

    return Readings({name: rounds(name) for name in trials})


def fake_cluster(readings, sides, *arguments):
    """Stands in for the trials on Ray, which is not started."""
    names = ("imagefolder", "1 node", "2 nodes", "4 nodes")
    readings.update(
        fake_in_turns([f"{name}/{side}" for name in names for side in [*sides, "limit"]])
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The results of every part."""
    path = tmp_path_factory.mktemp("results")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speeds, "is_installed", lambda module: True)
        patch.setattr(speeds.files, "write", lambda root: None)
        patch.setattr(images, "is_installed", lambda module: True)
        patch.setattr(Files, "write", lambda self, root: None)
        patch.setattr(overhead, "_export", lambda commit, folder: folder)
        patch.setattr(ray, "is_installed", lambda module: True)
        patch.setattr(ray, "is_isolated", lambda: True)
        patch.setattr(ray, "multiprocessing", mock.Mock())
        patch.setattr(ray, "forkserver", mock.Mock())
        patch.setattr(ray, "_images", fake_cluster)
        patch.setattr(ray, "_sleepers", fake_cluster)
        for part, module in PARTS.items():
            if module is not ray:
                patch.setattr(module, "in_turns", fake_in_turns)
            printed = CliRunner().invoke(module.main, ["--json", "-"], catch_exceptions=False)
            (path / f"{part}.json").write_text(
                json.dumps(json.loads(printed.stdout) | {"others": 0.01})
            )
    return path


def rewrite(page, folder):
    results = {path.stem: Results(path) for path in folder.glob("*.json")}
    return pages.rewritten((ROOT / page).read_text(), results)


def test_the_readme_gets_the_best_peer_and_each_figures_spread(folder):
    text = rewrite("README.md", folder)
    assert "500x375 | 1.0x±0% | 2.0x±0% | 8.0x±0% | 1.5x±0% DALI |" in text
    assert "| h5py, rows of 64 KiB | 4.0x±10% | 2.0x±10% Grain | 0.80±10% |" in text
    assert "| Remote reads of 30 ms | 0.03±0% | 0.90±0% torchdata | 0.50±0% |" in text
    assert text.index("Cached too") < text.index("The cache costs") < text.index("Remote reads")


def test_a_miss_is_bold_and_listed_with_its_cause(folder, monkeypatch, tmp_path):
    key = "pipelines, hdf5: batches/s over the limit"
    monkeypatch.setattr(sentences, "CAUSES", tmp_path / "causes.toml")
    sentences.CAUSES.write_text('"pipelines, hdf5: * the limit" = "A copy."\n"*hdf5*" = "Later."')
    text = rewrite("docs/benchmarks.md", folder)
    assert "| tokens | 11.0x±0% | **1.1x±0%** torchdata |" in text
    assert f"- {key} is 0.8±10%, not ≥0.95. A copy.\n" in text
    assert "- loader, tokens: batches/s over torchdata is 1.1±0%, not ≥2.\n" in text
    assert "is 0.95±16%, not ≥1, though 1 of 2 rounds met it.\n" in text
    assert "| imagefolder | 10±0% | 1.00±0% | 1.0x±0% | 10±0% | 10±0% |" in text
    assert "host receives 6,400±0% float images" in text
    assert "- pipelines, hdf5: batches/s over torch" not in text
    assert sentences.unexplained(Results(folder / "pipelines.json")) == []
    assert "loader, tokens: batches/s over torchdata" in sentences.unexplained(
        Results(folder / "loader.json")
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: found.update(others=0.2), "other programs used 20% of the cores"),
        (lambda found: found.pop("others"), "does not say how quiet"),
        (lambda found: found["readings"]["remote/torch"].pop(), "one round"),
    ],
)
def test_a_disturbed_or_single_round_is_refused(folder, tmp_path, change, message):
    found = json.loads((folder / "waiting.json").read_text())
    change(found)
    (tmp_path / "waiting.json").write_text(json.dumps(found))
    with pytest.raises(click.ClickException, match=message):
        rewrite("README.md", tmp_path)


@pytest.mark.parametrize("page", pages.PAGES)
def test_nothing_changes_but_the_tables_of_parts_that_ran(folder, page):
    before = (ROOT / page).read_text()
    assert pages.MARKED.sub("", rewrite(page, folder)) == pages.MARKED.sub("", before)
    assert pages.rewritten(before, {}) == before
    assert (
        {part for _, part, *_ in pages.MARKED.findall(before)} <= PARTS.keys() == set(bench.PARTS)
    )
    assert len(pages.MARKED.findall(before)) == len(re.findall("<!-- results", before)) > 0


@pytest.mark.full
def test_one_command_rewrites_the_pages_and_the_chart(folder):
    (folder / "docs").mkdir()
    for page in pages.PAGES:
        shutil.copy(ROOT / page, folder / page)
    result = CliRunner().invoke(pages.main, ["--results", folder, "--root", folder])
    assert result.exit_code == 0
    assert (folder / "README.md").read_text() == rewrite("README.md", folder)
    labels = ElementTree.parse(folder / pages.CHART).getroot().itertext()
    assert {"training", "remote", "tokens"} <= set(labels)
    some = folder / "some"
    some.mkdir()
    shutil.copy(folder / "pipelines.json", some)
    disturbed = json.loads((folder / "waiting.json").read_text()) | {"others": 0.2}
    (some / "waiting.json").write_text(json.dumps(disturbed))
    shutil.copy(ROOT / "README.md", folder / "README.md")
    result = CliRunner().invoke(pages.main, ["--results", some, "--root", folder])
    assert (result.exit_code, "Refused waiting" in result.output) == (1, True)
    (some / "waiting.json").unlink()
    assert (folder / "README.md").read_text() == rewrite("README.md", some)
    result = CliRunner().invoke(pages.main, ["--results", folder / "docs", "--root", folder])
    assert "Run `make bench` first" in result.output
