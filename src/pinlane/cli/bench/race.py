"""Race the two loaders over one dataset. Both run in this process, so it is built only once."""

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

LOADERS = ("torch", "pinlane")
MOST_WORKERS = 32
NEAR_BEST = 0.95  # more workers than this needs only take cores and memory from the trainer


@dataclasses.dataclass(frozen=True)
class MedianSpeed:
    """One loader's medians at one worker count."""

    batches_per_s: float
    trainer_cpu_ms: float
    pinned: bool


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Both loaders at one worker count. `equal` is None if torch's does not repeat itself."""

    num_workers: int
    stock: MedianSpeed
    """torch's loader. The JSON report has always had this name for it."""
    pinlane: MedianSpeed
    equal: bool | None


@dataclasses.dataclass(frozen=True)
class Race:
    """The dataset and the settings with which both loaders are timed."""

    dataset: Any
    batch_size: int
    collate_fn: Callable[[list[Any]], Any] | None
    seconds: float
    rounds: int
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Extra arguments of pinlane's loader."""

    @contextmanager
    def _batches(self, name: str, workers: int) -> Iterator[Iterator[Any]]:
        """Endless batches from a new, seeded loader, whose workers end with the block."""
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
            **(self.options if ours else {}),
        )
        batches = epochs(loader)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This DataLoader will create")
                yield batches
        finally:
            # torch's workers stop when their loader is collected, so drop the last hold on it.
            batches.close()
            if isinstance(loader, pinlane.DataLoader):
                loader.close()

    def _digests(self, name: str, workers: int) -> list[str]:
        # Enough batches that every worker has reused its memory.
        with self._batches(name, workers) as batches:
            return [digest(batch) for batch in itertools.islice(batches, 4 * workers + 4)]

    def _equal(self, workers: int) -> bool | None:
        """Whether both loaders give the same batches; None if torch's does not repeat itself."""
        try:
            expected = self._digests("torch", workers)
        except PinlaneError:
            raise
        except Exception as error:
            raise PinlaneError(
                f"torch's own DataLoader fails on this dataset with num_workers={workers}. If "
                "its samples need a collate_fn, name it with --collate module:function.\n\n"
                + "".join(traceback.format_exception(error, limit=-5)).rstrip()
            ) from error
        if self._digests("pinlane", workers) == expected:
            return True
        return False if self._digests("torch", workers) == expected else None

    def _time(self, name: str, workers: int) -> MedianSpeed:
        with self._batches(name, workers) as batches:
            speed = time_batches(batches, self.seconds, workers)
            pinned = (pinlane.is_pinned if name == "pinlane" else _torch_pinned)(next(batches))
        return MedianSpeed(speed.batches_per_s, speed.cpu_ms, pinned)

    def compare(self, workers: int, step: Callable[[str], None]) -> Comparison:
        """Check the batches, then time the loaders in turns. `step` is told of each stage."""
        step(f"num_workers={workers}: comparing batches")
        equal = self._equal(workers)
        results: dict[str, list[MedianSpeed]] = {name: [] for name in LOADERS}
        for name in LOADERS * self.rounds:
            step(f"num_workers={workers}: timing {name}")
            results[name].append(self._time(name, workers))
        return Comparison(workers, _median(results["torch"]), _median(results["pinlane"]), equal)

    def compare_options(
        self, choices: dict[str, dict[str, Any]], workers: int, step: Callable[[str], None]
    ) -> tuple[float, list[dict[str, Any]]]:
        """Return torch's batches a second, and pinlane's with each set of options."""
        races = {name: dataclasses.replace(self, options=each) for name, each in choices.items()}
        step("options: comparing batches")
        equal = {name: race._equal(workers) for name, race in races.items()}
        timings: dict[str, list[MedianSpeed]] = {name: [] for name in ("torch", *races)}
        for name in [*timings] * self.rounds:
            step(f"options: timing {name}")
            loader = "pinlane" if name in races else "torch"
            timings[name].append(races.get(name, self)._time(loader, workers))
        speeds = {name: _median(each).batches_per_s for name, each in timings.items()}
        rows = [{"name": n, "batches_per_s": speeds[n], "equal": equal[n]} for n in races]
        return speeds["torch"], rows


def _torch_pinned(batch: Any) -> bool:
    leaves = [leaf for leaf in tensors(batch) if leaf.numel()]
    return bool(leaves) and all(leaf.is_pinned() for leaf in leaves)


def _median(results: Sequence[MedianSpeed]) -> MedianSpeed:
    return MedianSpeed(
        statistics.median(result.batches_per_s for result in results),
        statistics.median(result.trainer_cpu_ms for result in results),
        all(result.pinned for result in results),
    )


def recommend(comparisons: Sequence[Comparison]) -> int:
    """The fewest workers with which pinlane comes near its best speed."""
    best = max(each.pinlane.batches_per_s for each in comparisons)
    return min(c.num_workers for c in comparisons if c.pinlane.batches_per_s >= NEAR_BEST * best)


def is_still_rising(comparisons: Sequence[Comparison]) -> bool:
    """Whether the most workers tried were the fastest, with a quarter or more of the ideal gain."""
    speeds = {c.num_workers: c.pinlane.batches_per_s for c in comparisons}
    counts = sorted(filter(None, speeds))
    if len(counts) < 2 or recommend(comparisons) != counts[-1]:
        return False
    fewer, most = counts[-2:]
    return speeds[most] / speeds[fewer] - 1 >= (most / fewer - 1) / 4


def search(compare: Callable[[int], Comparison], cores: int) -> list[Comparison]:
    """Try 1, 2, 4... workers up to the cores, and go on while the speed rises; then try none.

    Workers that wait for storage need no core, so the best number may be far above `cores`.
    """
    most = min(max(cores, 2), MOST_WORKERS // 2)
    counts = sorted({*(2**power for power in range(most.bit_length())), most})
    found = [compare(workers) for workers in counts]
    while is_still_rising(found) and found[-1].num_workers < MOST_WORKERS:
        found.append(compare(min(2 * found[-1].num_workers, MOST_WORKERS)))
    # No workers comes last: a dataset that opens files on first use may not survive a fork.
    return [compare(0), *found]
