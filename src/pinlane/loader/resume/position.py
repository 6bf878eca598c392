"""How far the user has got in an epoch. What the workers have prefetched is not part of it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from pinlane.loader.replay.handover import Handover
from pinlane.loader.replay.randomness import RngState
from pinlane.loader.replay.worker_position import DatasetState, WorkerPosition
from pinlane.loader.sampling.order import IndexBatch, SamplerPosition
from pinlane.loader.sampling.read_ahead import ReadAhead
from pinlane.loader.sampling.shards import Shard
from pinlane.loader.stateful import ReplayError
from pinlane.system.references import references_outside
from pinlane.system.warn import warn


class Delivered(NamedTuple):
    """What the user has received. It is replaced whole, so it is never seen half updated."""

    workers: tuple[WorkerPosition, ...] = ()
    sampler: SamplerPosition = SamplerPosition()
    """The sampler after the last batch that has no undelivered batch before it."""
    runs: tuple[tuple[int, SamplerPosition], ...] = ()
    """Stretches of later batches that `in_order=False` has delivered, one after each gap.

    Each is the number of the batch before the stretch, and the sampler after its last batch.
    """
    yielded: int = 0
    next_worker: int = 0
    skipped: int = 0
    """How many samples have been left out."""

    def after(
        self, batch: IndexBatch, worker: int, position: WorkerPosition | None, yielded: bool
    ) -> "Delivered":
        """Return this with one more result.

        Args:
            batch: The indices that were fetched.
            worker: Who fetched them.
            position: That worker's position afterwards. None where any worker may take any batch.
            yielded: False for an error, or for the end of a worker's stream.
        """
        workers, sampler, runs, count, next_worker, skipped = self
        if position is not None:
            workers = (*workers[:worker], position, *workers[worker + 1 :])
            next_worker = worker + 1
        if not runs and batch.follows == sampler.position:
            sampler = batch.sampler
        else:
            sampler, runs = self._joined(batch)
        # The same as calling the class, without the Python call that this makes.
        fields = (workers, sampler, runs, count + yielded, next_worker, skipped)
        return tuple.__new__(Delivered, fields)

    def _joined(
        self, batch: IndexBatch
    ) -> tuple[SamplerPosition, tuple[tuple[int, SamplerPosition], ...]]:
        """Return `sampler` and `runs` with a batch that came out of order."""
        runs = dict(self.runs)
        last = runs.pop(batch.sampler.position, batch.sampler)
        if batch.follows == self.sampler.position:
            return last, tuple(runs.items())
        for before, end in self.runs:
            if end.position == batch.follows:
                runs[before] = last
                break
        else:
            runs[batch.follows] = last
        return self.sampler, tuple(runs.items())


class Rewind(NamedTuple):
    """After a resume: states of the global generators that earlier epochs began with."""

    marks: set[int]
    instead: RngState


@dataclass(frozen=True)
class EpochStart:
    """How an epoch began: all that its order and its seeds depend on."""

    epoch: int = -1
    epoch_was_set: bool = False
    """Whether `loader.set_epoch` chose the epoch, so that the dataset is told it too."""
    sampler_epoch: int = 0
    """The sampler's own epoch when this one began. A change means that the user has set it."""
    sampler_epochs: tuple[int, ...] = ()
    seed: int | Literal["auto"] | None = None
    old_seeds: bool = False
    """Whether the epoch is from a state of pinlane 0.2, whose seed reached fewer things."""
    base_seed: int | None = None
    """The seed of persistent workers that an earlier epoch started."""
    at_iter: RngState | None = None
    """The global generators and the samplers' when `iter()` was called."""
    with_workers: bool = False
    """Whether the order was drawn as torch's loader draws it when it has workers."""
    salt: int = 0
    """If set, it makes the workers' seeds differ from those of the rank that saved the state."""
    offset: int = 0
    """How many samples all ranks had taken when the job last changed its size."""
    epoch_starts: tuple[int, ...] = ()
    """Fingerprints of the global generators at the start of each epoch so far."""
    rewind: Rewind | None = None


@dataclass(frozen=True)
class Loaded:
    """What only an epoch that comes from a saved state has."""

    ahead: frozenset[int] = frozenset()
    """The numbers of the batches that had been delivered out of order."""
    rng: RngState | None = None
    """With `track_rng`, the trainer's generators when the state was saved."""
    old_checksum: bool = False
    """Whether the sampler's checksum is that of format version 1."""
    resized_from: Shard | None = None
    other_rank: bool = False
    generators: dict[str, Any] | None = None
    """Without workers: the global generators and the dataset's, when the state was saved."""
    counters: dict[str, int] = field(default_factory=dict)
    """The epoch counters of the trainer's copy of a stream, at that moment."""
    was_dropped: bool = False
    """Whether every batch had been delivered and the iterator dropped."""
    warns_if_empty: bool = False
    from_torchdata: bool = False
    may_be_later: bool = False
    """Whether the dataset and the sampler may have made passes before the saved one."""


@dataclass(slots=True)
class Progress:
    """One epoch: how it began, and what has been delivered of it.

    An iterator sets `previous` and `delivered`. The rest belongs to this folder.
    """

    start: EpochStart = EpochStart()
    delivered: Delivered = Delivered()  # noqa: RUF009
    previous: Delivered | None = None
    """`delivered` before the latest batch."""
    loaded: Loaded | None = None
    begun: bool = False
    finished: bool = False
    """Whether the iterator has raised StopIteration."""
    overruled: bool = False
    """Whether a state has been loaded since this epoch began."""
    at_first_pull: RngState | None = None
    """Without workers, the trainer runs between `iter()` and the sampler's first draw."""
    ask_dataset: Callable[[int | None], DatasetState | None] | None = None
    """Without workers: `InlineSnapshots.present_state`."""
    dataset_generators: frozenset[str] = frozenset()
    """Without workers: the global generators that are part of the dataset's loaded state."""
    fetch_began: tuple[int, RngState] | None = None
    """With `track_rng` and no workers: the batches and the generators before the latest fetch."""
    iterator: Callable[[], object] | None = None
    """A weak reference to the iterator that the user holds."""
    handover: Handover = field(default_factory=Handover)
    """Without workers: what the generators have yet to be given since a resume."""
    read_ahead: ReadAhead | None = None
    """With an adaptive window, if the sampler has generators of its own."""
    is_first: bool = False
    """Whether the loader has begun no epoch before."""
    is_lenient: bool = False
    """Whether a resume that fails is to warn and begin the epoch anew."""
    is_void: bool = False
    """Whether that has happened, so that the next epoch takes this one's number."""

    def end(self) -> None:
        """Call this just before the iterator raises StopIteration."""
        self.finished = True
        if self.loaded and self.loaded.warns_if_empty and self.previous is None:
            warn(
                "The resumed epoch is empty: the state was saved after its last batch, but before "
                "the loop over it had ended. The next iter() begins the next epoch. To begin that "
                "at once, save after the loop, or call set_epoch() with its number after loading."
            )

    def is_dropped(self, loader_keeps_it: bool) -> bool:
        """Whether the user no longer has the iterator. With persistent workers the loader does."""
        if self.iterator is None:
            return False
        box = [self.iterator()]
        return box[0] is None or (loader_keeps_it and references_outside(box) <= 1)

    def follow(self, iterator: object) -> None:
        """Note the user's iterator. Dropping it after the last batch ends the epoch."""
        self.iterator = weakref.ref(iterator)

    def worker_start(self, number: int) -> WorkerPosition:
        """Return the position that a new worker with this number begins from."""
        workers = self.delivered.workers
        return workers[min(number, len(workers) - 1)]  # workers that take any batch share one

    def workers_began(self, positions: list[WorkerPosition]) -> None:
        """Note where persistent workers that take turns stand at the start of this epoch."""
        self.delivered = self.delivered._replace(workers=tuple(positions))

    def begins_anew(self, error: BaseException) -> bool:
        """Whether the iterator should begin a whole epoch in place of raising a batch's error."""
        if not (self.is_lenient and self.loaded and isinstance(error, ReplayError)):
            return False
        self.is_void = True
        warn_of_new_epoch(error)
        return True

    def ahead(self) -> list[int]:
        """Return the numbers of the batches that have been delivered out of order."""
        numbers = set(self.loaded.ahead if self.loaded else ())
        for before, last in self.delivered.runs:
            numbers.update(range(before + 1, last.position + 1))
        return sorted(n for n in numbers if n > self.delivered.sampler.position)

    def with_dataset_state(self) -> "Progress":
        """With the present state of a dataset that lives in this process, if that matches."""
        if self.ask_dataset is None:
            return self
        worker = self.delivered.workers[0]
        if (state := self.ask_dataset(None if self.finished else worker.batches)) is None:
            return self
        worker = worker._replace(now=state | {"taken_after": worker.batches})
        return replace(self, delivered=self.delivered._replace(workers=(worker,)))

    def rng_before_fetch(self) -> RngState | None:
        """The trainer's generators, if a batch that is not delivered has since drawn from them."""
        batches, rng = self.fetch_began or (None, None)
        return rng if batches == self.delivered.workers[0].batches else None


def warn_of_new_epoch(error: BaseException) -> None:
    cause = str(error).partition(" To ")[0]
    warn(f"The loader begins its epoch anew, as torch's does after a resume. {cause}")
