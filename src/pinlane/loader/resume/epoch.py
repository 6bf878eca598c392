"""Starting an epoch with torch's sequence of draws, or replaying the start of a saved one."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe
from torch.utils.data.graph_settings import apply_random_seed

from pinlane.loader.options import Options
from pinlane.loader.resume import hugging_face, randomness, repeats
from pinlane.loader.resume.position import (
    DatasetState,
    Delivered,
    EpochStart,
    Progress,
    WorkerPosition,
)
from pinlane.loader.resume.randomness import RngState
from pinlane.loader.sampling import frameworks
from pinlane.loader.sampling.order import Order, SamplerPosition
from pinlane.loader.sampling.parts import set_epoch
from pinlane.loader.sampling.seeds import derive, with_old_rules
from pinlane.system.warn import warn


class World(NamedTuple):
    """This process's place in a distributed job."""

    size: int
    rank: int


_ALONE = World(1, 0)


def world() -> World:
    if dist.is_available() and dist.is_initialized():
        return World(dist.get_world_size(), dist.get_rank())
    return World(1, 0)


class WorkerEpoch(NamedTuple):
    """What a worker must know of an epoch."""

    epoch: int
    epoch_was_set: bool
    """Whether the dataset's `set_epoch` is to be called."""
    base_seed: int
    datapipe_seed: int | None


def dataset_copies(options: Options) -> int:
    """How many positions in the dataset an epoch has."""
    return 1 if options.any_worker else max(options.num_workers, 1)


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
    def begin(
        self, last: Progress, asked: int | None, saved: Progress | None
    ) -> Iterator[Progress]:
        """Begin the epoch after `last`, or the `saved` one. `asked` is from `loader.set_epoch`.

        The body runs with the generators as they were at the saved epoch's first pull.
        """
        progress = saved or self.upcoming(last, asked)
        if saved is not None:
            self._warn_of_refetching(saved)
            self._warn_of_later_epoch(saved, last, asked)
        if isinstance(progress.start.seed, int):
            number = frameworks.epoch_to_begin(self._dataset, is_first=last.start.epoch < 0)
            if number is not None and saved is None and asked is None:
                progress.start = replace(progress.start, epoch=number)
        self._number(progress, asked)
        start = progress.start
        if isinstance(start.seed, int):
            self._begin_seeded(progress)
            yield progress
            return
        if saved is None:
            progress.begun = True
            if start.rewind is not None and start.at_iter is not None:
                randomness.restore(start.at_iter)
            self._start_order(start, None)
            if start.seed == "auto":
                self.order.peek()
            yield progress
            return
        ambient = randomness.capture()
        afterwards: RngState | None = ambient
        try:
            afterwards = self._replay(saved, ambient)
            if afterwards is ambient:
                rewind = repeats.watch(start.epoch_starts, randomness.capture())
                saved.start = replace(saved.start, rewind=rewind)
            yield saved
        finally:
            if afterwards is not None:
                randomness.restore(afterwards, but=saved.dataset_generators)

    def for_workers(self, progress: Progress) -> WorkerEpoch:
        """Return what to tell the workers of the epoch that has just begun."""
        assert self.base_seed is not None
        start = progress.start
        return WorkerEpoch(start.epoch, start.epoch_was_set, self.base_seed, self.datapipe_seed)

    def _number(self, progress: Progress, asked: int | None) -> None:
        """Settle the epoch's number: the one asked for, else the sampler's if that was set."""
        start = progress.start
        if not progress.begun and asked is not None:
            start = replace(start, epoch=asked, epoch_was_set=True)
        elif progress.loaded and start.epoch_was_set:
            set_epoch(self._options, start.epoch)
        self.order.set_epochs(start.sampler_epochs)
        if epochs := self.order.epochs():
            if not (progress.begun or start.epoch_was_set) and epochs[0] != start.sampler_epoch:
                start = replace(start, epoch=epochs[0])
            start = replace(start, sampler_epochs=tuple(epochs), sampler_epoch=epochs[0])
        progress.start = start
        if progress.loaded:
            hugging_face.go_to_saved_epoch(self._dataset, progress.delivered.workers)

    def _begin_seeded(self, progress: Progress) -> None:
        """With `seed=` nothing is drawn from the trainer's generators, and so nothing replayed."""
        start, loaded = progress.start, progress.loaded
        key, place = derive(start.seed, start.epoch), world()
        if hugging_face.is_common_stream(self._dataset):
            place = World(1, 0)
        if loaded and start.at_iter is not None and self.order.generators:
            randomness.restore_others(start.at_iter, self.order.generators)  # their initial seeds
        self.base_seed = derive(key, "workers", place.rank) >> 1
        if isinstance(self._dataset, IterDataPipe):
            self.datapipe_seed = derive(key, "datapipe")
            seed_datapipe(self._dataset, self.datapipe_seed)
        self.order.key_samples(with_old_rules(key) if start.old_seeds else key, *place)

        def begin() -> None:
            self.order.start(progress.delivered.sampler.state)
            self._seek(progress)

        # pinlane 0.2 gave all ranks one order.
        self.order.start_seeded(
            derive(key, "order"), begin, *(_ALONE if start.old_seeds else place)
        )
        if loaded and loaded.rng is not None:
            randomness.restore(loaded.rng)
        progress.begun = True

    def _replay(self, saved: Progress, ambient: RngState) -> RngState | None:
        """Return the state that the global generators are to get afterwards, or None."""
        start = saved.start
        assert start.at_iter is not None
        generators = self.order.generators
        when_saved = start.at_iter
        tracked = saved.loaded.rng if saved.loaded else None
        pulled = saved.begun and (start.with_workers or saved.delivered.sampler.position > 0)
        randomness.restore(start.at_iter, generators)
        self.base_seed = start.base_seed
        self._start_order(start, saved.delivered.sampler.state)
        if saved.at_first_pull is not None:
            randomness.restore(saved.at_first_pull, generators)
            self.order.set_epochs(saved.at_first_pull.get("sampler_epochs", []))
        elif not start.with_workers:
            if saved.begun and tracked is not None:
                randomness.restore(tracked)
            self.note_first_pull(saved)
            when_saved = saved.at_first_pull if saved.begun else when_saved
        self._seek(saved)
        saved.begun = True
        if pulled:
            return tracked or ambient
        # These draws were still to come when the state was saved. Generators that have been put
        # back to that moment, by us or by the trainer, must count them.
        return None if tracked or randomness.same_globals(ambient, when_saved) else ambient

    def note_first_pull(self, progress: Progress) -> None:
        """Without workers: note the generators that the sampler's first draw will use."""
        # A `set_epoch` that comes after `iter()` still counts then.
        epochs = {"sampler_epochs": self.order.epochs()}
        progress.at_first_pull = randomness.capture(self.order.generators) | epochs

    def _seek(self, progress: Progress) -> None:
        """Take the order past what has been delivered. It fetches no sample."""
        if (loaded := progress.loaded) is None:
            self.order.peek()
            return
        delivered, offset = progress.delivered, progress.start.offset
        if loaded.resized_from is not None:
            offset = self.order.offset_after(loaded.resized_from, offset, delivered.sampler)
            progress.start = replace(progress.start, offset=offset)
            yielded = self.order.divide_the_rest(offset)  # so that it reaches len() as ever
            delivered = delivered._replace(sampler=SamplerPosition(), yielded=yielded)
        elif offset:
            self.order.divide_the_rest(offset)
        reached = self.order.seek(delivered.sampler, not loaded.other_rank, loaded.old_checksum)
        progress.delivered = delivered._replace(sampler=reached)
        self.order.peek(loaded.ahead)

    def upcoming(self, last: Progress, asked: int | None) -> Progress:
        """Return an epoch that would begin now, after `last`."""
        workers, sampler = (WorkerPosition(),) * dataset_copies(self._options), SamplerPosition()
        if last.finished:  # a state from the middle of an abandoned epoch would skip samples
            sampler = SamplerPosition(state=self.order.sampler_state())
            datasets_live_on = self.base_seed is not None or not self._workers
            if last.delivered.workers and datasets_live_on:
                ended = last.with_dataset_state().delivered.workers
                workers = tuple(WorkerPosition(start=carried_over(worker)) for worker in ended)
        before = last.start
        at_iter = randomness.capture(self.order.generators)
        if before.rewind is not None:
            at_iter = repeats.avoid(before.rewind, at_iter)
        seed = self._options.extra.seed
        draws = seed is None or seed == "auto"
        start = EpochStart(
            epoch=before.epoch + 1 if asked is None else asked,
            epoch_was_set=asked is not None,
            sampler_epoch=before.sampler_epoch,
            seed=seed if seed is None or seed == "auto" else int(seed),
            base_seed=self.base_seed,
            at_iter=at_iter,
            with_workers=self._workers > 0 or seed == "auto",
            epoch_starts=repeats.with_epoch(before.epoch_starts, at_iter) if draws else (),
            rewind=before.rewind,
        )
        return Progress(start, Delivered(workers, sampler))

    def _start_order(self, start: EpochStart, sampler_state: dict[str, Any] | None) -> None:
        """Make the calls and draws of torch's `iter()`, in its order."""
        first_seed = None
        is_auto = start.seed == "auto"  # it draws in each epoch, and as if there were workers
        if self.base_seed is None or is_auto:
            first_seed = self.datapipe_seed = self._seed_datapipe()
            self.order.start(None if start.with_workers else sampler_state)
            self.base_seed = randomness.draw_seed(self._generator)
        if is_auto and hugging_face.is_common_stream(self._dataset):
            self.base_seed = self._of_first_rank(self.base_seed)
        key = derive(self.base_seed, "samples")
        if start.salt:
            self.base_seed = derive(self.base_seed, start.salt) >> 1
        if start.with_workers:  # torch drops its first iterator here
            self.order.start(sampler_state)
            seed = self._seed_datapipe()
            # New workers get the first seed.
            self.datapipe_seed = seed if first_seed is None else first_seed
        self.order.key_samples(key if is_auto else derive(self.base_seed, start.epoch), *world())
        if is_auto:  # Ranks that share an order may have drawn different keys.
            self.order.draw_later_batches_in_private(key if world().size == 1 else start.epoch)

    def _seed_datapipe(self) -> int | None:
        if not isinstance(self._dataset, IterDataPipe):
            return None
        seed = self._of_first_rank(randomness.draw_seed(self._generator))
        seed_datapipe(self._dataset, seed)
        return seed

    def _of_first_rank(self, seed: int) -> int:
        """For ranks that each keep a part of one stream. All of them must call this."""
        if self._group is None and dist.is_available() and dist.is_initialized():
            self._group = dist.new_group(backend="gloo")
        shared = torch.tensor(seed)
        if self._group is not None:
            dist.broadcast(shared, src=0, group=self._group)
        return int(shared)

    def _warn_of_later_epoch(self, saved: Progress, last: Progress, asked: int | None) -> None:
        """A loop that left its epoch before the loader ended it has saved the rest of that one."""
        if asked is not None and saved.start.epoch_was_set:
            was = saved.start.epoch
        elif (now := self.order.epochs()) and now[0] != last.start.sampler_epoch:
            at_first_pull = (saved.at_first_pull or {}).get("sampler_epochs")
            asked, was = now[0], (at_first_pull or saved.start.sampler_epochs or now)[0]
        else:
            return
        if saved.begun and asked > was:
            warn(
                f"set_epoch({asked}) was called, but the loaded state is from inside epoch {was}, "
                f"after {saved.delivered.yielded} batches. This pass gives only the rest of that "
                f"epoch. To begin epoch {asked} instead, call load_state_dict({{}}) first."
            )

    def _warn_of_refetching(self, saved: Progress) -> None:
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
