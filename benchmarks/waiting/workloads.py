"""The waiting workloads, and the limit that a loader's speed is a share of."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.waiting import datasets, server
from benchmarks.waiting.datasets import DISTINCT, Sleeping


@dataclasses.dataclass(frozen=True)
class Workload:
    """How a dataset is loaded and consumed, and the share of the limit that pinlane must reach."""

    dataset: str
    batch_size: int
    workers: int
    concurrency: int = 1
    epoch_batches: int | None = None
    """None for one epoch that outlasts the timing."""
    step_seconds: float = 0.0
    reads_ahead: bool = False
    """Whether a loader may fetch across the ends of epochs. The peers then see one long stream."""
    required: float | None = None

    @property
    def fetchers(self) -> int:
        """How many samples any contender may fetch at once."""
        return self.workers * self.concurrency

    @property
    def epoch_samples(self) -> int:
        return self.epoch_batches * self.batch_size if self.epoch_batches else datasets.LENGTH

    @property
    def options(self) -> dict[str, Any]:
        """The options of pinlane that suit it."""
        if self.concurrency > 1:
            return {"concurrency": self.concurrency}
        return {"seed": 0, "prefetch_next_epoch": True} if self.reads_ahead else {"seed": 0}

    @property
    def option(self) -> str:
        """The same, as a user writes it."""
        return ", ".join(f"{name}={value}" for name, value in self.options.items())


_SHORT = Workload("even", 32, workers=8, epoch_batches=12, step_seconds=0.033)
WORKLOADS = {
    "remote": Workload("remote", 32, workers=2, concurrency=32, required=0.95),
    "uneven": Workload("uneven", 16, workers=8, required=0.95),
    "short": _SHORT,
    "short-ahead": dataclasses.replace(_SHORT, reads_ahead=True, required=0.97),
    "http": Workload("http", 32, workers=2, concurrency=32),
}
TITLES = {
    "remote": "Remote reads of 30 ms",
    "http": "The same from an HTTP server",
    "uneven": "One sample in fifty is slow",
    "short": "Epochs of 12 batches",
    "short-ahead": "The same, reading across their ends",
}


@contextlib.contextmanager
def open_dataset(workload: Workload) -> Iterator[Sleeping]:
    """The workload's dataset, with its server running if it has one."""
    if workload.dataset == "http":
        waits = datasets.log_normal_waits()
        with server.serve() as port, contextlib.closing(datasets.Http(waits, port)) as dataset:
            yield dataset
    elif workload.dataset == "remote":
        yield datasets.Remote(datasets.log_normal_waits())
    elif workload.dataset == "uneven":
        yield Sleeping(datasets.uneven_waits())
    else:
        yield Sleeping(np.array([0.0075]))


class Reference:
    """What each batch must hold, and the least time that it could take."""

    def __init__(self, workload: Workload, dataset: Sleeping) -> None:
        self._workload = workload
        self._dataset = dataset
        self._contents = np.stack([dataset.content(number) for number in range(DISTINCT)])
        self._work_seconds = statistics.median(map(self._time_without_wait, range(DISTINCT)))

    def _time_without_wait(self, number: int) -> float:
        self._dataset.fetch(number, 0)
        start = time.perf_counter()
        self._dataset.fetch(number, 0)
        return time.perf_counter() - start

    def _indices(self, position: int) -> np.ndarray:
        size = self._workload.batch_size
        return np.arange(position * size, (position + 1) * size) % self._workload.epoch_samples

    def check(self, position: int, batch: Any) -> None:
        """Raise unless this is the batch at `position`, which counts on across epochs."""
        arrays, indices = map(np.asarray, batch)
        expected = self._indices(position)
        if not (
            np.array_equal(indices, expected)
            and np.array_equal(arrays, self._contents[expected % DISTINCT])
        ):
            raise RuntimeError(f"Batch {position} is not what the dataset gives.")

    def limit_seconds(self, position: int) -> float:
        """The samples' own time divided among the fetchers, or the trainer's step if longer."""
        own = sum(self._dataset.wait(i) + self._work_seconds for i in self._indices(position))
        return max(own / self._workload.fetchers, self._workload.step_seconds)
