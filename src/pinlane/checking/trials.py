"""Trials: a few batches of the user's loader in a child process, each with one thing changed."""

import dataclasses
import functools
import inspect
import itertools
import multiprocessing
import pickle
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from pinlane.accelerator.current import use_accelerator
from pinlane.checking.fingerprints import Fingerprint, differing, fingerprint
from pinlane.checking.isolation import run_in_child
from pinlane.checking.report import CannotJudge
from pinlane.checking.spy import Spy, WorkerTrace
from pinlane.integrations import adoption
from pinlane.loader import engine as engines
from pinlane.loader.options import AutoWorkers, ExtraOptions, Options
from pinlane.loader.replay import randomness
from pinlane.loader.sampling.parts import sampler_chain, set_epoch
from pinlane.system import forks, torch_private

T = TypeVar("T")

_CACHE_BYTES = (
    256 << 20
) + 4096  # Caches of one size are shared, so this is one that nobody picks.
# A fork can reach neither the GPU nor the Ray cluster, and a trial needs no head start.
_NEVER_IN_A_TRIAL = ("device", "worker_method", "ray_options", "prefetch_next_epoch")
_MAP_WORKERS = 2  # More would show nothing new of a map-style dataset.


@dataclass(frozen=True)
class Variation:
    """How a trial differs from the user's own loop."""

    epochs: int = 1
    batches: int | None = None
    workers: int | None = None
    spied: bool = False
    reseeded: frozenset[str] = frozenset()
    """The paths of generators that the spy gives another seed, the same in every worker."""
    without: frozenset[str] = frozenset()
    """The names of pinlane's options to leave out."""
    on_torch: bool = False
    uncollated: bool = False
    save_after: int | None = None
    state: bytes | None = None
    """A pickled state to resume from."""


@dataclass
class TrialResult:
    """What a trial saw."""

    batches: list[Fingerprint] = field(default_factory=list)
    """Those of the first epoch."""
    later_batches: list[Fingerprint] = field(default_factory=list)
    ended: bool = False
    """Whether the first epoch ran out."""
    traces: list[WorkerTrace] = field(default_factory=list)
    state: bytes | None = None
    extra: ExtraOptions | None = None
    """pinlane's options, or None if its engine did not run the loader."""


class Trials:
    """Runs trials of one loader. All begin from the generators' states of one moment."""

    def __init__(self, loader: Any, batches: int, deadline: float) -> None:
        self.loader = loader
        self.deadline = deadline
        self.is_iterable = issubclass(type(loader.dataset), IterableDataset)
        self.workers = int(vars(loader)["num_workers"])
        if not self.is_iterable:
            self.workers = min(self.workers, _MAP_WORKERS)
        self.batches = max(batches, 2 * self.workers)
        process = getattr(loader.multiprocessing_context, "Process", BaseProcess)
        self.has_threads = not (isinstance(process, type) and issubclass(process, BaseProcess))
        self._generators = randomness.capture()
        self._outcomes: dict[Variation, TrialResult | CannotJudge] = {}

    def run(self, **changes: Any) -> TrialResult:
        """Return the outcome for these fields of `Variation`. Each is tried only once."""
        variation = Variation(**changes)
        if variation.spied and self.has_threads and self.workers:
            raise CannotJudge("its workers are threads, which cannot be watched apart")
        if variation not in self._outcomes:
            try:
                self._outcomes[variation] = self.run_anew(variation)
            except CannotJudge as error:
                self._outcomes[variation] = error.with_traceback(None)
        outcome = self._outcomes[variation]
        if isinstance(outcome, CannotJudge):
            raise type(outcome)(*outcome.args)
        return outcome

    def run_anew(self, variation: Variation) -> TrialResult:
        with tempfile.TemporaryDirectory(
            prefix="pinlane-check-", ignore_cleanup_errors=True
        ) as folder:
            return self.call(functools.partial(self._iterate, variation, folder))

    def call(self, function: Callable[[], T]) -> T:
        """Call a function in a child process."""

        def in_child() -> T:
            randomness.restore(self._generators)  # a fork reseeds Python's generator
            with use_accelerator("host"):  # no GPU's driver survives a fork
                return function()

        return run_in_child(in_child, self.loader, self.deadline)

    @functools.cached_property
    def unstable(self) -> list[str]:
        """The fields of a batch that differ between two trials with nothing changed."""
        return differing(self.run().batches, self.run_anew(Variation()).batches)

    def stable_difference(self, ours: list[Fingerprint], theirs: list[Fingerprint]) -> list[str]:
        """Return the differing fields, of those that are the same in every run."""
        if self.unstable and {p for batch in ours for p in batch} <= set(self.unstable):
            raise CannotJudge("no two runs of this loader are alike")
        return differing(ours, theirs, self.unstable)

    def fields_drawn_from(self, paths: frozenset[str]) -> list[str]:
        """Return the fields of a batch that change when these generators get other seeds."""
        changed = self.run(spied=True, reseeded=paths)
        return self.stable_difference(self.watched().batches, changed.batches)

    def watched(self) -> TrialResult:
        """Return the outcome with a spy. Only new workers can repeat an earlier epoch's draws."""
        restarts = self.workers and not self.loader.persistent_workers
        return self.run(spied=True, epochs=2 if restarts else 1)

    def _iterate(self, variation: Variation, folder: str) -> TrialResult:
        """The body of a trial. It runs in the child, so it may change anything."""
        loader = self.loader
        outcome = TrialResult()
        self._configure(variation)

        def note_options(begun: Any, engine: engines.Engine) -> None:
            if begun is loader:
                outcome.extra = engine.read_extra(loader)

        engines.after_epoch_begins.append(note_options)
        spy = Spy(loader, torch_private.auto_collation(loader), folder, variation.reseeded)
        if variation.spied:
            vars(loader).update(collate_fn=spy.collate, worker_init_fn=spy.init_worker)
        if variation.state is not None:
            loader.load_state_dict(pickle.loads(variation.state))
        count = self.batches if variation.batches is None else variation.batches
        for batch in itertools.islice(_kept(loader), count):
            outcome.batches.append(fingerprint(batch))
            if len(outcome.batches) == variation.save_after:
                outcome.state = pickle.dumps(loader.state_dict())
        outcome.ended = len(outcome.batches) < count
        for spy.epoch in range(1, variation.epochs):
            _set_next_epoch(loader)
            outcome.later_batches += map(fingerprint, itertools.islice(_kept(loader), count))
        outcome.traces = spy.traces()
        return outcome

    def _configure(self, variation: Variation) -> None:
        loader = self.loader
        settings = vars(loader)
        for name, value in list(settings.items()):
            if issubclass(type(value), torch_private.BaseIterator):  # its workers are the parent's
                forks.kept_alive.append(value)
                settings[name] = None
        settings.update(pin_memory=False, pin_memory_device="", in_order=True)
        if variation.workers is not None:
            settings["num_workers"] = variation.workers
        elif not isinstance(settings["num_workers"], AutoWorkers):
            settings["num_workers"] = self.workers
        if variation.epochs > 1:
            settings["persistent_workers"] = False
        if variation.uncollated:
            settings["collate_fn"] = _unchanged
        context = loader.multiprocessing_context or multiprocessing
        if self.workers and getattr(context, "get_start_method", str)() == "forkserver":
            # The fork server is the parent's, and spawned workers get the same pickles.
            loader.multiprocessing_context = "spawn"
        adoption.listener = adoption.Listener()
        if (engine := adoption.engine_for(loader)) is None:
            return
        left_out = {*_NEVER_IN_A_TRIAL, *variation.without}
        defaults = {name: getattr(ExtraOptions, name) for name in left_out}
        read_extra = engine.read_extra

        def read_changed(loader: Any) -> ExtraOptions:
            extra = read_extra(loader)
            if extra.cache is not None:
                extra = dataclasses.replace(extra, cache=_CACHE_BYTES)
            return dataclasses.replace(extra, **defaults)

        engine.read_extra = read_changed
        if variation.on_torch:
            engine.new_iterator = inspect.unwrap(torch_private.get_iterator)  # type: ignore[method-assign]


def _kept(loader: Any) -> Iterator[Any]:
    """Return an iterator that is never dropped, since that would wait for its workers."""
    iterator: Iterator[Any] = iter(loader)
    forks.kept_alive.append(iterator)
    return iterator


def _set_next_epoch(loader: Any) -> None:
    """Call `set_epoch` as a correct loop would."""
    parts = (loader.dataset, *sampler_chain(torch_private.index_sampler(loader)))
    epochs = [epoch for part in parts if type(epoch := getattr(part, "epoch", 0)) is int]
    set_epoch(Options.read(loader, ExtraOptions()), max(epochs, default=0) + 1)


def _unchanged(samples: Any) -> Any:
    return samples
