"""What `cache=` and `fuse_transforms=` gain on a folder of images."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import pinlane
from pinlane.cli.bench.data import SIDE, Photos
from pinlane.cli.bench.race import Race
from pinlane.system import installed, limits
from pinlane.system.sizes import GIB, MIB

MOST_FILES = 512


def _recipe() -> Any:
    """torchvision's ImageNet recipe, or None if it could not be fused here."""
    if not (installed.has("torchvision") and installed.has("numba")):
        return None
    try:
        from torchvision import transforms
    except (ImportError, RuntimeError):  # it was built for another torch
        return None
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(SIDE),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )


def _files_that_fit(files: Sequence[Any], nbytes: int) -> list[Path]:
    """Files from all over the folder whose pixels take no more than this, but at least one."""
    from PIL import Image

    chosen: list[Path] = []
    for path in files[:: len(files) // MOST_FILES + 1]:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            if path.is_file():  # opening a named pipe would block
                with Image.open(path) as image:
                    image.load()
                nbytes -= 4 * image.width * image.height
                if chosen and nbytes < 0:
                    break
                chosen.append(path)
    return chosen


def compare_options(race: Race, workers: int, step: Callable[[str], None]) -> dict[str, Any]:
    """Race torch's loader against each option, on as many of the race's photographs as fit."""
    limit = max(min(GIB, limits.host_memory()[0] // 4), MIB)
    files = _files_that_fit(race.dataset.files, int(0.9 * limit)) or race.dataset.files[:1]
    recipe = _recipe()
    race = dataclasses.replace(race, dataset=Photos(files, len(race.dataset), recipe))
    choices: dict[str, dict[str, Any]] = {"cache": {"cache": limit}}
    if recipe is not None:
        fused = {"fuse_transforms": True}
        choices = {"fuse_transforms": fused, **choices, "both": fused | choices["cache"]}
    step("filling the cache")
    once = torch.utils.data.Subset(race.dataset, range(len(files)))
    with pinlane.DataLoader(once, 16, collate_fn=len, cache=limit) as filling:
        list(filling)
    stock, results = race.compare_options(choices, workers, step)
    return {
        "files": len(files),
        "num_workers": workers,
        "recipe": "crop" if recipe is None else "imagenet",
        "stock_batches_per_s": stock,
        "options": results,
    }
