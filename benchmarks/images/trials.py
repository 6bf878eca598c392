"""What is measured of a recipe, inside that contender's own process."""

import dataclasses
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from benchmarks import contenders, trials
from benchmarks.harness import MIB, Reading
from benchmarks.images.workloads import RECIPES, STARTING_BATCHES, Files
from benchmarks.pipelines.trials import dali_batches
from pinlane.cli.bench.measure import tensors, time_batches, touch

CHECKED_BATCHES = 4


class Decoded(torch.utils.data.Dataset):
    """The usual way to skip decoding with torch: a list of images that forked workers inherit."""

    def __init__(self, folder: Any) -> None:
        self.images = [(folder.loader(path), label) for path, label in folder.samples]
        self.transform = folder.transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, label = self.images[index]
        return self.transform(image), label


def _options(contender: str, files: Files) -> dict[str, Any]:
    whole = int(1.2 * files.decoded_bytes(STARTING_BATCHES + files.batches))
    half = files.decoded_bytes(STARTING_BATCHES + files.batches // 2)
    return {
        "fused": {"fuse_transforms": True},
        "cache": {"cache": whole},
        "both": {"fuse_transforms": True, "cache": whole},
        "half": {"fuse_transforms": True, "cache": half},
    }.get(contender, {})


class Epochs:
    """One loader with persistent workers, whose sampler can be given other indices."""

    def __init__(self, contender: str, name: str, files: Files, root: Path, workers: int) -> None:
        loader_class = contenders.drop_in("stock" if contender in ("stock", "list") else "pinlane")
        pipeline = RECIPES[name].make(root / files.name)
        self._random = np.random.default_rng(0)
        self._order: list[int] = []
        self._hash = xxhash.xxh3_64()
        shuffled = self._random.permutation(files.count)
        self.starting, self.timed = np.split(shuffled, [STARTING_BATCHES * files.batch_size])
        torch.manual_seed(0)
        self.began = time.perf_counter()
        self.loader = loader_class(
            Decoded(pipeline.dataset) if contender == "list" else pipeline.dataset,
            files.batch_size,
            sampler=self._order,
            num_workers=workers,
            collate_fn=pipeline.collate_fn,
            pin_memory=True,
            persistent_workers=True,
            **_options(contender, files),
        )

    @property
    def fingerprint(self) -> int:
        """Of all that has been compared so far."""
        return self._hash.intdigest() >> 16

    def compare(self, indices: np.ndarray) -> float:
        """Hash every byte of these samples' batches. Returns the clock at the first batch."""
        self._order[:] = indices.tolist()
        arrivals = []
        for batch in self.loader:
            arrivals.append(time.perf_counter())
            for tensor in tensors(batch):
                self._hash.update(tensor.contiguous().numpy())
        trials.require_pinned(batch)
        return arrivals[0]

    def time_one(self) -> float:
        """Seconds for a shuffled epoch. One image of each batch is hashed, which costs little."""
        self._order[:] = self._random.permutation(self.timed).tolist()
        began = time.perf_counter()
        for number, batch in enumerate(self.loader):
            touch(batch)
            self._hash.update(batch[0][number % len(batch[0])].contiguous().numpy())
        return time.perf_counter() - began


def speed(
    contender: str, name: str, files: Files, root: Path, workers: int, seconds: float
) -> Reading:
    """Images a second in the first epoch and, for a contender with a cache, in later ones."""
    epochs = Epochs(contender, name, files, root, workers)
    start_s = epochs.compare(epochs.starting) - epochs.began
    first = later = len(epochs.timed) / epochs.time_one()
    epochs.compare(epochs.timed[: CHECKED_BATCHES * files.batch_size])  # from the cache, if any
    reading = {"first_images_per_s": first, "start_s": start_s, "fingerprint": epochs.fingerprint}
    if "cache" in _options(contender, files):
        before = epochs.loader.stats()
        times = [epochs.time_one()]
        while sum(times) < seconds:
            times.append(epochs.time_one())
        later = len(epochs.timed) * len(times) / sum(times)
        stats = epochs.loader.stats()
        hits = stats.cache_hits - before.cache_hits
        reading["hit_rate"] = hits / (len(epochs.timed) * len(times))
        reading["cache_mib"] = stats.cache_bytes / MIB
    return {"images_per_s": later, **reading, "resident_mib": trials.resident_bytes() / MIB}


def first_start(
    name: str, files: Files, root: Path, workers: int, compiles: bool = False
) -> Reading:
    """The time to the first batch. With `compiles`, Numba's cache is empty."""
    if compiles:
        os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(dir=root)
    epochs = Epochs("both", name, files, root, workers)
    return {"start_s": epochs.compare(epochs.starting) - epochs.began}


def peer(
    contender: str, name: str, files: Files, root: Path, workers: int, seconds: float
) -> Reading:
    """A peer has other random numbers, and DALI other pixels, so there is no fingerprint."""
    pipeline = RECIPES[name].make(root / files.name)
    setup = dali_batches if contender == "dali" else contenders.CONTENDERS[contender]
    with setup(dataclasses.replace(pipeline, batch_size=files.batch_size), workers) as batches:
        timed = time_batches(batches, seconds, workers)
        trials.require_pinned(next(batches))
    resident = trials.resident_bytes() / MIB
    return {"images_per_s": timed.batches_per_s * files.batch_size, "resident_mib": resident}
