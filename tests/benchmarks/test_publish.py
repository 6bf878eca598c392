"""A run's results reach the manual. The trials are faked, and everything after them is real."""

import collections
import re
import shutil
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from benchmarks import loader, memory, options, scale
from benchmarks.harness import Readings
from benchmarks.images import speeds as images
from benchmarks.images.workloads import Files
from benchmarks.pipelines import speeds
from benchmarks.publish import pages
from benchmarks.publish.results import Results
from benchmarks.waiting import shares
from tests.support import ROOT

PARTS = {
    "pipelines": speeds,
    "images": images,
    "waiting": shares,
    "options": options,
    "loader": loader,
    "memory": memory,
    "scale": scale,
}
FIGURES = (
    *("batches_per_s", "cpu_ms", "locked_mib", "resident_mib", "batch_mib", "batch_ms", "share"),
    *("first_batch_ms", "epoch_ms", "seconds", "cpu_bound", "asked_mib", "calls_per_1000"),
    *("replace_us", "mean_replace_us", "gb_per_s", "copy_gb_per_s", "us", "torch_us"),
    *("images_per_s", "first_images_per_s", "start_s"),
)
VALUES = collections.defaultdict(
    lambda: 10.0,
    {
        "hdf5/pinlane": 40.0,
        "hdf5/limit": 50.0,
        "hdf5/grain-processes": 20.0,
        "remote/pinlane-options": 0.5,
        "training/fused": 20.0,
        "training/both": 80.0,
        "remote/torch": 0.03,
        "remote/grain-threads": 0.7,
        "remote/grain-processes": 0.8,
        "tokens/pinlane": 110.0,
        "tokens/nodes": 100.0,
    },
)


def fake_in_turns(trials, *arguments, **keywords):
    return Readings(
        {name: [{**dict.fromkeys(FIGURES, VALUES[name]), "fingerprint": 1}] for name in trials}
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
        for part, module in PARTS.items():
            patch.setattr(module, "in_turns", fake_in_turns)
            printed = CliRunner().invoke(module.main, ["--json", "-"], catch_exceptions=False)
            (path / f"{part}.json").write_text(printed.stdout)
    return path


def rewrite(page, folder):
    results = {path.stem: Results(path) for path in folder.glob("*.json")}
    return pages.rewritten((ROOT / page).read_text(), results)


def test_the_readme_gets_ratios_over_the_best_setup_of_each_peer(folder):
    text = rewrite("README.md", folder)
    assert "| h5py, rows of 64 KiB | 4.0x | 2.0x | 0.80 |" in text
    assert "| Remote reads of 30 ms | 0.03 | 0.80 | 0.50 | `concurrency=32` |" in text
    assert "| Over the fastest peer | 1.0x | 1.1x | 1.0x | 1.0x |" in text
    assert text.index("Real pipelines") < text.index("Waiting") < text.index("Transport-bound")


def test_only_a_figure_that_misses_its_target_is_bold(folder):
    text = rewrite("docs/benchmarks.md", folder)
    assert "| hdf5 | 40 | 10 | 4.00 | 50 | **0.80** | 10 | 20 | - |" in text
    assert "| remote | `concurrency=32` | **0.50** | 0.92 |" in text
    assert "500x375 | 10 | **2.0x** | 8.0x | 4.00 |" in text
    assert "| tokens | 110 | 10 | 11.0 | 10 |" in text
    assert "| **1.1** | 1.3 |" in text


@pytest.mark.parametrize("page", pages.PAGES)
def test_nothing_changes_but_the_tables_of_parts_that_ran(folder, page):
    before = (ROOT / page).read_text()
    assert pages.MARKED.sub("", rewrite(page, folder)) == pages.MARKED.sub("", before)
    assert pages.rewritten(before, {}) == before
    assert {part for _, part, *_ in pages.MARKED.findall(before)} <= PARTS.keys()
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
    assert {"hdf5", "remote", "tokens"} <= set(labels)
    result = CliRunner().invoke(pages.main, ["--results", folder / "docs", "--root", folder])
    assert "Run `make bench` first" in result.output
