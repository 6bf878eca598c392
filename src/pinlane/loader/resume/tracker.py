"""A loader's position from epoch to epoch, and its `state_dict` and `load_state_dict`."""

import contextlib
import copy
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pinlane.loader.options import Options, check_integer
from pinlane.loader.resume import frameworks, randomness, state_format
from pinlane.loader.resume.epoch import Epochs, world
from pinlane.loader.resume.order import set_epoch
from pinlane.loader.resume.position import Position


class Tracker:
    """Knows where the latest iterator stands, and where the next one is to begin."""

    def __init__(self) -> None:
        self.position = Position(finished=True)
        self.loaded: dict[str, Any] | None = None
        """A state that the next epoch will resume from."""
        self.one_back: dict[str, Any] | None = None
        """The state before the latest batch, for a trainer that reads one ahead."""
        self._persistent: Callable[[], Epochs | None] = lambda: None

    @contextlib.contextmanager
    def begin(self, options: Options, epochs: Epochs) -> Iterator[Position]:
        """Give the position of a new epoch, which becomes the latest if the block succeeds."""
        saved = None if self.loaded is None else state_format.decode(self.loaded, options)
        with epochs.begin(self.position, saved) as position:
            yield position
        self.position, self.loaded, self.one_back = position, None, None
        if options.persistent_workers:
            self._persistent = weakref.ref(epochs)

    def set_epoch(self, options: Options, epoch: int) -> None:
        """Choose the next epoch's number, and tell the sampler and the dataset."""
        check_integer("epoch", epoch, least=0)
        self.position.next_epoch = epoch = int(epoch)
        set_epoch(options, epoch)

    def forget_workers(self) -> None:
        """The persistent workers have ended, so the next epoch draws a new seed for its own."""
        self._persistent = lambda: None

    def state_dict(self, options: Options, length: Callable[[], int]) -> dict[str, Any]:
        """`length` gives the number of batches in an epoch, or -1."""
        if self.loaded is not None:
            loaded = state_format.decode(self.loaded, options)
            return state_format.encode(loaded, options, self.loaded["rank"])
        position, next_epoch = self.position.with_dataset_state(), None
        if loop := frameworks.lightning_loop("on_save_checkpoint"):
            if self.one_back is not None and loop.max_batches == math.inf:
                return copy.deepcopy(self.one_back)
            next_epoch = frameworks.lightning_next_epoch(loop)
        if position.finished or next_epoch:
            epochs = self._persistent() or Epochs(options)
            whole = position.finished or position.delivered.yielded == length()
            position = epochs.upcoming(dataclasses.replace(position, finished=whole))
            if next_epoch:  # Lightning sets it only after iter(), too late for workers
                position.sampler_epochs = [next_epoch for _ in epochs.order.epochs()]
        if options.extra.track_rng:
            position = dataclasses.replace(position, rng=randomness.capture())
        return state_format.encode(position, options, world().rank)

    def load_state_dict(self, options: Options, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and not state:
            self.loaded = None
            return
        position = state_format.decode(state, options)
        state_format.warn_of_other_rank(position, state["rank"])
        self.loaded = state_format.encode(position, options, state["rank"])
