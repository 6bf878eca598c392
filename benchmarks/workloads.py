"""The datasets and collate functions that are measured. A sample depends only on its index."""

import dataclasses
import importlib.util
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate

from pinlane.cli.bench.data import Images, Photos

LENGTH = 10**12  # no timing reaches the end of an epoch
POOL = 256  # distinct samples that a dataset holds


@dataclasses.dataclass(frozen=True)
class Workload:
    dataset: Dataset
    batch_size: int
    collate_fn: Callable[[list[Any]], Any] = default_collate
    make: Callable[[], "Workload"] | None = None
    """What builds it again in a peer's new process."""

    def __reduce__(self) -> tuple:
        """Never pickle the dataset: each view in it would take a copy of its whole storage."""
        if self.make is None:
            raise TypeError("Only a workload from `build` can be sent to another process.")
        return build, (self.make,)

    def index(self, number: int) -> int:
        """The index of the sample that is read at this place in the epoch."""
        return number

    def indices(self, position: int) -> Iterator[int]:
        return map(self.index, range(position * self.batch_size, (position + 1) * self.batch_size))

    def batch(self, position: int) -> Any:
        """What every loader must deliver at this position."""
        return self.collate_fn([self.dataset[index] for index in self.indices(position)])


def build(make: Callable[[], Workload]) -> Workload:
    """The workload that `make` returns, able to be sent to another process."""
    return dataclasses.replace(make(), make=make)


class Samples(Dataset):
    """A dataset made of a function from index to sample."""

    def __init__(self, sample: Callable[[int], Any]) -> None:
        self.sample = sample

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> Any:
        return self.sample(index)


def _floats(*shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).random(shape, dtype=np.float32))


def images(batch_size: int = 64) -> Workload:
    return Workload(Images(LENGTH), batch_size)


def tokens() -> Workload:
    ids = np.random.default_rng(0).integers(50_000, size=(POOL, 512))
    masks = (ids > 5_000).astype(np.int64)
    return Workload(
        Samples(lambda i: {"ids": ids[i % POOL], "mask": masks[i % POOL], "label": i}), 32
    )


def features(leaves: int = 50) -> Workload:
    names = [f"feature{number}" for number in range(leaves)]
    rows = [dict(zip(names, row, strict=True)) for row in _floats(POOL - 1, leaves, 16)]
    return Workload(Samples(lambda i: dict(rows[i % len(rows)])), 32)


def _pad(waves: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return pad_sequence(waves, batch_first=True), torch.tensor([len(wave) for wave in waves])


def audio() -> Workload:
    lengths = np.random.default_rng(0).integers(40_000, 160_001, size=POOL - 1).tolist()
    waves = _floats(sum(lengths)).split(lengths)
    return Workload(Samples(lambda i: waves[i % len(waves)]), 32, _pad)


def jpeg_files() -> list[bytes]:
    """32 crops of 480x320 from the two photographs that come with scikit-learn."""
    from PIL import Image

    folder = Path(importlib.util.find_spec("sklearn").origin).parent / "datasets" / "images"
    files = []
    for path in sorted(folder.glob("*.jpg")):
        with Image.open(path) as photo:
            for left, top in zip(range(0, 160, 10), range(0, 96, 6), strict=True):
                file = io.BytesIO()
                photo.crop((left, top, left + 480, top + 320)).save(file, "JPEG", quality=90)
                files.append(file.getvalue())
    return files


def jpegs() -> Workload:
    return Workload(Photos(jpeg_files(), LENGTH), 64)


def strings() -> Workload:
    return Workload(Samples(lambda i: (f"a caption of ordinary length, number {i}", i)), 1000)


def single() -> Workload:
    rows = _floats(POOL, 128)
    return Workload(Samples(lambda i: (rows[i % POOL], i)), 1)


def _swap_corners(samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    pictures, labels = default_collate(samples)
    pictures[:, :, :56, :56] = pictures[:, :, :56, :56].roll(1, 0)
    return pictures, torch.stack([labels, labels.roll(1)], dim=1)


def cutmix() -> Workload:
    """A collate_fn that calls default_collate and then edits the result."""
    return Workload(Images(LENGTH), 64, _swap_corners)


def detection() -> Workload:
    """Lists of images of many sizes, with a dict of boxes each: nothing is stacked."""
    canvas = (_floats(3, 640, 640) * 255).byte()
    boxes = _floats(40, 4)

    def sample(i: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        count = 1 + i * 7 % 40
        target = {"boxes": boxes[:count].clone(), "labels": torch.full((count,), i)}
        return canvas[:, : 320 + i * 37 % 321, : 320 + i * 53 % 321].float(), target

    return Workload(Samples(sample), 8, lambda samples: tuple(zip(*samples, strict=True)))


@dataclasses.dataclass
class Graphs:
    nodes: torch.Tensor
    edges: torch.Tensor
    sizes: torch.Tensor

    def pin_memory(self) -> "Graphs":
        """Stock pins an object of the user's only through this method."""
        return Graphs(self.nodes.pin_memory(), self.edges.pin_memory(), self.sizes.pin_memory())


def _join(samples: list[Any]) -> Graphs:
    nodes, edges = zip(*samples, strict=True)
    return Graphs(torch.cat(nodes), torch.cat(edges, dim=1), torch.tensor([len(n) for n in nodes]))


def graphs() -> Workload:
    """A dataclass batch, concatenated from samples of many sizes."""
    nodes = _floats(500, 64)
    edges = (_floats(2, 2000) * 100).long()

    def sample(i: int) -> tuple[torch.Tensor, torch.Tensor]:
        count = 100 + i * 37 % 401
        return nodes[:count], edges[:, : 4 * count]

    return Workload(Samples(sample), 64, _join)


def clips() -> Workload:
    """A few large NumPy samples: 16 video frames each, left as uint8."""
    video = np.random.default_rng(0).integers(256, size=(POOL, 224, 224, 3), dtype=np.uint8)
    return Workload(Samples(lambda i: {"frames": video[i % 239 :][:16], "label": i}), 8)


def tabular() -> Workload:
    """Many tiny samples."""
    rows = _floats(POOL, 64).numpy()
    return Workload(Samples(lambda i: (rows[i % POOL], float(i))), 1024)


MAIN = {make.__name__: make for make in (images, tokens, features, audio, jpegs)}
EDGES = {make.__name__: make for make in (strings, single)}
SHAPES = {make.__name__: make for make in (cutmix, detection, graphs, clips, tabular)}
WORKLOADS = MAIN | EDGES | SHAPES
