"""The record of one batch, and what the scheduler may ask of the place where batches are made."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.fetch.samples import check_awaitable
from pinlane.loader.options import Options
from pinlane.loader.replay.worker_position import WorkerPosition
from pinlane.loader.resume.epoch import Epochs, WorkerEpoch
from pinlane.loader.resume.position import Progress
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.stats import Recorder, Timing
from pinlane.system import cores
from pinlane.transfers.upload import Upload
from pinlane.transport.slot import Grant


class Task:
    """A batch that has been asked for, and not yet handed out."""

    # Defaults on the class keep a task cheap to make.
    done = False
    """Whether the executor has answered. Only then may `Executor.take` be called."""
    cancelled = False
    ended = False
    """Whether its worker's iterable dataset had run out, so that there is no batch."""
    error: BaseException | None = None
    """From the dataset or from any later step. It is raised when the batch's turn comes."""
    skipped: list[tuple[int, Any]] | None = None
    """The place and the error of each sample that the batch left out."""
    position: WorkerPosition | None = None
    """Where its worker stood in the dataset after making it, unless any worker may take a task."""
    timing = Timing()
    grant: Grant | None = None
    """Its slot, for as long as a worker may write to it."""
    made: Any = None
    """What the executor has of the batch so far, in a form of its own."""
    upload: Upload | None = None

    def __init__(self, batch: IndexBatch, worker: int | None, epoch: WorkerEpoch | None) -> None:
        """With `worker=None`, any free worker may take it. Without workers there is no `epoch`."""
        self.batch = batch
        self.worker = worker
        self.epoch = epoch


def with_own_indices(batch: IndexBatch) -> IndexBatch:
    """Copy the indices, since a sampler may refill their container before they are sent or used."""
    indices = batch.indices
    if isinstance(indices, list | np.ndarray | dict):
        indices = indices.copy() if type(indices) is list else copy.copy(indices)
    elif isinstance(indices, torch.Tensor):
        indices = indices.clone()
    return tuple.__new__(IndexBatch, (indices, *batch[1:]))  # the class itself is a Python call


class Suspect(NamedTuple):
    """Who keeps a batch from arriving, or has died."""

    worker: Any
    """What to pass to `Executor.restart`. None if nothing can be restarted."""
    report: str


class Executor(ABC):
    """Makes the batches of one iterator. Only the scheduler calls it, from one thread at a time.

    An epoch is `begin`, and then for each batch `submit`, `poll` and `collect` until the task is
    done, and `take`. An executor never reorders an epoch, retries a task or restarts a worker by
    itself.
    """

    profiler_name: str
    """What torch.profiler calls its iterator."""
    fetches_ahead = True
    is_local = True
    """Whether it works on this host's cores."""

    def __init__(self, options: Options, delivery: Delivery, recorder: Recorder) -> None:
        check_awaitable(options.fetch)
        self.count = 1
        """How many workers take tasks. The trainer's own process counts as one."""
        self.queue_depth = 1
        """How many tasks that name no worker one worker may hold. The scheduler sets it."""
        self.most_tasks = sys.maxsize
        """How many batches it can have under way at once. Later tasks wait for their turn."""
        self.batch_bytes = 0
        """The size of the largest batch so far; 0 before the first."""
        self.has_backlog = False
        """Whether tasks are waiting in the trainer, which `collect` would move on."""
        self.lost: list[Suspect] = []
        """The workers that have died. The scheduler empties it, by restarting each or raising."""
        self.drew_globally = False
        """Whether concurrent fetches were seen to draw from a global random generator."""
        self._options = options
        self._delivery = delivery
        self._recorder = recorder

    @abstractmethod
    def begin(self, epochs: Epochs, progress: Progress) -> None:
        """Begin an epoch at `progress`. It is called while `is_drained()`."""

    def is_drained(self) -> bool:
        """Whether all is answered that must be, before an epoch or its first batch may begin."""
        return True

    def positions(self) -> list[WorkerPosition]:
        """Return where each worker stands in the dataset, as of its last reply."""
        return []

    def enter(self, epoch: WorkerEpoch) -> None:  # noqa: B027
        """Tell all workers of this epoch now, and not only with their first task of it."""

    def before_next(self) -> None:  # noqa: B027
        """Without workers: called at the start of each `next()`."""

    @abstractmethod
    def submit(self, task: Task) -> None:
        """Ask for a batch."""

    def cancel(self, tasks: Iterable[Task]) -> None:  # noqa: B027
        """Nobody will take these. They never come from `collect`."""

    def poll(self, seconds: float) -> Any:
        """Wait for news. Returns what `collect` needs. It loses nothing if Ctrl-C interrupts it."""
        return None

    def collect(self, news: Any) -> list[Task]:
        """Take in what `poll` saw, and return the tasks that are now done. Never waits."""
        return []

    def check(self) -> list[Task]:
        """Like `collect`, for what `poll` cannot see. It is called about twice a second."""
        return []

    @abstractmethod
    def take(self, task: Task) -> Any:
        """Return a done task's batch, in host memory."""

    def prepare(self, tasks: Iterable[Task]) -> None:  # noqa: B027
        """Begin, in the background, the work that `take` would have to do for these."""

    def is_at_hand(self, task: Task) -> bool:
        """Whether `take` would not wait for work in the background."""
        return True

    def blame(self, task: Task | None) -> Suspect:
        """Say who holds up this task; without one, who is busy."""
        return Suspect(None, "")

    def is_replaying(self, task: Task | None, seconds: float) -> bool:
        """Whether this task's worker is reading earlier batches again, and not yet late with that.

        Each of those batches may take this many seconds.
        """
        return False

    def overdue(self, seconds: float) -> Task | None:
        """Return a cancelled task on which a worker has been stuck for this long, if any."""
        return None

    def restart(self, suspect: Suspect) -> None:
        """Replace a worker, and see that its tasks are made. Raises if no other can take over."""
        raise AssertionError("only workers can be restarted")

    def vacancies(self, each: int) -> int:
        """Return how many more tasks it would take for every worker to hold `each`."""
        return 0

    def is_settled(self) -> bool:
        """Whether no worker is still starting or leaving."""
        return True

    def cores(self) -> float:
        """Return how many cores its workers may use."""
        return cores.share()

    def room_for_workers(self) -> int:
        """How many more workers there is memory for."""
        return 0

    def resize(self, count: int) -> None:  # noqa: B027
        """Start more workers, as far as that can be done, or let some leave."""

    def processes(self) -> Sequence[Any]:
        """Return the worker processes."""
        return []

    def stop(self, grace: float = 0) -> None:  # noqa: B027
        """End the workers or threads. Safe in a finalizer: it takes no lock and calls no driver."""

    def close(self) -> None:
        """Like `stop`, and also wait for the work in the background."""
        self.stop()
