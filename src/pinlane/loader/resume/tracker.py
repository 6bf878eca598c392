"""A loader's position from epoch to epoch, and its `state_dict` and `load_state_dict`."""

import contextlib
import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from pinlane.loader.options import Options, check_integer
from pinlane.loader.replay import randomness
from pinlane.loader.replay.holdings import global_states
from pinlane.loader.resume import checksums, fitting, state_format, unproved
from pinlane.loader.resume.epoch import Epochs
from pinlane.loader.resume.position import EpochStart, Loaded, Progress, warn_of_new_epoch
from pinlane.loader.resume.torchdata import convert
from pinlane.loader.resume.torchdata.layout import is_state as is_torchdatas
from pinlane.loader.sampling.order import SamplerPosition
from pinlane.loader.sampling.parts import epoch_of, set_epoch, set_sampler_epoch
from pinlane.loader.stateful import ReplayError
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


class _AtLoad(NamedTuple):
    """The sampler and the dataset just after a load, to tell what the user does next."""

    sampler_epochs: list[int]
    sampler_state: int
    dataset_epoch: int | None
    replaced: dict[str, Any] | None
    """The sampler's contents before, if loading has changed them."""


class Tracker:
    """Knows where the latest iterator stands, and where the next one is to begin."""

    def __init__(self) -> None:
        self.progress = Progress(finished=True)
        self._asked: int | None = None
        """What `loader.set_epoch` has asked for since the latest epoch began."""
        self.loaded: dict[str, Any] | None = None
        """A state that the next epoch will resume from."""
        self.is_lenient = False
        """Set this where a framework resumes, and not the user. If the sampler or the stream does
        not repeat itself, the loader then warns and begins the epoch anew, as torch's would."""
        self._at_load: _AtLoad | None = None
        self._latest: Callable[[], Epochs | None] = lambda: None
        self._has_workers = False
        """Whether the latest epoch's persistent workers will serve the next."""

    @contextlib.contextmanager
    def begin(self, options: Options, epochs: Epochs) -> Iterator[Progress]:
        """Give the progress of a new epoch, which becomes the latest if the block succeeds."""
        last = self.progress
        asked = self._asked
        saved = None
        if self.loaded is not None:
            saved = self._to_resume(options, epochs)
        elif last.is_void:
            last, asked = _before(last, asked)
        elif last.read_ahead is not None and (self._has_workers or last.is_dropped(False)):
            last.read_ahead.take_back(last.delivered.sampler.position)
        with contextlib.ExitStack() as stack:
            try:
                if saved is not None:
                    unproved.plan_trials(saved, options)
                    unproved.check_sampler(saved, options)
                progress = stack.enter_context(epochs.begin(last, asked, saved))
            except ReplayError as error:
                if not (self.is_lenient and saved):
                    raise
                warn_of_new_epoch(error)
                epochs.base_seed = None
                progress = stack.enter_context(epochs.begin(*_before(saved, asked), None))
            progress.is_first = self.progress.start.epoch < 0
            progress.is_lenient = self.is_lenient
            yield progress
        # One step, for Ctrl-C.
        self.progress.overruled = False
        self.progress = progress
        self.loaded = None
        self._asked = self._at_load = None
        self._latest = weakref.ref(epochs)
        self._has_workers = options.persistent_workers and options.num_workers > 0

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
        self._has_workers = False

    def state_dict(self, options: Options) -> dict[str, Any]:
        if (loaded := self.loaded) is not None:
            return state_format.write(state_format.read(loaded), options)
        moment = _moment.get()
        progress = dataclasses.replace(self.progress)
        if moment.before_latest_batch and not progress.finished:
            progress.delivered = progress.previous or progress.delivered
        was_dropped = False
        if progress.finished or moment.start_of_epoch is not None:
            progress = self._next_epoch(options, progress, moment.start_of_epoch)
        else:
            is_dropped = moment == Moment() and progress.is_dropped(self._has_workers)
            was_dropped = is_dropped and _is_complete(progress, options)
            progress = progress.with_dataset_state()
        now = self._present(options, progress, was_dropped)
        return state_format.write(state_format.fields_of(progress, options, now), options)

    def load_state_dict(self, options: Options, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and not state:
            self._undo_load(options)
            self.loaded, self.progress.overruled = None, False  # one step, for Ctrl-C
            return
        fields = (
            convert.fields_of(state, options) if is_torchdatas(state) else state_format.read(state)
        )
        loaded = state_format.write(fields, options)
        saved, warnings = fitting.fit(fields, options)
        if (doubt := fitting.of_another_rank(saved, fields["rank"], options)) is not None:
            if state["version"] < 3:  # pinlane 0.2 could not save each rank's under Lightning
                warnings.append(f"{doubt} Unless all ranks had the same, samples are lost.")
            else:
                error = ValueError(
                    f"{doubt} To resume, save and load one state for each rank; under Lightning, "
                    "pinlane's callback does so. Or start the epoch afresh without the state."
                )
                if not self.is_lenient:
                    raise error
                warn_of_new_epoch(error)
                self.load_state_dict(options, {})
                return
        for warning in warnings:
            warn(warning)
        self._undo_load(options)
        self.loaded = loaded
        self.progress.overruled = True
        epochs = Epochs(options)
        replaced = None
        if not saved.begun and (contents := (saved.start.at_iter or {}).get("sampler")):
            # Now, so that the user's next `set_epoch` finds the sampler as the last epoch left it.
            replaced = epochs.sampler.capture(None)
            told = epochs.order.epochs()
            epochs.sampler.restore(contents, bool(saved.loaded and saved.loaded.other_rank))
            if self._asked is not None:
                set_sampler_epoch(options, self._asked)
            elif self.progress.start.epoch < 0:
                epochs.order.set_epochs(list(map(max, told, epochs.order.epochs())))
        self._at_load = _parts_now(options, epochs, replaced)

    def _undo_load(self, options: Options) -> None:
        if self._at_load is not None and self._at_load.replaced is not None:
            Epochs(options).sampler.restore(self._at_load.replaced)
        self._at_load = None

    def _to_resume(self, options: Options, epochs: Epochs) -> Progress:
        """Return the loaded epoch, or the start of the one after it if that one is over."""
        assert self.loaded is not None
        saved = fitting.fit(state_format.read(self.loaded), options).progress
        assert saved.loaded is not None
        is_later = unproved.may_be_later_epoch(saved, options, self._asked)
        from_torchdata = saved.start.epoch < 0
        loaded = saved.loaded = dataclasses.replace(
            saved.loaded, from_torchdata=from_torchdata, may_be_later=is_later
        )
        now = _parts_now(options, epochs, None)
        if from_torchdata:  # its state has no epoch, so it is the one that is set
            saved.start = convert.numbered(saved.start, self._asked, now.sampler_epochs)
        if loaded.generators and not (options.fetch.iterable and saved.delivered.yielded):
            # A global generator that the trainer has restored itself needs nothing, unless a
            # stream is about to set it back to the start of its pass.
            ambient = global_states()
            left = {n: state for n, state in loaded.generators.items() if state != ambient.get(n)}
            loaded = saved.loaded = dataclasses.replace(loaded, generators=left)
        if not saved.begun:
            has_changed = self._at_load and self._at_load.sampler_state != now.sampler_state
            if has_changed and not now.sampler_epochs:  # by a `set_epoch` that we cannot repeat
                saved.delivered = saved.delivered._replace(sampler=SamplerPosition())
            return saved
        is_complete = _is_complete(saved, options)
        told, was = self._told_epoch(saved, now, is_complete) or (None, 0)
        if told is not None and told > was and (is_complete or not self.is_lenient):
            if not is_complete:
                warn(
                    f"set_epoch({told}) was called, but the loaded state is from inside epoch "
                    f"{was}, after {saved.delivered.yielded} batches. Epoch {told} begins whole. "
                    f"To get the rest of epoch {was} first, call set_epoch({was}) instead."
                )
        elif not loaded.was_dropped or told == was:
            is_ambiguous = told != was and saved.delivered.yielded > 0 and not self.is_lenient
            saved.loaded = dataclasses.replace(loaded, warns_if_empty=is_ambiguous)
            return saved
        saved.finished = is_complete
        return self._epoch_after(saved, options, now.sampler_epochs)

    def _told_epoch(
        self, saved: Progress, now: _AtLoad, is_complete: bool
    ) -> tuple[int, int] | None:
        """Return the epoch that the user has set, if any, and the saved one as the user counts."""
        start = saved.start
        at_load = self._at_load or now
        if self._asked is not None:
            return self._asked, start.epoch
        if now.sampler_epochs:
            told = now.sampler_epochs[0]
            was = (
                (saved.at_first_pull or {}).get("sampler_epochs") or start.sampler_epochs or [told]
            )
            # Before the load, it may also be a sampler that counts its own epochs.
            is_older = told != self.progress.start.sampler_epoch and (is_complete or told == was[0])
            if told != at_load.sampler_epochs[0] or is_older:
                return told, was[0]
        dataset_was = (start.at_iter or {}).get("dataset_epoch")
        if dataset_was is not None and now.dataset_epoch not in (None, at_load.dataset_epoch):
            return now.dataset_epoch or 0, dataset_was
        return None

    def _epoch_after(self, saved: Progress, options: Options, told: list[int]) -> Progress:
        """Return the start of the epoch that an unbroken run would begin after the saved one."""
        assert saved.loaded is not None
        epochs = Epochs(options)
        epochs.pass_over(saved)
        if self._asked is not None:
            set_sampler_epoch(options, self._asked)
        else:
            epochs.order.set_epochs(list(map(max, told, epochs.order.epochs())))
        if not (options.persistent_workers and options.num_workers):
            epochs.base_seed = None
        progress = epochs.upcoming(saved, self._asked)
        rng = saved.loaded.rng and randomness.capture()
        progress.loaded = Loaded(
            rng=rng, generators=saved.loaded.generators, counters=saved.loaded.counters
        )
        fitting.add_salt(progress, options)
        return progress

    def _present(self, options: Options, progress: Progress, was_dropped: bool) -> Loaded:
        """Return what a state must say of this process at this moment."""
        fetch = options.fetch
        before_fetch = progress.rng_before_fetch()
        rng = None
        if options.extra.track_rng:
            rng = dict(before_fetch or randomness.capture())
            rng.pop("owned", None)
        has_generators = not options.num_workers and (fetch.iterable or not fetch.seeded)
        has_counters = fetch.iterable and (
            was_dropped or not (options.num_workers and progress.begun)
        )
        if not (has_generators or has_counters):
            return Loaded(rng=rng, was_dropped=was_dropped)
        holdings = (self._latest() or Epochs(options)).holdings
        handover = progress.handover
        generators = None
        if has_generators and not (handover.salt and handover.is_untouched()):
            generators = before_fetch["owned"] if before_fetch else holdings.save()
            if rng is None and not fetch.seeded:
                generators |= global_states()
            generators = generators | handover.states
        counters = holdings.counters() if has_counters else {}
        return Loaded(rng=rng, generators=generators, counters=counters, was_dropped=was_dropped)

    def _next_epoch(self, options: Options, last: Progress, number: int | None) -> Progress:
        epochs = (self._has_workers and self._latest()) or Epochs(options)
        if not last.finished:
            last = dataclasses.replace(last, finished=_is_complete(last, options))
        progress = epochs.upcoming(last, self._asked)
        if number is not None:
            numbers = tuple(number for _ in epochs.order.epochs())
            progress.start = dataclasses.replace(progress.start, sampler_epochs=numbers)
        return progress


def _parts_now(options: Options, epochs: Epochs, replaced: dict[str, Any] | None) -> _AtLoad:
    state = checksums.of_data(epochs.order.sampler_state())
    return _AtLoad(epochs.order.epochs(), state, epoch_of(options.fetch.dataset), replaced)


def _before(failed: Progress, asked: int | None) -> tuple[Progress, int | None]:
    """Return the `last` and `asked` that begin an epoch with this one's number."""
    start = failed.start
    if asked is None and start.epoch_was_set:
        asked = start.epoch
    return Progress(dataclasses.replace(start, epoch=start.epoch - 1)), asked


def _is_complete(progress: Progress, options: Options) -> bool:
    """Whether every batch is known to have been delivered."""
    delivered = progress.delivered
    if options.fetch.iterable and all(worker.exhausted() for worker in delivered.workers):
        return bool(delivered.workers)
    if progress.loaded and progress.loaded.resized_from and not progress.iterator:
        return progress.loaded.was_dropped  # the lengths are of another size
    counts = [delivered.yielded] + [delivered.sampler.position] * (not options.fetch.iterable)
    try:
        return _length(options) in counts
    except NotImplementedError:  # how some say that they have no length
        return False


def _length(options: Options) -> int:
    """The number of batches in an epoch; negative if that is not known."""
    if not options.fetch.iterable:
        return operator.length_hint(options.index_sampler, -1)
    items = operator.length_hint(options.fetch.dataset, -1)
    size = options.fetch.batch_size or 1
    return items // size if options.fetch.drop_last or items < 0 else -(-items // size)
