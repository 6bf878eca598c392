import re

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import pinlane
from examples import demo

SHORT = ["--steps", "12", "--batch-size", "4"]


@pytest.fixture(autouse=True)
def _keep_thread_count():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_both_loaders_train_to_the_same_losses():
    result = CliRunner().invoke(demo.main, SHORT, catch_exceptions=False)
    losses = re.findall(r"loss, step \d+\D+([\d.]+)\D+([\d.]+)", result.output)
    assert result.exit_code == 0
    assert len(set(losses)) == 10
    assert all(stock == ours for stock, ours in losses)
    assert "waiting for data" in result.output
    assert "with cache='256MiB'" in result.output


def test_other_batches_fail_the_demo(monkeypatch):
    def reseeded(dataset, pin_memory, **options):
        return torch.utils.data.DataLoader(dataset, generator=torch.Generator(), **options)

    monkeypatch.setattr(pinlane, "DataLoader", reseeded)
    result = CliRunner().invoke(demo.main, SHORT)
    assert result.exit_code == 1
    assert "losses differ" in result.output


def test_sub_folders_are_the_classes(tmp_path):
    for name in ("cats/a.png", "cats/b.JPG", "dogs/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (30, 50)).save(tmp_path / name)
    crops = demo.Crops(tmp_path, 1)
    assert crops.labels.tolist() == [0, 0, 1]
    assert crops[0][0].shape == (3, 224, 224)


def test_a_folder_without_photographs_is_refused(tmp_path):
    result = CliRunner().invoke(demo.main, [str(tmp_path)])
    assert result.exit_code == 2
    assert "needs two photographs" in result.output
