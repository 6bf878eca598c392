"""How far the user has got in an epoch. What the workers have prefetched is not part of it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from pinlane.loader.resume.randomness import RngState

DatasetState = dict[str, Any]
"""One copy of a dataset, with any of these keys:

- "dataset", "iterator": their own `state_dict()`, and "own_iterator" if the two are one object.
- "exhausted", "error": it has run out; its state could not be taken.
- "rng": the global generators. "replay_rng" is the same, but is put back only for a replay.
- "taken_after": how many batches it had given. "since" describes later ones, for a replay.
"""


def is_stateful(obj: object) -> bool:
    """Whether it saves its position by torchdata's convention."""
    if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
        return False
    function = getattr(obj.state_dict, "__func__", None)
    return function is None or _saves_a_position(function)


@lru_cache
def _saves_a_position(function: Any) -> bool:
    """Not if it wants arguments. A module's state is its weights, a TensorDict's all its data."""
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return not str(function.__module__).startswith(("torch.nn.", "tensordict."))


def unsaved(part: str, error: Exception) -> DatasetState:
    """Stands in for a state. torch never asks for one, so only a resume or restart may fail."""
    return {"error": f"The {part}'s state_dict() could not be saved: {error!r}."}


class WorkerPosition(NamedTuple):
    """How far one worker has read its copy of the dataset. Without workers there is just one."""

    batches: int = 0
    ended: bool = False
    start: DatasetState | None = None
    """As the epoch began; None for a new worker, whose seed says it all."""
    now: DatasetState | None = None
    """After its latest batch, or after an earlier one if snapshots are costly."""

    def behind(self) -> int:
        """How many batches have come since `now` was taken."""
        taken_after: int = (self.now or {}).get("taken_after", self.batches)
        return self.batches - taken_after

    def without_later_batches(self) -> "WorkerPosition":
        """The list of batches since the snapshot grows with those that are prefetched."""
        if self.now is None or "since" not in self.now:
            return self
        return self._replace(now=self.now | {"since": self.now["since"][: self.behind()]})

    def exhausted(self) -> bool:
        """Also true after a short last batch, when the dataset may have reset its state already."""
        return self.ended or "exhausted" in (self.now or {})

    def error(self) -> str | None:
        """Why the dataset's latest state is missing."""
        return (self.now or self.start or {}).get("error")

    def resumable(self) -> bool:
        """Whether the dataset or its iterator has given a state of its own."""
        return bool({"dataset", "iterator"} & (self.now or {}).keys())


class SamplerPosition(NamedTuple):
    """The sampler just after it gave a batch of indices."""

    position: int = 0
    """How many batches it has given."""
    checksum: int = 0
    """Of all their indices, to prove that a replay repeats them."""
    state: dict[str, Any] | None = None
    """Where the sampler has a `state_dict`."""
    samples: int = 0
    """How many indices those batches held."""


class Delivered(NamedTuple):
    """What the user has received. It is replaced whole, so it is never seen half updated."""

    workers: tuple[WorkerPosition, ...] = ()
    sampler: SamplerPosition = SamplerPosition()
    """The last of the batches that have all been delivered."""
    ahead: Mapping[int, SamplerPosition | None] = MappingProxyType({})
    """Later ones that `in_order=False` has delivered. None for those of a loaded state."""
    yielded: int = 0
    next_worker: int = 0
    skipped: int = 0
    """How many samples have been left out."""

    def after(
        self, sampler: SamplerPosition, worker: int, position: WorkerPosition, yielded: bool
    ) -> "Delivered":
        """With one more result, from this worker. `yielded` is false if it was no batch."""
        workers = (*self.workers[:worker], position, *self.workers[worker + 1 :])
        if not self.ahead and sampler.position == self.sampler.position + 1:
            count = self.yielded + yielded
            return Delivered(workers, sampler, self.ahead, count, worker + 1, self.skipped)
        return self.reaching(sampler)._replace(
            workers=workers, yielded=self.yielded + yielded, next_worker=worker + 1
        )

    def reaching(self, sampler: SamplerPosition) -> "Delivered":
        """With this batch of indices counted as done, in or out of order."""
        ahead, last = {**self.ahead, sampler.position: sampler}, self.sampler
        while following := ahead.get(last.position + 1):
            last = following
            del ahead[last.position]
        return self._replace(sampler=last, ahead=ahead)


class Shard(NamedTuple):
    """A DistributedSampler's `num_replicas` and `rank`."""

    replicas: int
    rank: int


class Rewind(NamedTuple):
    """After a resume: states of the global generators that earlier epochs began with."""

    marks: set[int]
    instead: RngState


@dataclass
class Position:
    """One epoch: how it began, and what has been delivered of it."""

    delivered: Delivered = Delivered()  # noqa: RUF009
    begun: bool = False
    finished: bool = False
    epoch: int = -1
    epoch_was_set: bool = False
    """Whether `loader.set_epoch` chose the epoch, so that the dataset is told it too."""
    sampler_epoch: int = 0
    """The sampler's own epoch when this one began. A change means that the user has set it."""
    seed: int | None = None
    next_epoch: int | None = None
    """What `loader.set_epoch` has asked for since this epoch began."""
    base_seed: int | None = None
    """Of persistent workers that an earlier epoch started."""
    sampler_epochs: list[int] = field(default_factory=list)
    at_iter: RngState | None = None
    at_first_pull: RngState | None = None
    """Without workers, the trainer runs between `iter()` and the sampler's first draw."""
    rng: RngState | None = None
    """The trainer's generators, to be put back when resuming with `track_rng`."""
    with_workers: bool = False
    """Whether the order was drawn as torch's loader draws it when it has workers."""
    salt: int = 0
    """If set, it makes the workers' seeds differ from those of the rank that saved the state."""
    offset: int = 0
    """How many samples all ranks had taken when the job last changed its size."""
    epoch_starts: list[int] = field(default_factory=list)
    """Marks of the global generators at the start of each epoch so far."""
    old_checksum: bool = False
    """Whether the sampler's checksum is that of format version 1."""
    rewind: Rewind | None = None
    resized_from: Shard | None = None
    resumed: bool = False
    other_rank: bool = False
    previous: Delivered | None = None
    """Before the latest batch."""
    overruled: bool = False
    """Whether a state has been loaded since this epoch began."""
    ask_dataset: Callable[[int | None], DatasetState | None] | None = None
    """Without workers: `InlineSnapshots.present_state`."""
    dataset_generators: frozenset[str] = frozenset()
    """Without workers: the global generators that are part of the dataset's loaded state."""
    fetch_began: tuple[int, RngState] | None = None
    """With `track_rng` and no workers: the batches and the generators before the latest fetch."""

    def with_dataset_state(self) -> "Position":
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
