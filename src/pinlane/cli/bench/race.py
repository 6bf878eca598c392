"""Race the two loaders over one data set. Both run in this process, so it is built only once."""

import dataclasses
import itertools
import random
import statistics
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

import pinlane
from pinlane.cli.bench.measure import digest, epochs, tensors, time_batches
from pinlane.errors import PinlaneError

LOADERS = ("stock", "pinlane")
NEAR_BEST = 0.95  # more workers than this needs only take cores and memory from the trainer


@dataclasses.dataclass(frozen=True)
class Result:
    """One loader's medians at one worker count."""

    batches_per_s: float
    trainer_cpu_ms: float
    pinned: bool


@dataclasses.dataclass(frozen=True)
class Heat:
    """Both loaders at one worker count. `equal` is None if stock does not repeat itself."""

    num_workers: int
    stock: Result
    pinlane: Result
    equal: bool | None


@dataclasses.dataclass(frozen=True)
class Race:
    dataset: Any
    batch_size: int
    collate_fn: Callable[[list[Any]], Any] | None
    seconds: float
    rounds: int

    @contextmanager
    def _batches(self, name: str, workers: int) -> Iterator[Iterator[Any]]:
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        ours = name == "pinlane"
        loader = (pinlane.DataLoader if ours else torch.utils.data.DataLoader)(
            self.dataset,
            self.batch_size,
            shuffle=not isinstance(self.dataset, torch.utils.data.IterableDataset),
            num_workers=workers,
            collate_fn=self.collate_fn,
            pin_memory=ours or torch.accelerator.is_available(),
            persistent_workers=workers > 0,
        )
        batches = epochs(loader)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This DataLoader will create")
                yield batches
        finally:
            # Stock's workers stop when their loader is collected, so drop the last hold on it.
            batches.close()
            if isinstance(loader, pinlane.DataLoader):
                loader.close()

    def _digests(self, name: str, workers: int) -> list[str]:
        # Enough batches that every worker has reused its memory.
        with self._batches(name, workers) as batches:
            return [digest(batch) for batch in itertools.islice(batches, 4 * workers + 4)]

    def _equal(self, workers: int) -> bool | None:
        try:
            expected = self._digests("stock", workers)
        except PinlaneError:
            raise
        except Exception as error:
            raise PinlaneError(
                f"torch's own DataLoader fails on this data set with num_workers={workers}. If "
                "its samples need a collate_fn, name it with --collate module:function.\n\n"
                + "".join(traceback.format_exception(error, limit=-5)).rstrip()
            ) from error
        if self._digests("pinlane", workers) == expected:
            return True
        return False if self._digests("stock", workers) == expected else None

    def _time(self, name: str, workers: int) -> Result:
        with self._batches(name, workers) as batches:
            speed = time_batches(batches, self.seconds, workers)
            pinned = (pinlane.is_pinned if name == "pinlane" else _torch_pinned)(next(batches))
        return Result(speed.batches_per_s, speed.cpu_ms, pinned)

    def heat(self, workers: int, step: Callable[[str], None]) -> Heat:
        """Check the batches, then time the loaders in turns. `step` is told of each stage."""
        step(f"num_workers={workers}: comparing batches")
        equal = self._equal(workers)
        results: dict[str, list[Result]] = {name: [] for name in LOADERS}
        for name in LOADERS * self.rounds:
            step(f"num_workers={workers}: timing {name}")
            results[name].append(self._time(name, workers))
        return Heat(workers, _median(results["stock"]), _median(results["pinlane"]), equal)


def _torch_pinned(batch: Any) -> bool:
    leaves = [leaf for leaf in tensors(batch) if leaf.numel()]
    return bool(leaves) and all(leaf.is_pinned() for leaf in leaves)


def _median(results: Sequence[Result]) -> Result:
    return Result(
        statistics.median(result.batches_per_s for result in results),
        statistics.median(result.trainer_cpu_ms for result in results),
        all(result.pinned for result in results),
    )


def recommend(heats: Sequence[Heat]) -> int:
    """The fewest workers with which pinlane comes near its best speed."""
    best = max(heat.pinlane.batches_per_s for heat in heats)
    return min(h.num_workers for h in heats if h.pinlane.batches_per_s >= NEAR_BEST * best)
