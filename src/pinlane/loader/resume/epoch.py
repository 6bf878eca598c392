"""Starting an epoch with torch's sequence of draws, or replaying the start of a saved one."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe
from torch.utils.data.graph_settings import apply_random_seed

from pinlane.loader.fetch.seeding import derive
from pinlane.loader.options import DrawnSeed, Options
from pinlane.loader.resume import hugging_face, randomness, repeats
from pinlane.loader.resume.order import Order, set_epoch
from pinlane.loader.resume.position import (
    DatasetState,
    Delivered,
    Position,
    SamplerPosition,
    WorkerPosition,
)
from pinlane.loader.resume.randomness import RngState
from pinlane.system.warn import warn


class World(NamedTuple):
    """This process's place in a distributed job."""

    size: int
    rank: int


def world() -> World:
    if dist.is_available() and dist.is_initialized():
        return World(dist.get_world_size(), dist.get_rank())
    return World(1, 0)


def dataset_copies(options: Options) -> int:
    """How many positions in the dataset an epoch has."""
    return 1 if options.shares_batches else max(options.num_workers, 1)


class Epochs:
    """Starts the epochs of one iterator, of which there are many with persistent workers."""

    def __init__(self, options: Options) -> None:
        self.order = Order(options)
        self.base_seed: int | None = None
        self.datapipe_seed: int | None = None
        self._dataset = options.fetch.dataset
        self._generator = options.generator
        self._workers = options.num_workers
        self._iterable = options.fetch.iterable
        self._group: Any = None
        self._options = options

    @contextlib.contextmanager
    def begin(self, last: Position, saved: Position | None) -> Iterator[Position]:
        """The body runs with the generators as they were at the saved epoch's first pull."""
        position = saved or self.upcoming(last)
        if saved is not None:
            self._warn_of_refetching(saved)
            self._warn_of_later_epoch(saved, last)
        self._number(position, last.next_epoch)
        if position.seed is not None:
            self._begin_seeded(position)
            yield position
            return
        if saved is None:
            position.begun, position.sampler_epochs = True, self.order.epochs()
            if position.rewind is not None and position.at_iter is not None:
                randomness.restore(position.at_iter)
            self._draw(position, None)
            yield position
            return
        ambient = randomness.capture()
        afterwards: RngState | None = ambient
        try:
            afterwards = self._replay(saved, ambient)
            if afterwards is ambient:
                saved.rewind = repeats.watch(saved.epoch_starts, randomness.capture())
            yield saved
        finally:
            if afterwards is not None:
                randomness.restore(afterwards, but=saved.dataset_generators)

    def before_pull(self, position: Position) -> None:
        """Without workers: note the generators that the sampler's first draw will use."""
        if self._options.extra.track_rng:
            position.fetch_began = position.delivered.workers[0].batches, randomness.capture()
        if position.at_first_pull is None and not position.with_workers:
            position.at_first_pull = randomness.capture(self.order.generators)

    def _number(self, position: Position, asked: int | None) -> None:
        """Settle the epoch's number: the one asked for, else the sampler's if that was set."""
        if not position.begun and asked is not None:
            position.epoch, position.epoch_was_set = asked, True
        elif position.resumed and position.epoch_was_set:
            set_epoch(self._options, position.epoch)
        self.order.set_epochs(position.sampler_epochs)
        position.sampler_epochs = self.order.epochs()
        for sampler_epoch in position.sampler_epochs[:1]:
            if not (position.begun or position.epoch_was_set) and (
                sampler_epoch != position.sampler_epoch
            ):
                position.epoch = sampler_epoch
            position.sampler_epoch = sampler_epoch
        if position.resumed:
            hugging_face.go_to_saved_epoch(self._dataset, position.delivered.workers)

    def _begin_seeded(self, position: Position) -> None:
        """With `seed=` nothing is drawn from the trainer's generators, and so nothing replayed."""
        key, place = derive(position.seed, position.epoch), world()
        if hugging_face.is_common_stream(self._dataset):
            place = World(1, 0)
        if position.resumed and position.at_iter is not None and self.order.generators:
            ambient = randomness.capture()
            randomness.restore(position.at_iter, self.order.generators)  # for their initial seeds
            randomness.restore(ambient)
        self.base_seed = derive(key, "workers", place.rank) >> 1
        if isinstance(self._dataset, IterDataPipe):
            self.datapipe_seed = derive(key, "datapipe")
            seed_datapipe(self._dataset, self.datapipe_seed)
        self.order.key_samples(key, *place)
        self.order.start_seeded(derive(key, "order"), position)
        if position.rng is not None:
            randomness.restore(position.rng)
        position.begun, position.rng = True, None

    def _replay(self, saved: Position, ambient: RngState) -> RngState | None:
        """Returns what the global generators are to be afterwards; None to leave them be."""
        assert saved.at_iter is not None
        generators, when_saved = self.order.generators, saved.at_iter
        pulled = saved.begun and (saved.with_workers or saved.delivered.sampler.position > 0)
        randomness.restore(saved.at_iter, generators)
        self.base_seed = saved.base_seed
        self._draw(saved, saved.delivered.sampler.state)
        if saved.at_first_pull is not None:
            randomness.restore(saved.at_first_pull, generators)
            self.order.set_epochs(saved.at_first_pull.get("sampler_epochs", []))
        elif not saved.with_workers:
            if saved.begun and saved.rng is not None:
                randomness.restore(saved.rng)
            saved.at_first_pull = randomness.capture(generators)
            when_saved = saved.at_first_pull if saved.begun else when_saved
        self.order.seek()
        tracked, saved.rng = saved.rng, None
        saved.begun = True
        if pulled:
            return tracked or ambient
        # These draws were still to come when the state was saved. Generators that have been put
        # back to that moment, by us or by the trainer, must count them.
        return None if tracked or randomness.same_globals(ambient, when_saved) else ambient

    def upcoming(self, last: Position) -> Position:
        """An epoch that would begin now, after `last`."""
        workers, sampler = (WorkerPosition(),) * dataset_copies(self._options), SamplerPosition()
        if last.finished:  # a state from the middle of an abandoned epoch would skip samples
            sampler = SamplerPosition(state=self.order.sampler_state())
            datasets_live_on = self.base_seed is not None or not self._workers
            if last.delivered.workers and datasets_live_on:
                ended = last.with_dataset_state().delivered.workers
                workers = tuple(WorkerPosition(start=carried_over(worker)) for worker in ended)
        at_iter = randomness.capture(self.order.generators)
        if last.rewind is not None:
            at_iter = repeats.avoid(last.rewind, at_iter)
        seed = self._options.extra.seed
        if isinstance(seed, DrawnSeed) and last.seed is not None:
            seed = last.seed
        return Position(
            Delivered(workers, sampler),
            epoch=last.epoch + 1 if last.next_epoch is None else last.next_epoch,
            epoch_was_set=last.next_epoch is not None,
            sampler_epoch=last.sampler_epoch,
            seed=None if seed is None else int(seed),
            base_seed=self.base_seed,
            at_iter=at_iter,
            with_workers=self._workers > 0,
            epoch_starts=repeats.with_epoch(last.epoch_starts, at_iter) if seed is None else [],
            rewind=last.rewind,
        )

    def _draw(self, position: Position, sampler_state: dict[str, Any] | None) -> None:
        """Make the calls and draws of torch's `iter()`, in its order."""
        first_seed = None
        if self.base_seed is None:
            first_seed = self.datapipe_seed = self._seed_datapipe()
            self.order.start(None if position.with_workers else sampler_state)
            self.base_seed = randomness.draw_seed(self._generator)
        if position.salt:
            self.base_seed = derive(self.base_seed, position.salt) >> 1
        if position.with_workers:  # torch drops its first iterator here
            self.order.start(sampler_state)
            seed = self._seed_datapipe()
            # New workers get the first seed.
            self.datapipe_seed = seed if first_seed is None else first_seed
        self.order.key_samples(derive(self.base_seed, position.epoch), *world())
        self.order.follow(position)

    def _seed_datapipe(self) -> int | None:
        if not isinstance(self._dataset, IterDataPipe):
            return None
        if self._group is None and dist.is_available() and dist.is_initialized():
            self._group = dist.new_group(backend="gloo")
        seed = torch.tensor(randomness.draw_seed(self._generator))
        if self._group is not None:
            dist.broadcast(seed, src=0, group=self._group)
        seed_datapipe(self._dataset, int(seed))
        return int(seed)

    def _warn_of_later_epoch(self, saved: Position, last: Position) -> None:
        """A loop that left its epoch before the loader ended it has saved the rest of that one."""
        if last.next_epoch is not None and saved.epoch_was_set:
            asked, was = last.next_epoch, saved.epoch
        elif (now := self.order.epochs()) and now[0] != last.sampler_epoch:
            at_first_pull = (saved.at_first_pull or {}).get("sampler_epochs")
            asked, was = now[0], (at_first_pull or saved.sampler_epochs or now)[0]
        else:
            return
        if saved.begun and asked > was:
            warn(
                f"set_epoch({asked}) was called, but the loaded state is from inside epoch {was}, "
                f"after {saved.delivered.yielded} batches. This pass gives only the rest of that "
                f"epoch. To begin epoch {asked} instead, call load_state_dict({{}}) first."
            )

    def _warn_of_refetching(self, saved: Position) -> None:
        workers = saved.delivered.workers
        batches = sum(w.batches for w in workers if not (w.exhausted() or w.resumable()))
        if self._iterable and batches:
            warn(
                f"The iterable dataset has no state_dict(), so resuming fetches and drops "
                f"{batches} batches, which is right only if it repeats "
                "its order. Give it state_dict() and load_state_dict()."
            )


def carried_over(worker: WorkerPosition) -> DatasetState | None:
    """What a dataset that was read to its end takes into the next epoch."""
    last = worker.now or worker.start or {}
    names = ["dataset", "own_iterator", "rng", "error"]
    if worker.behind():  # only a map-style dataset can be brought to its end by a replay
        if not (since := last.get("since", [])[: worker.behind()]) or since[0][0] is None:
            return None
        last, names = last | {"since": since}, [*names, "since", "replay_rng"]
    return {name: last[name] for name in names if name in last} or None


def seed_datapipe(datapipe: Any, seed: int) -> None:
    apply_random_seed(datapipe, torch.Generator().manual_seed(seed))
