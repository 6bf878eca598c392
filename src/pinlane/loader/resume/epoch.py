"""Starting an epoch with stock's sequence of draws, or replaying the start of a saved one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe
from torch.utils.data.graph_settings import apply_random_seed

from pinlane.loader.frameworks import is_hugging_face_stream
from pinlane.loader.resume import randomness
from pinlane.loader.resume.order import Order
from pinlane.loader.resume.position import Mark, Progress, Stream
from pinlane.loader.resume.randomness import State
from pinlane.system.warn import warn


def world() -> tuple[int, int]:
    """(size, rank)"""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size(), dist.get_rank()
    return 1, 0


class Epochs:
    """The draws of one iterator. With persistent workers it spans many epochs."""

    def __init__(self, loader: Any, iterable: bool) -> None:
        self.order = Order(loader._index_sampler, iterable, loader.generator)
        self.base_seed: int | None = None
        self.shared_seed: int | None = None
        self._dataset = loader.dataset
        self._generator = loader.generator
        self._workers: int = loader.num_workers
        self._iterable = iterable
        self._group: Any = None

    @contextlib.contextmanager
    def begin(self, last: Progress, saved: Progress | None) -> Iterator[Progress]:
        """The body runs with the generators as they were at the saved epoch's first pull."""
        if saved is None:
            progress = self.upcoming(last)
            progress.begun, progress.sampler_epochs = True, self.order.epochs()
            self._draw(progress, None)
            yield progress
            return
        self._warn_of_refetching(saved)
        ambient = randomness.capture()
        afterwards: State | None = ambient
        try:
            afterwards = self._replay(saved, ambient)
            yield saved
        finally:
            if afterwards is not None:
                randomness.restore(afterwards)

    def _replay(self, saved: Progress, ambient: State) -> State | None:
        """Returns what the global generators are to be afterwards; None to leave them be."""
        assert saved.at_iter is not None
        generators, when_saved = self.order.generators, saved.at_iter
        pulled = saved.begun and (self._workers > 0 or saved.at_first_pull is not None)
        self.order.set_epochs(saved.sampler_epochs)
        saved.sampler_epochs = self.order.epochs()
        if is_hugging_face_stream(self._dataset):
            for stream in saved.streams:
                if stream.batches and stream.now:
                    self._dataset.set_epoch(stream.now["dataset"]["epoch"])
        randomness.restore(saved.at_iter, generators)
        self.base_seed = saved.base_seed
        self._draw(saved, saved.mark.state)
        if saved.at_first_pull is not None:
            randomness.restore(saved.at_first_pull, generators)
            self.order.set_epochs(saved.at_first_pull.get("sampler_epochs", []))
        elif not self._workers:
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

    def upcoming(self, last: Progress) -> Progress:
        """An epoch that would begin now, after `last`."""
        streams = [Stream()] * max(self._workers, 1)
        progress = Progress(streams, base_seed=self.base_seed)
        progress.at_iter = randomness.capture(self.order.generators)
        if last.finished:  # a state from the middle of an abandoned epoch would skip samples
            progress.mark = Mark(state=self.order.sampler_state())
            data_sets_live_on = self.base_seed is not None or not self._workers
            if last.streams and data_sets_live_on:
                progress.streams = [Stream(start=carried(s)) for s in last.settled().streams]
        return progress

    def _draw(self, progress: Progress, sampler_state: dict[str, Any] | None) -> None:
        first_seed = None
        if self.base_seed is None:
            first_seed = self.shared_seed = self._seed_datapipe()
            self.order.start(None if self._workers else sampler_state)
            self.base_seed = randomness.draw_seed(self._generator)
        if self._workers:  # stock drops its first iterator here
            self.order.start(sampler_state)
            seed = self._seed_datapipe()
            # New workers get the first seed.
            self.shared_seed = seed if first_seed is None else first_seed
        self.order.follow(progress)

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

    def _warn_of_refetching(self, saved: Progress) -> None:
        streams = [s for s in saved.streams if s.batches and not (s.exhausted() or s.resumable())]
        if self._iterable and streams:
            warn(
                f"The iterable data set has no state_dict(), so resuming fetches and drops "
                f"{sum(s.batches for s in streams)} batches, which is right only if it repeats "
                "its order. Give it state_dict() and load_state_dict()."
            )


def carried(stream: Stream) -> dict[str, Any] | None:
    """What a data set that was read to its end takes into the next epoch."""
    last = stream.now or stream.start or {}
    return {name: last[name] for name in ("dataset", "rng", "error") if name in last} or None


def seed_datapipe(datapipe: Any, seed: int) -> None:
    apply_random_seed(datapipe, torch.Generator().manual_seed(seed))
