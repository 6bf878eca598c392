"""The manual's recipes for images, as they are printed there, on a small folder."""

import pytest

from tests.support import example_with, run_python

pytestmark = pytest.mark.vision


def test_the_recipes_for_images_and_albumentations(image_folder):
    fused = example_with("images.md", "datasets.ImageFolder")
    fused = fused.replace('"32GiB"', '"32MiB"').replace("num_workers=8", "num_workers=2")
    checks = """
first, second = (next(iter(loader)) for _ in range(2))
assert first.shape == (16, 3, 224, 224)
assert not {image.numpy().tobytes() for image in first} & {i.numpy().tobytes() for i in second}
"""
    seeded = example_with("seeds.md", "import albumentations")
    code = (
        f"{fused}\nassert loader.stats().cache_hits == 16\n{seeded}\ntorch.manual_seed(0){checks}"
    )
    code = code.replace("data/train", str(image_folder))
    printed = run_python(code, env={"NO_ALBUMENTATIONS_UPDATE": "1"}, timeout=280).stdout
    assert f"# {printed.strip()}" in fused
