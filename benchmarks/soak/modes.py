"""The soak's dataset, the ways in which it is loaded, and what each batch must hold."""

import asyncio
import dataclasses
import functools
import time
from typing import Any

import click
import numpy as np
import torch

import pinlane
from benchmarks.soak import images
from pinlane.system import installed

BATCH_SIZE = 4
EPOCH_BATCHES = 5000
EPOCH_SAMPLES = BATCH_SIZE * EPOCH_BATCHES
SEED = 7
EPOCHS = 2  # the seeded modes take turns among so many
BAD_EVERY = 101  # so a batch has one bad sample at most
LARGEST_BLOCK = 0


def length(block: int) -> int:
    """Mostly small, now and then a hundred times larger; some too small to be lent."""
    draw = block * 2654435761 % 1000
    return 300_000 if draw < 3 else 16 if draw < 100 else 1000 + 9 * draw


def content(index: int, items: int) -> np.ndarray:
    return np.arange(index, index + items, dtype=np.int32)


def _collate_by_hand(samples: list[dict]) -> dict:
    return torch.utils.data.default_collate(samples)


@dataclasses.dataclass(frozen=True)
class Mode:
    """The options of a loader, and how its samples behave."""

    options: dict[str, Any]
    sleep: float = 0.0
    """Seconds per sample."""
    awaits: bool = False

    @property
    def caches(self) -> bool:
        return "cache" in self.options

    @property
    def seeded(self) -> bool:
        return "seed" in self.options

    @property
    def draws(self) -> bool:
        """Whether samples can draw repeatably from the global generators."""
        return self.seeded and "concurrency" not in self.options

    def fails(self, index: int) -> bool:
        return "max_skipped_samples" in self.options and index % BAD_EVERY == 0


_SKIP = {"max_skipped_samples": EPOCH_SAMPLES}
MODES = {
    "default": Mode({"num_workers": 2}),
    "skipping": Mode({"num_workers": 2, **_SKIP}),
    "seed": Mode({"num_workers": 2, "seed": SEED}),
    "next-epoch": Mode({"num_workers": 5, "seed": SEED, "prefetch_next_epoch": True}, sleep=0.002),
    "seed-skipping": Mode(
        {"num_workers": 5, "seed": SEED, "collate_fn": _collate_by_hand, **_SKIP}, sleep=0.002
    ),
    "threads": Mode({"num_workers": 2, "concurrency": 8, **_SKIP}, sleep=0.001),
    "tasks": Mode({"num_workers": 2, "concurrency": 8, "seed": SEED}, awaits=True),
    "no-workers": Mode({"num_workers": 0, "concurrency": 8, "seed": SEED, **_SKIP}, sleep=0.001),
    "auto": Mode({"num_workers": "auto", "seed": SEED}, sleep=0.001),
    # The cache has room for about half of what the samples would put in it.
    "cache": Mode({"num_workers": 2, "cache": "128MiB"}),
    "cache-threads": Mode({"num_workers": 2, "concurrency": 4, "cache": "127MiB"}),
}
if installed.has("torchvision") and installed.has("numba"):
    MODES["fused"] = Mode({"num_workers": 2, "fuse_transforms": True, "cache": "126MiB"})


def _randomness(mode: Mode) -> list[int]:
    return [
        pinlane.sample_seed() if mode.seeded else 0,
        int(torch.randint(2**31, ())) if mode.draws else 0,
    ]


class Samples(torch.utils.data.Dataset):
    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.photos = images.photos("fuse_transforms" in mode.options) if mode.caches else None

    def __len__(self) -> int:
        return EPOCH_SAMPLES

    def __getitem__(self, index: int) -> dict:
        if self.mode.sleep:
            time.sleep(self.mode.sleep)
        if self.mode.fails(index):
            raise OSError(f"Sample {index} is damaged.")
        data = torch.from_numpy(content(index, length(index // BATCH_SIZE)))
        random = np.array(_randomness(self.mode))
        sample = {"data": data, "index": index, "name": str(index), "random": random}
        return sample if self.photos is None else sample | self.photos[index]


class AsyncSamples(Samples):
    async def __getitem__(self, index: int) -> dict:
        await asyncio.sleep(0.001)
        return super().__getitem__(index)


class Blocks(torch.utils.data.Sampler):
    """Shuffles whole batches, whose samples have one size."""

    order: list[int]

    def __iter__(self):
        return ([block * BATCH_SIZE + n for n in range(BATCH_SIZE)] for block in self.order)


def make_loader(mode: Mode, sampler: Blocks, persistent: bool) -> pinlane.DataLoader:
    """A loader that replaces every worker that is killed."""
    options = dict(mode.options)
    if options["num_workers"]:
        options |= {"persistent_workers": persistent, "max_worker_restarts": 1 << 30}
    if not persistent:
        options.pop("prefetch_next_epoch", None)
    dataset = (AsyncSamples if mode.awaits else Samples)(mode)
    return pinlane.DataLoader(dataset, batch_sampler=sampler, pin_memory=True, **options)


class _OnlyRandomness(Samples):
    def __getitem__(self, index: int) -> np.ndarray:
        return np.array(_randomness(self.mode))


@functools.cache
def seeded_randomness(epoch: int) -> np.ndarray:
    """By batch and row, the seed and the draw that a loader with no workers gives each sample."""
    loader = pinlane.DataLoader(_OnlyRandomness(MODES["seed"]), EPOCH_SAMPLES, seed=SEED)
    loader.set_epoch(epoch)
    (table,) = loader
    return table.numpy().reshape(EPOCH_BATCHES, BATCH_SIZE, 2)


@dataclasses.dataclass(frozen=True)
class Expected:
    """Which batch a loader must have delivered."""

    mode: str
    epoch: int
    position: int
    block: int

    def check(self, batch: dict) -> None:
        mode = MODES[self.mode]
        first = self.block * BATCH_SIZE
        rows = [row for row in range(BATCH_SIZE) if not mode.fails(first + row)]
        indices = [first + row for row in rows]
        data = content(0, length(self.block)) + np.array(indices, np.int32)[:, None]
        random = seeded_randomness(self.epoch)[self.position, rows] * [mode.seeded, mode.draws]
        if not (
            batch["index"].tolist() == indices
            and batch["name"] == list(map(str, indices))
            and np.array_equal(batch["data"].numpy(), data)
            and np.array_equal(batch["random"].numpy(), random)
            and (not mode.caches or images.photos("fuse_transforms" in mode.options).match(batch))
        ):
            raise click.ClickException(f"A batch has the wrong content: {self}")
