import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import pinlane
from pinlane.cli.bench import folders, race
from pinlane.cli.bench.measure import digest, time_batches
from pinlane.cli.bench.race import Comparison, MedianSpeed, recommend, search
from pinlane.cli.main import main

QUICK = ["--seconds", "0", "--rounds", "1", "--batch-size", "2"]
DATASETS = """
import os
import torch

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return {"x": torch.rand(3), "name": str(index)}

class Unseeded(Noisy):
    def __getitem__(self, index):
        return torch.tensor(list(os.urandom(8)))

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.rand(5, 2))

class Dry(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(())

def ragged():
    return [torch.ones(length) for length in range(1, 9)]

def pad(samples):
    return torch.nn.utils.rnn.pad_sequence(samples)

def needs_root(root):
    return Noisy()

ready, nothing, number = Noisy(), [], 3
"""


@pytest.fixture(autouse=True)
def _in_a_users_folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(DATASETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("mine", None)


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *QUICK, *arguments], catch_exceptions=False)


def report(*arguments):
    result = bench("--json", "--workers", "1", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.full
def test_the_built_in_dataset_needs_no_compiler_pillow_or_scikit_learn():
    hide = "import sys; sys.modules.update(PIL=None, sklearn=None, benchmarks=None)"
    program = f"{hide}; from pinlane.cli.main import main; main()"
    command = [sys.executable, "-c", program, "bench", *QUICK, "--workers", "0", "--workers", "2"]
    output = subprocess.check_output(command, text=True, env={**os.environ, "PATH": ""})
    assert output.count("equal") == 2
    assert ("torch's loader could not pin" in output) != torch.accelerator.is_available()
    assert "Recommended: num_workers=" in output


@pytest.mark.parametrize(
    "arguments",
    [["mine:Noisy"], ["mine:ready"], ["mine:Stream"], ["mine:ragged", "--collate", "mine:pad"]],
    ids=" ".join,
)
def test_a_users_dataset_is_compared_and_timed(arguments):
    found = report(*arguments)
    (heat,) = found["heats"]
    assert heat["equal"] is True
    assert min(heat["stock"]["batches_per_s"], heat["pinlane"]["batches_per_s"]) > 0
    assert found["pinlane_pinned"]
    assert found["stock_pinned"] == torch.accelerator.is_available()
    assert found["recommended_num_workers"] == 1


def test_a_folder_may_mix_sizes_and_modes(tmp_path):
    (tmp_path / "photos/deep").mkdir(parents=True)
    Image.effect_noise((300, 240), 50).convert("RGB").save("photos/a.JPG")
    Image.effect_noise((20, 400), 50).save("photos/deep/b.png")
    (tmp_path / "photos/notes.txt").write_text("not an image")
    found = report("photos")
    assert found["heats"][0]["equal"] is True
    assert [(row["name"], row["equal"]) for row in found["image_options"]["options"]] == [
        ("cache", True)
    ]


def test_a_broken_image_is_named(tmp_path):
    (tmp_path / "broken.jpg").write_text("not an image")
    result = bench(".", "--workers", "0")
    assert result.exit_code == 1
    assert "Cannot read broken.jpg" in result.output


def test_wrong_batches_fail_the_command(monkeypatch):
    class Wrong(pinlane.DataLoader):
        def __iter__(self):
            return ({**batch, "x": batch["x"] + 1e-6} for batch in super().__iter__())

    monkeypatch.setattr(pinlane, "DataLoader", Wrong)
    result = bench("mine:Noisy", "--workers", "0")
    assert result.exit_code == 1
    assert "differ from torch's with num_workers in [0]" in result.output


def test_a_dataset_that_never_repeats_is_not_blamed_on_the_loader():
    assert report("mine:Unseeded")["heats"][0]["equal"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "neither a folder nor"),
        (["."], "holds no images"),
        (["absent:data"], "No module named 'absent'"),
        (["mine:absent"], "has no attribute 'absent'"),
        (["mine:number"], "not a dataset"),
        (["mine:nothing"], "is empty"),
        (["mine:Dry"], "gave no batch"),
        (["mine:needs_root"], "without arguments"),
        (["mine:ragged"], "--collate"),
        (["mine:Noisy", "--collate", "mine:number"], "needs a function"),
    ],
)
def test_bad_input_gets_a_clear_error(arguments, message):
    result = bench("--workers", "0", *arguments)
    assert result.exit_code == 1
    assert message in result.output


def test_the_fewest_workers_near_the_best_speed_are_recommended():
    speeds = {0: 10, 1: 60, 2: 97, 4: 100, 8: 80}
    heats = [
        Comparison(n, MedianSpeed(1, 1, True), MedianSpeed(s, 1, True), True)
        for n, s in speeds.items()
    ]
    assert recommend(heats) == 2


def test_a_timing_ends_on_a_whole_turn_of_the_workers():
    batches = iter(range(10**9))
    speed = time_batches(batches, 0.01, workers=7)
    assert speed.consumed == next(batches)
    assert speed.consumed % 7 == 0


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def test_a_digest_tells_apart_every_kind_of_difference():
    def batches():
        ones, ring = torch.ones(2, 3), []
        ring.append(ring)
        tensors = [ones, ones * 2, ones.reshape(3, 2), ones.bfloat16(), ones.view(torch.int32)]
        others = [ones.to_sparse(), (ones * 2).to_sparse(), ones[:0], ones[0, 0], ones.numpy()]
        nests = [[1, 2], (1, 2), [[1], 2], [[1, 2]], {"a": 1}, {"b": 1}, {1}, {2}, ring]
        pictures = [Image.new("L", (2, 2), shade) for shade in (0, 1)]
        return [*tensors, *others, *nests, *pictures, Slotted(ones), Slotted(ones * 2)]

    digests = [digest(batch) for batch in batches()]
    assert len(set(digests)) == len(digests)
    assert digests == [digest(batch) for batch in batches()]


def with_speeds(speed):
    return lambda workers: Comparison(
        workers, MedianSpeed(1, 1, True), MedianSpeed(speed(workers), 1, True), True
    )


@pytest.mark.parametrize(
    ("useful", "cores", "tried", "best"),
    [
        (2, 2, [0, 1, 2, 4], 2),
        (8, 2, [0, 1, 2, 4, 8, 16], 8),
        (4, 1, [0, 1, 2, 4, 8], 4),
        (2, 6, [0, 1, 2, 4, 6], 2),
        (99, 6, [0, 1, 2, 4, 6, 12, 24, 32], 32),
    ],
)
def test_more_workers_than_cores_are_tried_while_the_speed_rises(useful, cores, tried, best):
    found = search(with_speeds(lambda workers: min(workers, useful) or 0.9), cores)
    assert ([each.num_workers for each in found], recommend(found)) == (tried, best)


@pytest.mark.parametrize(
    ("speed", "advice"),
    [
        (lambda n: n or 1, "more than 2 workers"),
        (lambda n: 1 / (n + 1), "blocks the training step"),
    ],
)
def test_a_recommendation_at_either_end_has_its_caveat(speed, advice, monkeypatch):
    monkeypatch.setattr(race.Race, "compare", lambda _, workers, step: with_speeds(speed)(workers))
    assert advice in bench("mine:Noisy", "--workers=0", "--workers=1", "--workers=2").output


@pytest.fixture
def messy():
    """A folder with four readable images and five files that only look like images."""
    good = ["data/cat/a.jpg", "data/odd.png/\udcff b.PNG", "elsewhere/dog/c.ppm"]
    for name in [*good, "data/.cache/thumb.jpg", "data/cat/.hidden.jpg"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((300, 240), 50).convert("RGB").save(name)
    Path("data/cat/cut.jpg").write_bytes(Path(good[0]).read_bytes()[:9000])
    Path("data/cat/\udcfe.jpg").write_text("<html>")
    Path("data/cat/empty.png").touch()
    os.mkfifo("data/cat/pipe.jpg")
    links = {"dog": "../elsewhere/dog", "cat/up": "..", "same.jpg": "cat/a.jpg", "gone.jpg": "x"}
    for name, target in links.items():
        Path("data", name).symlink_to(target)


def test_a_messy_folder_is_read_and_counted(messy):
    Path("data/bird").symlink_to("unmounted")
    result = bench("data", "--workers", "0")
    assert result.exit_code == 0
    assert "Found 4 images. Skipped 5 unreadable files. Folders that" in result.output
    assert "could not be listed: 1. Cannot read data/cat/cut" in result.output


def test_a_large_folder_skips_the_unreadable_files_that_were_not_checked(messy, monkeypatch):
    monkeypatch.setattr(folders, "MOST_CHECKED", 1)
    found = report("data")
    assert (found["folder"]["checked"], found["heats"][0]["equal"]) == (1, True)
