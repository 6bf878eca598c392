"""Images, and datasets that a spawned worker can import."""

import numpy as np
import torch
from PIL import Image

import pinlane


def noise(seed, mode="RGB", size=(260, 200)):
    """By default it is large enough to be mapped, not copied."""
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 4), dtype=np.uint8)
    image = Image.fromarray(pixels)
    return image if mode == "RGBA" else image.convert("RGB").convert(mode)


def write_jpegs(folder, count):
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        noise(number).save(path)
    return paths


class Photos:
    """A dataset as people write it, with a random crop and an edit in place."""

    def __init__(self, paths, random=True):
        self.paths = paths
        self.random = random

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        image.putpixel((20, 20), tuple(255 - value for value in image.getpixel((20, 20))))
        left = int(torch.randint(16, ())) if self.random else 0
        return np.array(image.crop((left, 0, left + 32, 32)))


@pinlane.cached
def load_array(path):
    return np.load(path)


def counts(loader):
    stats = pinlane.loader_stats(loader)
    return stats.cache_hits, stats.cache_misses
