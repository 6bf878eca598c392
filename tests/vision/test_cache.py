"""The cache under torchvision, timm and WebDataset, and the places that show the two options."""

import io
import json
import tarfile

import pytest
import torch
from click.testing import CliRunner

import pinlane
from pinlane.cli.main import main
from pinlane.loader.contents.savings import Savings, find_savings
from tests.support import assert_same

pytestmark = pytest.mark.vision


def recipe():
    from torchvision import transforms

    return transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])


def with_torchvision(folder, tmp_path):
    from torchvision.datasets import ImageFolder

    return ImageFolder(folder, recipe())


def with_timm(folder, tmp_path):
    from timm.data import create_dataset, create_transform

    return create_dataset("", str(folder), transform=create_transform(32, is_training=True))


def with_webdataset(folder, tmp_path):
    from webdataset import WebDataset

    with tarfile.open(shard := tmp_path / "shard.tar", "w") as archive:
        for path in sorted(folder.rglob("*.jpg")):
            member = tarfile.TarInfo(path.name)
            member.size = path.stat().st_size
            archive.addfile(member, io.BytesIO(path.read_bytes()))
    dataset = WebDataset([str(shard)], shardshuffle=False)
    return dataset.decode("pil").to_tuple("jpg").map_tuple(recipe())


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # timm and WebDataset leave files open
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("make", [with_torchvision, with_timm, with_webdataset])
def test_an_unchanged_dataset_is_cached(make, fused, image_folder, tmp_path):
    def epochs(loader):
        torch.manual_seed(0)
        return [list(loader), list(loader)]

    dataset = make(image_folder, tmp_path)
    assert find_savings(dataset, None) == Savings(fusing=True, caching=True)
    options = {"cache": "8MiB", "cache_dir": tmp_path, "fuse_transforms": fused}
    with pinlane.DataLoader(dataset, 4, num_workers=1, **options) as loader:
        assert_same(epochs(loader), epochs(torch.utils.data.DataLoader(dataset, 4, num_workers=1)))
        assert (loader.stats().cache_hits, loader.stats().cache_misses) == (16, 16)


def test_bench_tries_both_options_on_a_folder(image_folder):
    brief = ["--workers=1", "--batch-size=2", "--seconds=0", "--rounds=1", "--json"]
    result = CliRunner().invoke(main, ["bench", str(image_folder), *brief], catch_exceptions=False)
    rows = json.loads(result.stdout)["image_options"]["options"]
    assert {row["name"]: row["equal"] for row in rows} == dict.fromkeys(
        ("fuse_transforms", "cache", "both"), True
    )


def test_the_demo_fuses():
    from examples import demo

    threads = torch.get_num_threads()
    result = CliRunner().invoke(demo.main, ["--steps=2", "--batch-size=2"], catch_exceptions=False)
    torch.set_num_threads(threads)
    assert result.exit_code == 0
    assert "fuse_transforms=True" in result.output
