"""Starting an epoch with torch's sequence of draws, or replaying the start of a saved one."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe
from torch.utils.data.graph_settings import apply_random_seed

from pinlane.loader.options import Options
from pinlane.loader.replay import hugging_face, randomness
from pinlane.loader.replay.holdings import Holdings
from pinlane.loader.replay.randomness import RngState
from pinlane.loader.replay.worker_position import WorkerPosition, all_carried_over
from pinlane.loader.resume import repeats
from pinlane.loader.resume.position import Delivered, EpochStart, Progress
from pinlane.loader.resume.sampler_contents import SamplerContents
from pinlane.loader.sampling import frameworks
from pinlane.loader.sampling.order import Order, SamplerPosition
from pinlane.loader.sampling.parts import epoch_of, set_dataset_epoch, set_sampler_epoch
from pinlane.loader.sampling.seeds import derive, with_old_rules
from pinlane.loader.stateful import ReplayError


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
    is_auto: bool
    """Whether `seed` is "auto", so that each epoch has a new `base_seed`."""
    old_seeds: bool
    """Whether the epoch began under pinlane 0.2, whose seed overrode `worker_init_fn`'s."""

    def stream_seed(self, worker: int) -> int:
        """Return the seed of a worker's pass. With "auto" it follows torch's generator alone."""
        return derive(self.base_seed, 0 if self.is_auto else self.epoch, worker)


def dataset_copies(options: Options) -> int:
    """How many positions in the dataset an epoch has."""
    return 1 if options.any_worker else max(options.num_workers, 1)


class Epochs:
    """Starts the epochs of one iterator, of which there are many with persistent workers."""

    def __init__(self, options: Options) -> None:
        self.order = Order(options)
        self.sampler = SamplerContents(options)
        self.holdings = Holdings(options.fetch.dataset)
        """Of the trainer's own copy of the dataset."""
        self.base_seed: int | None = None
        self.datapipe_seed: int | None = None
        self._dataset = options.fetch.dataset
        self._generator = options.generator
        self._workers = options.num_workers
        self._group: Any = None
        self._peeks = True
        self._options = options

    @contextlib.contextmanager
    def begin(
        self, last: Progress, asked: int | None, saved: Progress | None
    ) -> Iterator[Progress]:
        """Begin the epoch after `last`, or the `saved` one. `asked` is from `loader.set_epoch`.

        The body runs with the generators as they were at the saved epoch's first pull.
        """
        progress = saved or self.upcoming(last, asked)
        self.order.after_load = lambda: None
        if isinstance(progress.start.seed, int):
            number = frameworks.epoch_to_begin(self._dataset, is_first=last.start.epoch < 0)
            if number is not None and saved is None and asked is None:
                progress.start = replace(progress.start, epoch=number)
        self._number(progress, asked)
        if saved is not None:
            self._restore_dataset(saved, asked)
        with self._begin(progress, saved):
            yield progress

    def pass_over(self, saved: Progress) -> None:
        """Leave the sampler and the generators as the saved epoch had left them."""
        assert saved.loaded is not None
        # Without workers, a loop that counts its batches never takes the sampler to its end.
        self._peeks = saved.start.with_workers or not saved.loaded.was_dropped
        self._peeks |= saved.delivered.sampler.state is not None
        self._number(saved, None)
        # No sample depends on it, so the order need not repeat.
        with contextlib.suppress(ReplayError), self._begin(saved, saved):
            pass

    @contextlib.contextmanager
    def _begin(self, progress: Progress, saved: Progress | None) -> Iterator[None]:
        start = progress.start
        if isinstance(start.seed, int):
            self._begin_seeded(progress)
            yield
            return
        if saved is None:
            progress.begun = True
            if start.rewind is not None and start.at_iter is not None:
                randomness.restore(start.at_iter)
            self._start_order(start, None)
            if start.seed == "auto":
                self.order.peek()
            yield
            return
        ambient = randomness.capture()
        afterwards: RngState | None = ambient
        try:
            afterwards = self._replay(saved, ambient)
            if afterwards is ambient:
                rewind = repeats.watch(start.epoch_starts, randomness.capture())
                saved.start = replace(saved.start, rewind=rewind)
                if start.seed is None and saved.delivered.sampler.state is None:
                    self.order.draw_within(repeats.ReplayedDraws(start.at_iter, rewind, ambient))
            yield
        finally:
            if afterwards is not None:
                randomness.restore(afterwards, but=saved.dataset_generators)

    def for_workers(self, progress: Progress) -> WorkerEpoch:
        """Return what to tell the workers of the epoch that has just begun."""
        assert self.base_seed is not None
        start = progress.start
        seeds = (self.base_seed, self.datapipe_seed)
        is_auto = start.seed == "auto"
        return WorkerEpoch(start.epoch, start.epoch_was_set, *seeds, is_auto, start.old_seeds)

    def _number(self, progress: Progress, asked: int | None) -> None:
        """Settle the epoch's number: the one asked for, else the sampler's if that was set."""
        start = progress.start
        if not progress.begun and asked is not None:
            start = replace(start, epoch=asked, epoch_was_set=True)
        elif progress.loaded and start.epoch_was_set and asked != start.epoch:
            if not self.order.epochs():  # the others are set below, and only if they differ
                set_sampler_epoch(self._options, start.epoch)
            elif not progress.begun:
                self.order.set_epochs([max(start.epoch, now) for now in self.order.epochs()])
        if progress.begun:
            self.order.set_epochs(start.sampler_epochs)
        else:  # a later `set_epoch` wins
            self.order.set_epochs(list(map(max, start.sampler_epochs, self.order.epochs())))
        if progress.loaded:
            start = self._restore_sampler(progress, start, asked)
        if epochs := self.order.epochs():
            if not (progress.begun or start.epoch_was_set) and epochs[0] != start.sampler_epoch:
                start = replace(start, epoch=epochs[0])
            start = replace(start, sampler_epochs=tuple(epochs), sampler_epoch=epochs[0])
        progress.start = start

    def _restore_sampler(self, saved: Progress, start: EpochStart, asked: int | None) -> EpochStart:
        """A state from between epochs has done most of this when it was loaded."""
        assert saved.loaded is not None
        assert start.at_iter is not None
        contents = start.at_iter.get("sampler")
        epochs = self.order.epochs()
        saved_epochs = (
            [epoch for epoch in contents["epochs"] if epoch is not None] if contents else []
        )
        # If it was saved after `set_epoch`, the script has now called that a second time.
        if saved.begun or (
            epochs == saved_epochs and epochs[:1] not in ([], [start.sampler_epoch])
        ):
            self.sampler.restore(contents, saved.loaded.other_rank)
        if not saved.delivered.sampler.position and (
            contents or saved.begun or epochs[:1] != [start.sampler_epoch]
        ):
            # The sampler's own state may be older than the `set_epoch` that began this epoch.
            order = weakref.proxy(self.order)
            options = self._options
            if epochs and (contents or any(epochs)):
                self.order.after_load = lambda: order.set_epochs(epochs)
            elif not epochs and start.epoch_was_set:
                self.order.after_load = lambda: set_sampler_epoch(options, start.epoch)
        if saved.begun:
            return start
        return replace(start, at_iter=start.at_iter | self._of_parts(contents))

    def _restore_dataset(self, saved: Progress, asked: int | None) -> None:
        """Take the trainer's copy of the dataset, which new workers get, to the saved epoch."""
        assert saved.loaded is not None
        if saved.start.epoch_was_set and asked != saved.start.epoch:
            set_dataset_epoch(self._dataset, saved.start.epoch)
        if not saved.begun:
            self.holdings.set_counters(saved.loaded.counters, between_epochs=True)
        hugging_face.go_to_saved_epoch(self._dataset, saved.delivered.workers)

    def _of_parts(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """Return what `at_iter` holds beside the generators."""
        return {"sampler": self.sampler.capture(earlier), "dataset_epoch": epoch_of(self._dataset)}

    def _begin_seeded(self, progress: Progress) -> None:
        """With `seed=` nothing is drawn from the trainer's generators, and so nothing replayed."""
        start = progress.start
        loaded = progress.loaded
        key = derive(start.seed, start.epoch)
        place = world()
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
            self.sampler.restore(saved.at_first_pull.get("sampler"))
        elif not start.with_workers:
            if saved.begun and tracked is not None:
                randomness.restore(tracked)
            self.note_first_pull(saved)
            when_saved = (saved.begun and saved.at_first_pull) or when_saved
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
        epochs: dict[str, Any] = {"sampler_epochs": self.order.epochs()}
        if epochs["sampler_epochs"] != list(progress.start.sampler_epochs):
            epochs["sampler"] = self.sampler.capture((progress.start.at_iter or {}).get("sampler"))
        progress.at_first_pull = randomness.capture(self.order.generators) | epochs

    def _seek(self, progress: Progress) -> None:
        """Take the order past what has been delivered. It fetches no sample."""
        if (loaded := progress.loaded) is None:
            self.order.peek()
            return
        delivered = progress.delivered
        offset = progress.start.offset
        if loaded.resized_from is not None:
            offset = self.order.offset_after(loaded.resized_from, offset, delivered.sampler)
            progress.start = replace(progress.start, offset=offset)
            yielded = self.order.divide_the_rest(offset)  # so that it reaches len() as ever
            delivered = delivered._replace(sampler=SamplerPosition(), yielded=yielded)
        elif offset:
            self.order.divide_the_rest(offset)
        reached = self.order.seek(delivered.sampler, not loaded.other_rank, loaded.old_checksum)
        progress.delivered = delivered._replace(sampler=reached)
        if self._peeks:
            self.order.peek(loaded.ahead)

    def upcoming(self, last: Progress, asked: int | None) -> Progress:
        """Return an epoch that would begin now, after `last`."""
        workers = (WorkerPosition(),) * dataset_copies(self._options)
        sampler = SamplerPosition()
        if last.finished:  # a state from the middle of an abandoned epoch would skip samples
            sampler = SamplerPosition(state=self.order.sampler_state())
            datasets_live_on = self.base_seed is not None or not self._workers
            if last.delivered.workers and datasets_live_on:
                ended = last.with_dataset_state().delivered.workers
                workers = tuple(WorkerPosition(start=start) for start in all_carried_over(ended))
        before = last.start
        at_iter = randomness.capture(self.order.generators)
        if before.rewind is not None:
            at_iter = repeats.avoid(before.rewind, at_iter)
        at_iter |= self._of_parts((before.at_iter or {}).get("sampler"))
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
        return Progress(start, Delivered(workers, sampler), handover=last.handover)

    def _start_order(self, start: EpochStart, sampler_state: dict[str, Any] | None) -> None:
        """Make the calls and draws of torch's `iter()`, in its order."""
        self.order.draw_within(None)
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


def seed_datapipe(datapipe: Any, seed: int) -> None:
    apply_random_seed(datapipe, torch.Generator().manual_seed(seed))
