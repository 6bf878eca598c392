"""How far the user has got in an epoch. What the workers have prefetched is not part of it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from pinlane.loader.resume.randomness import State

Snapshot = dict[str, Any]
"""Any of "dataset", "iterator" (their own `state_dict()`), "exhausted", "rng" and "error"."""


def is_stateful(obj: object) -> bool:
    """torchdata's convention."""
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


def unsaved(part: str, error: Exception) -> Snapshot:
    """In place of a state. Stock never asks for one, so only a resume or a restart may fail."""
    return {"error": f"The {part}'s state_dict() could not be saved: {error!r}."}


class Stream(NamedTuple):
    """One worker's copy of the data set."""

    batches: int = 0
    ended: bool = False
    start: Snapshot | None = None
    """As the epoch began; None for a new worker, whose seed says it all."""
    now: Snapshot | None = None
    """After its latest batch."""

    def exhausted(self) -> bool:
        """A short last batch has ended the data set, which may have reset its state already."""
        return self.ended or "exhausted" in (self.now or {})

    def error(self) -> str | None:
        """Why the data set's latest state is missing."""
        return (self.now or self.start or {}).get("error")

    def resumable(self) -> bool:
        return bool({"dataset", "iterator"} & (self.now or {}).keys())


class Mark(NamedTuple):
    """The sampler just after it gave a batch of indices."""

    position: int = 0
    checksum: int = 0
    state: dict[str, Any] | None = None
    """Where the sampler has a `state_dict`."""


@dataclass
class Progress:
    streams: list[Stream]
    mark: Mark = Mark()  # noqa: RUF009
    ahead: dict[int, Mark | None] = field(default_factory=dict)
    """Positions past `mark` that `in_order=False` has delivered already."""
    yielded: int = 0
    next_worker: int = 0
    begun: bool = False
    finished: bool = False
    base_seed: int | None = None
    """Of persistent workers that an earlier epoch started."""
    sampler_epochs: list[int] = field(default_factory=list)
    at_iter: State | None = None
    at_first_pull: State | None = None
    """Without workers, the trainer runs between `iter()` and the sampler's first draw."""
    rng: State | None = None
    """The trainer's generators, to be put back when resuming with `track_rng`."""
    resumed: bool = False
    other_rank: bool = False
    ask_source: Callable[[], Snapshot] | None = None
    """Without workers nothing is prefetched, so the data set is asked only when needed."""

    def settled(self) -> "Progress":
        """With the present state of a data set that lives in this process."""
        if self.ask_source is None:
            return self
        return replace(self, streams=[self.streams[0]._replace(now=self.ask_source())])

    def reach(self, mark: Mark) -> None:
        if mark.position != self.mark.position + 1:
            self.ahead[mark.position] = mark
            return
        self.mark = mark
        while self.ahead and (following := self.ahead.get(self.mark.position + 1)):
            del self.ahead[following.position]
            self.mark = following
