"""The batches of indices of one epoch, in torch's order, and how to find a place in them again."""

import contextlib
import copy
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import data
from torch.utils.data import BatchSampler

from pinlane.loader.fetch.seeding import PrivateGenerators, Seeds, derive, seed_globals
from pinlane.loader.options import Options
from pinlane.loader.resume import checksums, hugging_face
from pinlane.loader.resume.position import Position, SamplerPosition, is_stateful, unsaved
from pinlane.loader.resume.shards import ShardedOrder

_DRAW_AT_ONCE = (
    *(BatchSampler, data.SequentialSampler, data.RandomSampler, data.DistributedSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler, list, tuple, range),
)
"""Samplers that use the global generators for their first index only, if at all."""
_AS_THEY_ARE = contextlib.nullcontext()


class Draw(NamedTuple):
    """The indices of one batch, and where the sampler stood after giving them."""

    indices: Any
    sampler: SamplerPosition
    seeds: Seeds
    samples: int
    """How many indices it has."""


class _Batcher:
    """What BatchSampler does, but that hides the sampler's iterator, which may have a state.

    It is apart from `Order`, whose own generator would make a cycle that outlives a `break`.
    """

    inner: Any = None
    exhausted = False

    def batches(self, sampler: BatchSampler, saved: Any) -> Iterator[list[Any]]:
        size, drop_last = sampler.batch_size, sampler.drop_last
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
        self._iterable, self._batched = options.fetch.iterable, options.fetch.batched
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
        self._batches: Iterator[Any] = iter(())
        self._batcher = _Batcher()
        self._stateful: dict[str, Any] | None = None
        self._peeked: list[Draw] = []
        self._position = Position()
        self._last = SamplerPosition()

    def epochs(self) -> list[int]:
        """The epoch of each sampler that has `set_epoch`."""
        return [part.epoch for part in self._with_epochs()]

    def set_epochs(self, epochs: list[int]) -> None:
        for part, epoch in zip(self._with_epochs(), epochs, strict=False):
            part.set_epoch(epoch)

    def sampler_state(self) -> dict[str, Any] | None:
        """Between epochs, when there is no iterator to ask."""
        return _states(self._stateful_samplers()) or None

    def key_samples(self, key: int, ranks: int, rank: int) -> None:
        """Give this epoch's samples seeds from `key`. A sampler's own ranks come before these."""
        for part in self._chain:
            if all(type(getattr(part, name, None)) is int for name in ("num_replicas", "rank")):
                ranks, rank = part.num_replicas, part.rank
                break
        self._seeds = Seeds(key, rank, ranks).from_place(
            hugging_face.samples_skipped(self._sampler)
        )

    def start_seeded(self, seed: int, position: Position) -> None:
        """Go to `position` in an order that depends only on `seed`. No generator is changed."""
        self._private = PrivateGenerators(self.generators)
        with self._private:
            seed_globals(seed)
            for generator in dict.fromkeys(self.generators):
                # Ranks often differ only in the seed of their sampler's own generator.
                own = generator not in (self._loader_generator, torch.default_generator)
                generator.manual_seed(derive(seed, generator.initial_seed()) if own else seed)
            private, self._private = self._private, _AS_THEY_ARE
            self.start(position.delivered.sampler.state)
            self.follow(position)
            self.seek()
        if self.generators or not (
            self._iterable or all(type(part) in _DRAW_AT_ONCE for part in self._chain)
        ):
            self._private = private

    def start(self, saved: dict[str, Any] | None = None) -> None:
        """torch's `iter(index_sampler)`."""
        saved = copy.deepcopy(saved) or {}
        for name, part in self._stateful_samplers().items():
            if name in saved:
                part.load_state_dict(saved[name])
        self._stateful, self._last, self._peeked = None, SamplerPosition(), []
        self._batcher = _Batcher()
        if type(self._sampler) is BatchSampler:
            self._batches = self._batcher.batches(self._sampler, saved.get("inner iterator"))
        else:
            self._batches = iter(self._sampler)
            if "iterator" in saved:
                self._batches.load_state_dict(saved["iterator"])

    def follow(self, position: Position) -> None:
        """Draw for this epoch from now on."""
        self._position = position

    def seek(self) -> None:
        """Skip what has been delivered. Draws indices, and fetches no sample."""
        position = self._position
        if self._sharded is not None and (position.resized_from or position.offset):
            self._divide_the_rest(self._sharded)
        goal, old_checksum = position.delivered.sampler, 0
        if self._iterable or goal.state is not None:
            self._last = goal
        if "exhausted" in (goal.state or {}):
            next(self._batches, None)  # the short last batch, which takes the sampler to its end
            self._batches = iter(())
        while self._last.position < goal.position and (drawn := self._draw()):
            if position.old_checksum:
                old_checksum = checksums.of_keys(drawn.indices, old_checksum, as_version_1=True)
        is_same = goal.checksum in (self._last.checksum, old_checksum or None)
        if self._last.position != goal.position or not (is_same or position.other_rank):
            raise _not_repeated(goal)
        position.delivered = position.delivered._replace(sampler=self._last)
        position.old_checksum = False
        # Drawn now, while the generators are as they were when the sampler first used them.
        drawn = self._draw()
        if drawn is None and goal.state is not None and not goal.position:
            self.start()  # its state from the end of the last epoch meant "nothing left"
            drawn = self._draw()
        self._peeked = [drawn] if drawn else []

    def pull(self) -> Draw | None:
        """The next batch of indices, or None."""
        while drawn := self._peeked.pop() if self._peeked else self._draw():
            delivered = self._position.delivered
            if drawn.sampler.position not in delivered.ahead:
                return drawn
            self._position.delivered = delivered.reaching(drawn.sampler)  # before the resume
        return None

    def _divide_the_rest(self, sharded: ShardedOrder) -> None:
        """Draw only what the ranks had not taken when the job changed its size."""
        position, taken = self._position, self._position.delivered.sampler
        if (old := position.resized_from) is not None:
            indices = sharded.indices(old, position.offset)[: taken.samples]
            if checksums.of_keys(indices, 0) != taken.checksum:
                raise _not_repeated(taken)
            position.offset += len(indices) * old.replicas
        batches = sharded.batches(position.offset)
        if old is not None:
            yielded = len(self._sampler) - len(batches)  # so that it reaches len() as ever
            position.delivered = position.delivered._replace(
                sampler=SamplerPosition(), yielded=yielded
            )
        self._batches, position.resized_from = iter(batches), None
        self._seeds = self._seeds._replace(first=self._seeds.first + position.offset)

    def _draw(self) -> Draw | None:
        if self._stateful is None and self._position.at_first_pull is not None:
            # Without workers, a `set_epoch` that comes after `iter()` still counts.
            self._position.at_first_pull.setdefault("sampler_epochs", self.epochs())
        try:
            if self._private is _AS_THEY_ARE:
                indices = next(self._batches)
            else:
                with self._private:
                    indices = next(self._batches)
        except StopIteration:
            return None
        if self._stateful is None:
            iterators = {"iterator": self._batches, "inner iterator": self._batcher.inner}
            self._stateful = self._stateful_samplers() | {
                name: part for name, part in iterators.items() if is_stateful(part)
            }
        if self._batched and isinstance(indices, Iterator):
            indices = list(indices)
        position, checksum, before, samples = self._last
        state = None
        if self._stateful and self._batcher.exhausted:
            # A short last batch has run the sampler to its end, where one sampler's state means
            # "all again" and another's "nothing left". The state before that batch is plain.
            before = before or self._position.delivered.sampler.state or {}
            state = before | {"exhausted": True}
        elif self._stateful:
            state = _states(self._stateful)
        elif not self._iterable:
            checksum = checksums.of_keys(indices, checksum)
        count = operator.length_hint(indices, 1) if self._batched else 1
        self._last = SamplerPosition(position + 1, checksum, state, samples + count)
        return Draw(indices, self._last, self._seeds.from_place(samples), count)

    def _stateful_samplers(self) -> dict[str, Any]:
        sampler = self._sampler.sampler if type(self._sampler) is BatchSampler else self._sampler
        return {"sampler": sampler} if is_stateful(sampler) else {}

    def _with_epochs(self) -> list[Any]:
        return [
            part
            for part in self._chain
            if hasattr(part, "set_epoch") and type(getattr(part, "epoch", None)) is int
        ]


def set_epoch(options: Options, epoch: int) -> None:
    """Tell the dataset and the samplers, where they have the method."""
    _tell([*_datasets_in(options.fetch.dataset), *sampler_chain(options.index_sampler)], epoch)


def set_dataset_epoch(dataset: Any, epoch: int) -> None:
    """Tell a worker's copy of the dataset."""
    _tell(_datasets_in(dataset), epoch)


def _tell(parts: Iterable[Any], epoch: int) -> None:
    for part in {id(part): part for part in parts}.values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def _datasets_in(dataset: Any) -> Iterator[Any]:
    """The datasets inside torch's wrappers. One with its own `set_epoch` answers for its parts."""
    if callable(getattr(dataset, "set_epoch", None)):
        yield dataset
    elif isinstance(dataset, data.Subset):
        yield from _datasets_in(getattr(dataset, "dataset", None))
    elif isinstance(dataset, data.ConcatDataset | data.ChainDataset | data.StackDataset):
        parts = getattr(dataset, "datasets", ())
        if isinstance(parts, list | tuple | dict):  # a ChainDataset's generator would be used up
            for part in parts.values() if isinstance(parts, dict) else parts:
                yield from _datasets_in(part)


def sampler_chain(sampler: Any, depth: int = 8) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    yield sampler
    for name in ("batch_sampler", "sampler"):
        if depth and (inner := getattr(sampler, name, None)) is not None:
            yield from sampler_chain(inner, depth - 1)


def _states(parts: dict[str, Any]) -> dict[str, Any]:
    try:
        return {name: copy.deepcopy(part.state_dict()) for name, part in parts.items()}
    except Exception as error:
        return unsaved("sampler", error)


def _not_repeated(goal: SamplerPosition) -> ValueError:
    return ValueError(
        f"Cannot resume: the sampler did not repeat the {goal.position} batches of indices "
        "that came before the saved state, so samples would be lost or repeated. Seed it "
        "as it was, or give it state_dict() and load_state_dict(). To start the epoch "
        "afresh instead, call load_state_dict({})."
    )
