"""A loader's position from epoch to epoch, and its `state_dict` and `load_state_dict`."""

import contextlib
import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from pinlane.loader.options import Options, check_integer
from pinlane.loader.resume import fitting, randomness, state_format
from pinlane.loader.resume.epoch import Epochs
from pinlane.loader.resume.position import EpochStart, Progress
from pinlane.loader.sampling.parts import set_epoch
from pinlane.system.warn import warn


class Moment(NamedTuple):
    """A moment to describe instead of the present, for a trainer that counts batches otherwise."""

    before_latest_batch: bool = False
    start_of_epoch: int | None = None
    """The next epoch's start, with this number for the samplers."""


_moment = ContextVar("moment", default=Moment())  # noqa: B039


@contextlib.contextmanager
def states_of(moment: Moment) -> Iterator[None]:
    """Inside, every loader's `state_dict()` describes this moment, whatever wraps the loader."""
    token = _moment.set(moment)
    try:
        yield
    finally:
        _moment.reset(token)


class Tracker:
    """Knows where the latest iterator stands, and where the next one is to begin."""

    def __init__(self) -> None:
        self.progress = Progress(finished=True)
        self._asked: int | None = None
        """What `loader.set_epoch` has asked for since the latest epoch began."""
        self.loaded: dict[str, Any] | None = None
        """A state that the next epoch will resume from."""
        self._persistent: Callable[[], Epochs | None] = lambda: None

    @contextlib.contextmanager
    def begin(self, options: Options, epochs: Epochs) -> Iterator[Progress]:
        """Give the progress of a new epoch, which becomes the latest if the block succeeds."""
        saved = None
        if self.loaded is not None:
            saved = fitting.fit(state_format.read(self.loaded), options).progress
        with epochs.begin(self.progress, self._asked, saved) as progress:
            yield progress
        # One step, for Ctrl-C.
        self.progress.overruled, self.progress, self.loaded = False, progress, None
        self._asked = None
        if options.persistent_workers:
            self._persistent = weakref.ref(epochs)

    def set_epoch(self, options: Options, epoch: int) -> None:
        """Choose the next epoch's number, and tell the sampler and the dataset."""
        check_integer("epoch", epoch, least=0)
        self._asked = epoch = int(epoch)
        set_epoch(options, epoch)

    def count_epochs_like(self, other: "Tracker") -> None:
        """Give the next epoch the number and the seed that the other tracker's next would have."""
        last = other.progress.start
        start = EpochStart(epoch=last.epoch, sampler_epoch=last.sampler_epoch, seed=last.seed)
        self.progress = Progress(start, finished=True)
        self._asked = other._asked

    def forget_workers(self) -> None:
        """The persistent workers have ended, so the next epoch draws a new seed for its own."""
        self._persistent = lambda: None

    def state_dict(self, options: Options) -> dict[str, Any]:
        if (loaded := self.loaded) is not None:
            return state_format.write(state_format.read(loaded), options)
        moment, progress = _moment.get(), dataclasses.replace(self.progress)
        if moment.before_latest_batch and not progress.finished:
            progress.delivered = progress.previous or progress.delivered
        if progress.finished or moment.start_of_epoch is not None:
            progress = self._next_epoch(options, progress, moment.start_of_epoch)
        else:
            progress = progress.with_dataset_state()
        rng = None
        if options.extra.track_rng:
            rng = progress.rng_before_fetch() or randomness.capture()
        return state_format.write(state_format.fields_of(progress, options, rng), options)

    def load_state_dict(self, options: Options, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and not state:
            self.loaded, self.progress.overruled = None, False
            return
        fields = state_format.read(state)
        loaded = state_format.write(fields, options)
        for warning in fitting.fit(fields, options).warnings:
            warn(warning)
        self.loaded = loaded
        self.progress.overruled = True

    def _next_epoch(self, options: Options, last: Progress, number: int | None) -> Progress:
        epochs = self._persistent() or Epochs(options)
        if not last.finished:
            last = dataclasses.replace(last, finished=last.delivered.yielded == _length(options))
        progress = epochs.upcoming(last, self._asked)
        if number is not None:
            numbers = tuple(number for _ in epochs.order.epochs())
            progress.start = dataclasses.replace(progress.start, sampler_epochs=numbers)
        return progress


def _length(options: Options) -> int:
    """The number of batches in an epoch; negative if that is not known."""
    if not options.fetch.iterable:
        return operator.length_hint(options.index_sampler, -1)
    items, size = operator.length_hint(options.fetch.dataset, -1), options.fetch.batch_size or 1
    return items // size if options.fetch.drop_last or items < 0 else -(-items // size)
