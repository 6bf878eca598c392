"""Fused transforms and the cache on a Ray node give a local worker's batches."""

import subprocess
import sys

import pytest

from benchmarks.ray.isolation import ISOLATED
from tests.support import ROOT

pytestmark = [pytest.mark.vision, pytest.mark.timeout(1500)]

PROGRAM = """
import sys, pinlane
from torchvision.datasets import ImageFolder
from benchmarks.ray.cluster import add_node, cluster
from tests.vision.support import assert_same, recipes

dataset = ImageFolder(sys.argv[1], recipes(64)["v1"])
local = pinlane.DataLoader(dataset, 4, True, num_workers=1, seed=0)
expected = [list(local), list(local)]
options = {"worker_method": "ray", "fuse_transforms": True, "cache": "8MiB", "seed": 0}
remote = pinlane.DataLoader(dataset, 4, True, num_workers=1, persistent_workers=True, **options)
with cluster() as nodes, remote:
    add_node(nodes, 1)
    assert_same([list(remote), list(remote)], expected)
    stats = remote.stats()
assert (stats.cache_misses, stats.cache_hits) == (16, 16), stats
assert "RandomResizedCrop" in stats.fused and "as written" not in stats.fused, stats
"""


def test_batches_are_those_of_a_local_worker(image_folder):
    command = [*ISOLATED, sys.executable, "-c", PROGRAM, image_folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-8000:]
