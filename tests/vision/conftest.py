import itertools

import numpy as np
import pytest


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory):
    """Two classes of eight JPEGs, in sizes that differ."""
    from PIL import Image

    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for number in range(16):
        path = folder / f"class{number % 2}" / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(random.integers(256, size=(80 + number, 96, 3), dtype=np.uint8)).save(path)
    return folder


@pytest.fixture
def fusing_may_end(monkeypatch):
    """Let a test turn fusing off without harm to the others. The next sample is checked."""
    from pinlane.vision import pipeline, report, scope

    scope.load_kernel()
    monkeypatch.setattr(report, "_switch", bytearray(1))
    monkeypatch.setattr(report, "_has_warned", False)
    monkeypatch.setattr(pipeline, "_images", itertools.count())
    monkeypatch.setattr(pipeline, "_tensors", itertools.count())


@pytest.fixture
def wrong_kernel(monkeypatch, fusing_may_end):
    """A kernel that has passed its proof, and then uses the other filter."""
    from pinlane.vision import kernel

    render = kernel.render

    def wrong(source, x, y, resample, *rest):
        render(source, x, y, 5 - resample, *rest)

    monkeypatch.setattr(kernel, "render", wrong)
