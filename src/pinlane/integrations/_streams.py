"""Gives each loader under one `install(seed=N)` a seed of its own, the same in every run.

Loaders are numbered in the order of their first `iter()`. Three kinds are numbered apart, so that a
validation pass that only one rank makes, or that a resumed run leaves out, does not change the seed
of a training loader.
"""

import gc
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset, SequentialSampler

from pinlane.loader.dataloader import extra_options
from pinlane.loader.engine import Loader, engine_of
from pinlane.loader.resume.epoch import world
from pinlane.loader.resume.position import Progress
from pinlane.loader.sampling import frameworks
from pinlane.loader.sampling.parts import sampler_chain
from pinlane.loader.sampling.ranks import is_torchs_unsharded
from pinlane.loader.sampling.seeds import derive
from pinlane.system import torch_private
from pinlane.system.weak_map import WeakIdentityMap

_KEPT = 256  # A program may make a loader in every step.


@dataclass
class _Assignment:
    """One seed, and the loaders that have had it."""

    seed: int
    loaders: list[weakref.ref[Loader]] = field(default_factory=list)
    first_epochs: set[int] = field(default_factory=set)

    def living(self) -> list[Loader]:
        return [loader for ref in self.loaders if (loader := ref()) is not None]


class Streams:
    """The seeds that have been handed out."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._kinds = defaultdict[str, deque[_Assignment]](lambda: deque(maxlen=_KEPT))
        self._counts = Counter[str]()
        self._latest = WeakIdentityMap[_Assignment]()

    def has_seed(self, loader: Loader) -> bool:
        """Whether the loader was given a seed that no later loader has taken over."""
        stream = self._latest.get(loader)
        return stream is not None and any(each is loader for each in stream.living())

    def seed_for(self, loader: Loader) -> int:
        """Return the seed for a loader that is about to begin an epoch, and has none."""
        kind = _kind(loader)
        epoch = _told_epoch(loader)
        streams = self._kinds[kind]
        # A loader that begins in a later epoch goes on where another left off, as a resume would.
        unused = [stream for stream in streams if epoch and epoch not in stream.first_epochs]
        stream = _of_same_order(streams if _skips(loader) else unused, loader)
        if stream is None and (stream := _vacant(unused, epoch)) is not None:
            stream.loaders = []
        if stream is None:
            is_first = not streams and self._may_have_the_seed_itself(kind)
            stream = _Assignment(
                self._seed if is_first else derive(self._seed, kind, self._counts[kind])
            )
            self._counts[kind] += 1
            streams.append(stream)
        stream.loaders = [weakref.ref(each) for each in (*stream.living(), loader)]
        stream.first_epochs.add(epoch)
        self._latest.add(loader, stream)
        return stream.seed

    def _may_have_the_seed_itself(self, kind: str) -> bool:
        if kind == "sequential":
            return not any(self._kinds.values())
        if kind == "shuffled":  # a sequential loader that has only just begun is zipped with it
            earlier = [loader for s in self._kinds["sequential"] for loader in s.living()]
            return not (self._kinds["sharded"] or any(map(_has_just_begun, earlier)))
        return True


def _of_same_order(streams: Iterable[_Assignment], loader: Loader) -> _Assignment | None:
    """Accelerate's `skip_first_batches` makes a second loader for the rest of one's epoch."""
    for stream in streams:
        for other in stream.living():
            if _source(other) is _source(loader) and (_skips(other) or _skips(loader)):
                return stream
    return None


def _vacant(streams: list[_Assignment], epoch: int) -> _Assignment | None:
    """The first that no loader uses in this epoch. Accelerate keeps old loaders alive for good."""

    def is_in_use(stream: _Assignment) -> bool:
        return any(_progress(loader).start.epoch == epoch for loader in stream.living())

    if streams and is_in_use(streams[0]):
        gc.collect()  # the answer must not depend on when the collector last ran
    return next((stream for stream in streams if not is_in_use(stream)), None)


def _has_just_begun(loader: Loader) -> bool:
    return not (_progress(loader).finished or _progress(loader).delivered.yielded)


def _progress(loader: Loader) -> Progress:
    return engine_of(loader, extra_options).tracker.progress


def _kind(loader: Loader) -> str:
    sampler = torch_private.index_sampler(loader)
    if world().size > 1 and not is_torchs_unsharded(sampler):
        return "sharded"
    return "sequential" if type(_source(loader)) is SequentialSampler else "shuffled"


def _source(loader: Loader) -> Any:
    """The innermost sampler. An iterable dataset is its own."""
    if isinstance(loader.dataset, IterableDataset):
        return loader.dataset
    return list(sampler_chain(torch_private.index_sampler(loader)))[-1]


def _told_epoch(loader: Loader) -> int:
    parts = sampler_chain(torch_private.index_sampler(loader))
    epochs = [getattr(part, "epoch", 0) for part in parts if hasattr(part, "set_epoch")]
    own = next((epoch for epoch in epochs if type(epoch) is int), 0)
    return own or frameworks.current_epoch(loader.dataset) or 0


def _skips(loader: Loader) -> bool:
    wrapper = frameworks.accelerate_wrapper(loader.dataset)
    parts = (wrapper, *sampler_chain(torch_private.index_sampler(loader)))
    return any(getattr(part, "skip_batches", 0) for part in parts)
