"""The datasets that `pinlane bench` can load: built in, a folder of images, or the user's own."""

import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from pinlane.cli.bench.folders import FolderCounts, find_images
from pinlane.errors import PinlaneError

SIDE = 224


class Images(Dataset[tuple[torch.Tensor, int]]):
    """Decoded 3x224x224 uint8 images, turned to float32 one at a time, with a label."""

    def __init__(self, length: int = 2**20) -> None:
        self.length = length
        pixels = np.random.default_rng(0).integers(256, size=(256, 3, SIDE, SIDE), dtype=np.uint8)
        self.pixels = torch.from_numpy(pixels)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pixels[index % len(self.pixels)].float(), index


class Photos(Dataset[tuple[torch.Tensor, int]]):
    """Image files (paths, or their bytes), decoded, cropped to 224x224 and turned to float32.

    A `transform` of the RGB image takes the place of the last two steps.
    """

    def __init__(self, files: Sequence[Path | bytes], length: int, transform: Any = None) -> None:
        self.transform = transform
        self.files = files
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        for attempt in range(len(self.files)):  # an unreadable file gives way to the next
            try:
                file = self.files[(index + attempt) % len(self.files)]
                return _decode(file, index, self.transform), index
            except Exception as error:  # Pillow's decoders raise errors of many kinds
                problem = error
        raise PinlaneError(f"None of the images can be read any more: {problem}")


def _decode(file: Path | bytes, index: int, transform: Any) -> Any:
    """The transformed image, or else a crop whose position depends on the index."""
    from PIL import Image, ImageOps

    if isinstance(file, Path) and not file.is_file():  # opening a named pipe would block
        raise FileNotFoundError(file)
    with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as opened:
        if transform is not None:
            return transform(opened.convert("RGB"))
        image = opened if min(opened.size) >= SIDE else ImageOps.fit(opened, (SIDE, SIDE))
        left, top = (index * 37 % (side - SIDE + 1) for side in image.size)
        crop = image.crop((left, top, left + SIDE, top + SIDE)).convert("RGB")
    return torch.from_numpy(np.asarray(crop).transpose(2, 0, 1).astype(np.float32, order="C"))


def resolve(reference: str) -> Any:
    """The object that `module:name` names, looking in the current folder first."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise PinlaneError(
            f"Cannot load {reference!r}: {error}. Write it as module:name, for a module that "
            "can be imported from this folder."
        ) from error


def open_dataset(source: str | None) -> tuple[Any, FolderCounts | None]:
    """The dataset for the command's argument and, for a folder, what was found in it."""
    if source is None:
        return Images(), None
    if os.path.isdir(source):
        files, counts = find_images(Path(source))
        # A small folder is repeated, so that the timing is of loading and not of starting epochs.
        return Photos(files, max(len(files), 2**16)), counts
    return _users_dataset(source), None


def _users_dataset(source: str) -> Any:
    """The dataset that `module:name` names or makes."""
    if ":" not in source:
        raise PinlaneError(f"{source!r} is neither a folder nor of the form module:dataset.")
    dataset = resolve(source)
    if isinstance(dataset, type) or (callable(dataset) and not isinstance(dataset, Dataset)):
        try:
            dataset = dataset()
        except TypeError as error:
            raise PinlaneError(
                f"Calling {source} failed: {error}. Name a dataset, or a function that makes "
                "one without arguments."
            ) from error
    if isinstance(dataset, IterableDataset):
        return dataset
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise PinlaneError(
            f"{source} is a {type(dataset).__name__}, not a dataset: it needs __getitem__ and "
            "__len__, or to be an IterableDataset."
        )
    if len(dataset) == 0:
        raise PinlaneError(f"{source} is empty. Pass a dataset that has samples.")
    return dataset
