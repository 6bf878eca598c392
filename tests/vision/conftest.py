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
