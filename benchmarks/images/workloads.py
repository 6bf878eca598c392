"""The recipes, and the files that they read, which are all distinct and stay in the page cache."""

import dataclasses
import importlib.util
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.pipelines import workloads as pipelines
from benchmarks.pipelines.files import CLASSES
from benchmarks.pipelines.workloads import MEAN, SIDE, STD, Pipeline

STARTING_BATCHES = 6  # of files outside the timed epochs; enough to make every buffer


@dataclasses.dataclass(frozen=True)
class Files:
    """A folder of images. Decoded, those of an epoch take 400 MB to 1.5 GB."""

    name: str
    suffix: str
    sizes: tuple[tuple[int, int], ...]
    batch_size: int
    batches: int
    """In an epoch."""

    @property
    def count(self) -> int:
        return self.batch_size * (STARTING_BATCHES + self.batches)

    def tiny(self) -> "Files":
        return dataclasses.replace(self, batch_size=2, batches=4)

    def decoded_bytes(self, batches: int) -> int:
        """About what so many batches take in the cache, at four bytes a pixel."""
        return int(4 * np.prod(self.sizes, axis=1).mean()) * self.batch_size * batches

    def write(self, root: Path) -> None:
        """Each is another window on a mosaic of the two photographs that come with scikit-learn."""
        from PIL import Image

        source = Path(importlib.util.find_spec("sklearn").origin).parent / "datasets" / "images"
        photos = []
        for path in sorted(source.glob("*.jpg")):
            with Image.open(path) as photo:
                photos.append(np.array(photo))
        row = np.hstack([*photos, *(photo[:, ::-1] for photo in photos)])
        mosaic = np.vstack([row, row[::-1, ::-1], np.roll(row, 333, 1), row[::-1]])
        # No two windows begin in the same place, nor in places that show the same.
        corners = np.random.default_rng(0).permutation(400 * 600)

        def save(number: int) -> None:
            width, height = self.sizes[number % len(self.sizes)]
            top, left = divmod(int(corners[number]), 600)
            folder = root / self.name / "images" / f"class{number % CLASSES}"
            folder.mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(mosaic[top : top + height, left : left + width])
            image.save(folder / f"{number}.{self.suffix}", quality=90, compress_level=1)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(save, range(self.count)))


JPEGS = Files("jpegs", "jpg", ((500, 375), (375, 500), (500, 333), (500, 400), (512, 384)), 64, 16)
PHOTOS = Files("photos", "jpg", ((1600, 1200),), 16, 12)
PNGS = Files("pngs", "png", ((512, 512),), 16, 24)


def validation(root: Path) -> Pipeline:
    """torchvision's ImageNet recipe for validation."""
    from torchvision import datasets, transforms

    steps = [transforms.Resize(256), transforms.CenterCrop(SIDE), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])
    return Pipeline(datasets.ImageFolder(root / "images", transform), 64)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A pipeline on some files, and its targets as multiples of torch's speed."""

    title: str
    make: Callable[[Path], Pipeline]
    files: Files
    fused: float | None = None
    warm: float | None = None


RECIPES = {
    "training": Recipe("ImageNet training, JPEGs of 500x375", pipelines.imagefolder, JPEGS, 2.5, 7),
    "validation": Recipe("ImageNet validation, the same files", validation, JPEGS, 1.8, 5),
    "photos": Recipe("Training on JPEGs of 1600x1200", pipelines.imagefolder, PHOTOS, 1.2, 8),
    "pngs": Recipe("Training on PNGs of 512x512", pipelines.imagefolder, PNGS, 1.2, 8),
    "randaugment": Recipe("timm's RandAugment", pipelines.randaugment, JPEGS),
    "cutmix": Recipe("v2 transforms on tensors, with CutMix", pipelines.cutmix, JPEGS),
}
