"""The batches of indices of one epoch, in torch's order, and how to find a place in them again."""

import contextlib
import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler

from pinlane.loader.options import Options
from pinlane.loader.sampling import ranks, seeded, torchdata_shuffle
from pinlane.loader.sampling.keys import checksum_of
from pinlane.loader.sampling.parts import epoch_of, sampler_chain, samples_skipped
from pinlane.loader.sampling.seeds import Seeds, derive
from pinlane.loader.sampling.shards import Shard, ShardedOrder
from pinlane.loader.stateful import ReplayError, is_stateful, unsaved

_AS_THEY_ARE = contextlib.nullcontext()
NO_CHECKSUM = -1
"""In a position from torchdata, which keeps none."""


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


class IndexBatch(NamedTuple):
    """The indices of one batch, and its place in the epoch."""

    indices: Any
    seeds: tuple[int, int, int]
    """The fields of its `Seeds`."""
    samples: int
    """How many indices it has."""
    follows: int
    """The `sampler.position` of the batch that was pulled before it."""
    sampler: SamplerPosition
    """Where the sampler stood after giving it."""


class _Batcher:
    """What BatchSampler does, but that hides the sampler's iterator, which may have a state.

    It is apart from `Order`, whose own generator would make a cycle that outlives a `break`.
    """

    inner: Any = None
    exhausted = False

    def batches(self, sampler: BatchSampler, saved: Any) -> Iterator[list[Any]]:
        size = sampler.batch_size
        drop_last = sampler.drop_last
        inner = self.inner = iter(sampler.sampler)
        if saved is not None:
            self.inner.load_state_dict(saved)
        while (batch := list(itertools.islice(inner, size))) and not (
            drop_last and len(batch) < size
        ):
            self.exhausted = len(batch) < size
            yield batch


class Order:
    """Reads a loader's sampler, and keeps count."""

    def __init__(self, options: Options) -> None:
        self._sampler = options.index_sampler
        self._iterable = options.fetch.iterable
        self._batched = options.fetch.batched
        self._dataset = options.fetch.dataset
        self._loader_generator = options.generator
        self._private: contextlib.AbstractContextManager[None] = _AS_THEY_ARE
        self._seeds = Seeds()
        self._sharded = ShardedOrder.of(options)
        self._chain = list(sampler_chain(self._sampler))
        candidates = (
            options.generator,
            *(getattr(part, "generator", None) for part in self._chain),
        )
        self.generators = [g for g in candidates if isinstance(g, torch.Generator)]
        """Every torch generator that the order may depend on, but for the global one."""
        self.after_load: Callable[[], None] = lambda: None
        """Called when a sampler has loaded its state, which may have set back its epoch."""
        self._batches: Iterator[Any] = iter(())
        self._batcher = _Batcher()
        self._stateful: dict[str, Any] | None = None
        self._peeked: list[IndexBatch] = []
        self._last = SamplerPosition()
        self._loaded_state: dict[str, Any] = {}
        self._ahead: frozenset[int] = frozenset()

    def epochs(self) -> list[int]:
        """The epoch of each sampler that has `set_epoch`."""
        return [epoch for part in self._chain if (epoch := epoch_of(part)) is not None]

    def set_epochs(self, epochs: Sequence[int]) -> None:
        """Set those that differ. A `set_epoch` that shuffles in place must not run twice."""
        parts = [part for part in self._chain if epoch_of(part) is not None]
        for part, epoch in zip(parts, epochs, strict=False):
            if epoch_of(part) != epoch:
                part.set_epoch(epoch)

    def sampler_state(self) -> dict[str, Any] | None:
        """Return the sampler's own state between epochs, when there is no iterator to ask."""
        return _states(self._stateful_samplers()) or None

    def key_samples(self, key: int, size: int, rank: int) -> None:
        """Give this epoch's samples seeds from `key`. A sampler's own ranks come before these."""
        for part in self._chain:
            if all(type(getattr(part, name, None)) is int for name in ("num_replicas", "rank")):
                size = part.num_replicas
                rank = part.rank
                break
        self._seeds = Seeds(key, rank, size).from_place(samples_skipped(self._sampler))

    def start_seeded(self, seed: int, begin: Callable[[], None], size: int, rank: int) -> None:
        """Make the order depend only on `seed`. `begin` must call `start`, `seek` and `peek`."""
        sampler = () if self._iterable else self._sampler
        private = seeded.SamplerGenerators(sampler, self._dataset, self.generators)
        if rank:
            with private:
                if not ranks.shards(sampler, self._dataset, size, rank):
                    seed = derive(seed, "rank", rank)
        private.seed_order(seed, self._loader_generator)
        self._private = _AS_THEY_ARE
        with private:
            begin()
        if self.generators or not seeded.draws_at_once(sampler):
            self._private = private

    def draw_later_batches_in_private(self, salt: int) -> None:
        """For seed="auto": keep the order from depending on when its batches are pulled."""
        self.draw_within(seeded.PrivateAfterFirstBatch(self._sampler, self._dataset, salt))

    def draw_within(self, private: contextlib.AbstractContextManager[None] | None) -> None:
        """Pull batches inside this context, if the sampler may draw as it goes."""
        if private is None or self._iterable or seeded.draws_at_once(self._sampler):
            private = _AS_THEY_ARE
        self._private = private

    def start(self, saved: dict[str, Any] | None = None) -> None:
        """Make the sampler's iterator, as torch's loader does, and load any `saved` state."""
        self._loaded_state = saved or {}
        self._ahead = frozenset()
        saved = copy.deepcopy(saved) or {}
        for name, part in self._stateful_samplers().items():
            if name in saved:
                part.load_state_dict(saved[name])
                self.after_load()
        self._stateful = None
        self._last = SamplerPosition()
        self._peeked = []
        self._batcher = _Batcher()
        if torchdata_shuffle.is_state(saved.get("iterator")):
            self._batches = torchdata_shuffle.TorchdataShuffle(self._sampler, saved["iterator"])
        elif type(self._sampler) is BatchSampler and self._iterable:  # it gives None for ever
            self._batches = itertools.repeat([None] * self._sampler.batch_size)
        elif type(self._sampler) is BatchSampler:
            self._batches = self._batcher.batches(self._sampler, saved.get("inner iterator"))
        else:
            self._batches = iter(self._sampler)
            if "iterator" in saved:
                self._batches.load_state_dict(saved["iterator"])
        for _ in range(saved.get("batches since", 0)):  # torchdata's snapshot may be older
            next(self._batches, None)

    def seek(
        self, goal: SamplerPosition, checks: bool = True, old_checksum: bool = False
    ) -> SamplerPosition:
        """Drop the batches of indices up to `goal`, and return where the sampler then stands.

        Raises:
            ValueError: If the order is too short, or with `checks` if it is another one.
        """
        as_version_1 = 0
        if self._iterable or goal.state is not None:
            self._last = goal
        if "exhausted" in (goal.state or {}):
            next(self._batches, None)  # the short last batch, which takes the sampler to its end
            self._batches = iter(())
        while self._last.position < goal.position and (batch := self.pull()):
            if old_checksum:
                as_version_1 = checksum_of(batch.indices, as_version_1, as_version_1=True)
        is_same = goal.checksum in (self._last.checksum, as_version_1 or None, NO_CHECKSUM)
        if self._last.position != goal.position or (checks and not is_same):
            raise _not_repeated(goal)
        return self._last

    def peek(self, ahead: frozenset[int] = frozenset()) -> None:
        """Take the next batch now, while the generators are as the sampler first found them.

        From here on, the batches whose numbers are in `ahead` are left out.
        """
        self._ahead = ahead
        batch = self.pull()
        if batch is None and self._loaded_state and not self._last.position:
            self.start()  # its state from the end of the last epoch meant "nothing left"
            batch = self.pull()
        self._peeked = [batch] if batch else []

    def pull(self) -> IndexBatch | None:
        """Return the next batch of indices, or None at the end of the epoch."""
        if self._peeked:
            return self._peeked.pop()
        follows = self._last.position
        while True:
            try:
                if self._private is _AS_THEY_ARE:
                    indices = next(self._batches)
                else:
                    with self._private:
                        indices = next(self._batches)
            except StopIteration:
                return None
            if self._stateful is None:
                self._stateful = self._stateful_parts()
            if self._batched and type(indices) is not list and isinstance(indices, Iterator):
                indices = list(indices)
            position, checksum, state, samples = self._last
            if self._stateful:
                state = self._state_after(state)
            elif not self._iterable:
                checksum = checksum_of(indices, checksum)
            count = operator.length_hint(indices, 1) if self._batched else 1
            # `tuple.__new__` is the same as calling the class, without a Python call.
            last = tuple.__new__(SamplerPosition, (position + 1, checksum, state, samples + count))
            self._last = last
            if position + 1 not in self._ahead:
                key, first, step = self._seeds
                seeds = (key, first + samples * step, step)
                return tuple.__new__(IndexBatch, (indices, seeds, count, follows, last))

    def offset_after(self, old: Shard, offset: int, taken: SamplerPosition) -> int:
        """Return how many samples all ranks of a job of another size had taken."""
        assert self._sharded is not None
        indices = self._sharded.indices(old, offset)[: taken.samples]
        if checksum_of(indices, 0) != taken.checksum:
            raise _not_repeated(taken)
        return offset + len(indices) * old.replicas

    def divide_the_rest(self, offset: int) -> int:
        """Give only this rank's part of the order after `offset`.

        Returns how many batches fewer than a whole epoch's that is.
        """
        if self._sharded is None:
            return 0
        batches = self._sharded.batches(offset)
        self._batches = iter(batches)
        self._seeds = self._seeds._replace(first=self._seeds.first + offset)
        return len(self._sampler) - len(batches)

    def _state_after(self, before: dict[str, Any] | None) -> dict[str, Any]:
        if not self._batcher.exhausted:
            return _states(self._stateful or {})
        # A short last batch has run the sampler to its end, where one sampler's state means
        # "all again" and another's "nothing left". The state before that batch is plain.
        return (before or self._loaded_state) | {"exhausted": True}

    def _stateful_parts(self) -> dict[str, Any]:
        iterators = {"iterator": self._batches, "inner iterator": self._batcher.inner}
        return self._stateful_samplers() | {
            name: part for name, part in iterators.items() if is_stateful(part)
        }

    def _stateful_samplers(self) -> dict[str, Any]:
        sampler = self._sampler.sampler if type(self._sampler) is BatchSampler else self._sampler
        return {"sampler": sampler} if is_stateful(sampler) else {}


def _states(parts: dict[str, Any]) -> dict[str, Any]:
    try:
        return {name: copy.deepcopy(part.state_dict()) for name, part in parts.items()}
    except Exception as error:
        return unsaved("sampler", error)


def _not_repeated(goal: SamplerPosition) -> ReplayError:
    return ReplayError(
        f"Cannot resume: the sampler did not repeat the {goal.position} batches of indices "
        "that came before the saved state, so samples would be lost or repeated. Seed it "
        "as it was, or give it state_dict() and load_state_dict(). To start the epoch "
        "afresh instead, call load_state_dict({})."
    )
