"""Train one small classifier twice on crops of photographs: with torch's loader, then pinlane's.

Then do so again with a dataset that decodes a file for every sample, and with pinlane's cache.

    python examples/demo.py [FOLDER]

The photographs in FOLDER are labelled by sub-folder, or each by itself if there are none. Without
FOLDER they are the two that scikit-learn ships.
"""

import dataclasses
import functools
import importlib.util
import time
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image, ImageOps
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import nn

import pinlane
import pinlane.vision

CROP = 224
SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}


@functools.lru_cache(maxsize=256)
def decode(path: Path) -> torch.Tensor:
    with Image.open(path) as photo:
        pixels = np.array(ImageOps.fit(photo.convert("RGB"), (480, 320)))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous()


class Crops(torch.utils.data.Dataset):
    """Random crops of random photographs, so equal losses need equal seeds in every worker."""

    def __init__(self, folder: Path, length: int) -> None:
        found = folder.rglob("[!.]*")
        self.paths = sorted(p for p in found if p.suffix.lower() in SUFFIXES and p.is_file())
        names = [path.relative_to(folder).parts[0] for path in self.paths]
        self.classes, self.labels = np.unique(names, return_inverse=True)
        self.length = length
        if len(self.classes) < 2:
            raise click.UsageError(f"{folder} needs two photographs, or two sub-folders of them.")

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        choice = int(torch.randint(len(self.paths), ()))
        photo = decode(self.paths[choice])
        top, left = (int(torch.randint(side - CROP + 1, ())) for side in photo.shape[1:])
        crop = photo[:, top : top + CROP, left : left + CROP]
        return crop.float().div_(255), int(self.labels[choice])


class DecodedCrops(Crops):
    """Opens a file for each sample, as a dataset that is too large for memory does."""

    transform = None

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        choice = index % len(self.paths)
        with Image.open(self.paths[choice]) as photo:
            return (self.transform or random_crop)(photo.convert("RGB")), int(self.labels[choice])


def random_crop(photo: Image.Image) -> torch.Tensor:
    left, top = (int(torch.randint(max(side - CROP, 0) + 1, ())) for side in photo.size)
    pixels = np.asarray(photo.crop((left, top, left + CROP, top + CROP)))
    return torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32, order="C")).div_(255)


def torchvision_recipe() -> object | None:
    """None unless it can be fused here."""
    if not (importlib.util.find_spec("torchvision") and importlib.util.find_spec("numba")):
        return None
    from torchvision import transforms

    steps = [transforms.RandomResizedCrop(CROP), transforms.RandomHorizontalFlip()]
    return transforms.Compose([*steps, transforms.ToTensor()])


@dataclasses.dataclass(frozen=True)
class Run:
    losses: list[float]
    waiting_s: float
    total_s: float
    pinned: bool


def train(name: str, loader: torch.utils.data.DataLoader) -> Run:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.AvgPool2d(1, stride=8),
        nn.Conv2d(3, 16, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(loader.dataset.classes)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    waiting = 0.0
    began = asked = time.perf_counter()
    for crops, labels in track(loader, f"{name:<8}", auto_refresh=False):
        waiting += time.perf_counter() - asked
        loss = nn.functional.cross_entropy(model(crops), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        asked = time.perf_counter()
    return Run(losses, waiting, asked - began, pinlane.is_pinned(crops))


def show(theirs: Run, ours: Run) -> None:
    table = Table("", "torch", "pinlane")
    for step in sorted(set(np.linspace(0, len(theirs.losses) - 1, 5, dtype=int))):
        table.add_row(f"loss, step {step + 1}", *(f"{r.losses[step]:.8f}" for r in (theirs, ours)))
    table.add_section()
    table.add_row("waiting for data", *(f"{run.waiting_s:.2f} s" for run in (theirs, ours)))
    table.add_row("whole run", *(f"{run.total_s:.2f} s" for run in (theirs, ours)))
    table.add_row("batches pinned", *("yes" if run.pinned else "no" for run in (theirs, ours)))
    Console().print(table)


def sample_photographs() -> Path:
    sklearn = importlib.util.find_spec("sklearn")
    if sklearn is None:
        raise click.UsageError("Name a FOLDER of photographs, or pip install scikit-learn.")
    return Path(sklearn.origin).parent / "datasets" / "images"


@click.command(help=__doc__)
@click.argument("folder", required=False, type=click.Path(True, file_okay=False, path_type=Path))
@click.option("--steps", type=click.IntRange(min=1), default=100, show_default=True)
@click.option("--batch-size", type=click.IntRange(min=1), default=64, show_default=True)
def main(folder: Path | None, steps: int, batch_size: int) -> None:
    crops = Crops(folder or sample_photographs(), steps * batch_size)
    click.echo(f"{len(crops.paths)} photographs in {len(crops.classes)} classes")
    torch.set_num_threads(1)  # the model is tiny; leave the cores to the workers
    compare(crops, batch_size)

    photos = DecodedCrops(folder or sample_photographs(), max(steps // 2, 1) * batch_size)
    photos.transform = torchvision_recipe()
    extra = {"cache": "256MiB"} | ({"fuse_transforms": True} if photos.transform else {})
    click.echo(f"\nDecoding every sample, with {', '.join(f'{k}={v!r}' for k, v in extra.items())}")
    if photos.transform:
        pinlane.vision.fuse(photos.transform)  # the first use compiles the kernel
    compare(photos, batch_size, **extra)
    if not photos.transform:
        click.echo("`make demo-vision` installs torchvision, and shows fuse_transforms=True too.")


def compare(crops: Crops, batch_size: int, **extra: object) -> None:
    options = {"batch_size": batch_size, "shuffle": True, "num_workers": 2}
    can_pin = torch.accelerator.is_available()  # torch pins only where it finds a GPU
    theirs = train("torch", torch.utils.data.DataLoader(crops, pin_memory=can_pin, **options))
    ours = train("pinlane", pinlane.DataLoader(crops, pin_memory=True, **options, **extra))
    show(theirs, ours)
    if theirs.losses != ours.losses:
        raise click.ClickException("The losses differ. That is a bug in pinlane: please report it.")
    click.echo(f"All {len(ours.losses)} losses are equal, bit for bit.")


if __name__ == "__main__":
    main()
