import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import pinlane
from pinlane.cli.bench.measure import digest, time_batches
from pinlane.cli.bench.race import Heat, Result, recommend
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


def test_the_built_in_data_set_needs_no_compiler_pillow_or_scikit_learn():
    hide = "import sys; sys.modules.update(PIL=None, sklearn=None, benchmarks=None)"
    program = f"{hide}; from pinlane.cli.main import main; main()"
    command = [sys.executable, "-c", program, "bench", *QUICK, "--workers", "0", "--workers", "2"]
    output = subprocess.check_output(command, text=True, env={**os.environ, "PATH": ""})
    assert output.count("equal") == 2
    assert ("Stock could not pin" in output) != torch.accelerator.is_available()
    assert "Recommended: num_workers=" in output


@pytest.mark.parametrize(
    "arguments",
    [["mine:Noisy"], ["mine:ready"], ["mine:Stream"], ["mine:ragged", "--collate", "mine:pad"]],
    ids=" ".join,
)
def test_a_users_data_set_is_compared_and_timed(arguments):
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
    assert report("photos")["heats"][0]["equal"] is True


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
    assert "differ from stock's with num_workers in [0]" in result.output


def test_a_data_set_that_never_repeats_is_not_blamed_on_the_loader():
    assert report("mine:Unseeded")["heats"][0]["equal"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "neither a folder nor"),
        (["."], "holds no images"),
        (["absent:data"], "No module named 'absent'"),
        (["mine:absent"], "has no attribute 'absent'"),
        (["mine:number"], "not a data set"),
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
    heats = [Heat(n, Result(1, 1, True), Result(s, 1, True), True) for n, s in speeds.items()]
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
