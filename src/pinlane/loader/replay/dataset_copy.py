"""Beginning an epoch in one copy of the dataset, or taking it back to a saved position."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from pinlane.loader.fetch.fetcher import Fetcher
from pinlane.loader.fetch.stream import SampleStream
from pinlane.loader.replay import hugging_face, randomness, refetch
from pinlane.loader.replay.fingerprint import Evidence, Fingerprinter, Likeness
from pinlane.loader.replay.first_items import (
    HabitWatcher,
    Resumption,
    read_with,
    set_up_states,
    try_for_set_up,
)
from pinlane.loader.replay.handover import Handover
from pinlane.loader.replay.holdings import GLOBALS, Holdings, global_states
from pinlane.loader.replay.randomness import RngState
from pinlane.loader.replay.rereading import Rereading
from pinlane.loader.replay.snapshots import pickled
from pinlane.loader.replay.trial import Trial
from pinlane.loader.replay.worker_position import DatasetState, WorkerPosition
from pinlane.loader.sampling.seeds import Seeds, seed_globals
from pinlane.loader.stateful import is_stateful, unsaved


class DatasetCopy:
    """The dataset that one fetcher reads, in a worker or in the trainer's own process."""

    def __init__(
        self, fetcher: Fetcher, holdings: Holdings, tracks_rng: bool, in_worker: bool
    ) -> None:
        self.holdings = holdings
        self.news: dict[str, Any] = {}
        """What `take_news` is to tell: new keys of "began"."""
        self.fingerprinter: Fingerprinter | None = None
        """Covers the batches of a stream that a resume would read again."""
        self.set_globals = frozenset[str]()
        """The global generators that were part of the dataset's loaded state."""
        self.left_unseeded = set[str]()
        """Those that `worker_init_fn` seeded. Workers or ranks may have to agree, or to differ."""
        self._fetcher = fetcher
        self._options = fetcher.options
        self._dataset = fetcher.options.dataset
        self._stream = fetcher.stream
        self._globals_are_exact = tracks_rng or fetcher.options.seeded
        self._shares_globals = not (in_worker or fetcher.options.seeded)
        self._may_seed_globals = in_worker and not fetcher.options.seeded
        self._streams: list[Any] = []
        self._has_buffer = False

    def begin(self, position: WorkerPosition, stream_seed: int, handover: Handover) -> None:
        """Start an epoch, or go back to where `position` says that one had got to.

        Args:
            position: An empty one for a new epoch.
            stream_seed: The seed of this worker's pass over an iterable dataset.
            handover: New states for the generators that the position does not restore.

        Raises:
            ReplayError: If a stream gives other items than it gave before.
        """
        options = self._options
        stream = self._stream
        hugging_face.unload_abandoned(self._dataset)
        stream.seeds = Seeds(stream_seed)
        stream.ended = position.exhausted()
        stream.count = stream.taken = stream.watch_at = 0
        stream.may_be_spent = False
        self._watch_with(None)
        if options.iterable:
            self._streams = hugging_face.streams_in(self._dataset)
            self._has_buffer = hugging_face.has_shuffle_buffer(self._streams)
            self._begin_stream(position, stream_seed, handover)
        else:
            self._begin_map(position, stream_seed, handover)
        self._fetcher.around = None
        if handover.is_pending() and options.concurrency > 1:
            handover.give_all(self.holdings)
        elif handover.is_pending():
            can_repeat = not (options.iterable or is_stateful(self._dataset))
            self._fetcher.around = functools.partial(handover.fetch, self.holdings, can_repeat)

    def has_run_out(self) -> bool:
        return self._stream.ended

    def is_own_iterator(self) -> bool:
        return self._stream.items is self._dataset

    def is_stateful(self) -> bool:
        return is_stateful(self._dataset) or is_stateful(self._stream.items)

    def has_position(self) -> bool:
        """Whether its state is enough to resume in the middle of an epoch."""
        return self.is_stateful() and not self._has_buffer

    def dataset_state(self, rng: bool) -> DatasetState:
        """Return the state of the dataset and its iterator, and with `rng` of the generators."""
        is_own = self.is_own_iterator()
        parts = {"dataset": self._dataset, "iterator": None if is_own else self._stream.items}
        try:
            state = {name: part.state_dict() for name, part in parts.items() if is_stateful(part)}
        except Exception as error:
            state = unsaved("dataset", error)
        if is_own and state:
            state["own_iterator"] = True
        if self._stream.ended:
            state |= {"exhausted": True, "counters": self.holdings.counters()}
        return state | {"rng": self.capture()} if rng else state

    def capture(self) -> RngState:
        """Return the global generators, and under "owned" the dataset's own."""
        if self._options.seeded and not self._options.iterable:  # each sample seeds them anew
            return randomness.capture()
        return randomness.capture() | {"owned": self.holdings.save()}

    def take_news(self) -> dict[str, Any]:
        """Return what `WorkerPosition.told` must hear since the last call."""
        news = self.news.copy()
        self.news.clear()
        if self.fingerprinter is not None and self.fingerprinter.is_new:
            news["fingerprint"] = self.fingerprinter.take()
        return news

    def note_snapshot(self, batches: int, leaves_gap: bool) -> None:
        """Call this after each snapshot of the dataset's state."""
        if self._options.iterable and self.has_position():
            self._watch_with(Fingerprinter(batches) if leaves_gap else None)

    def _watch_with(self, fingerprinter: Fingerprinter | None) -> None:
        self.fingerprinter = fingerprinter
        self._stream.on_batch = None if fingerprinter is None else fingerprinter.add

    def _begin_map(self, position: WorkerPosition, stream_seed: int, handover: Handover) -> None:
        start = position.start or {}
        now = position.now or {}
        has_snapshot = bool(position.batches) and "dataset" in now
        behind = position.behind() if has_snapshot else 0
        if position.batches:  # generators from the epoch's start would repeat their draws
            start = {name: part for name, part in start.items() if name != "rng"}
        if behind or "rng" in now or "rng" in start or (start.get("since") and not has_snapshot):
            handover.salt = 0
        if handover.salt and position.salt and self._may_seed_globals:
            seed_globals(handover.salt)
        if handover.salt and is_stateful(self._dataset):  # first, in case its state has them
            Handover(salt=handover.salt).give_all(self.holdings)
            handover.salt = 0
        if not has_snapshot:
            self._load_start(start, handover)
        if self._options.seeded:
            seed_globals(stream_seed)
        if has_snapshot:
            self.set_globals = _load(self._dataset, now, goes_on=True)
        if behind:
            self._restore(now.get("rng") or now.get("replay_rng"), handover)
            refetch.fetch_again(self._fetcher, behind, now.get("since", []))
        else:
            self._restore(now.get("rng"), handover)
        handover.give_owned(self.holdings)

    def _begin_stream(self, position: WorkerPosition, stream_seed: int, handover: Handover) -> None:
        start = position.start or {}
        now = position.now or {}
        began = position.began or {}
        stream = self._stream
        holdings = self.holdings
        has_snapshot = self._has_snapshot(position)
        at_start = began.get("generators") or start.get("rng", {}).get("owned") or {}
        if not began:
            at_start = at_start | {n: s for n, s in handover.states.items() if n not in GLOBALS}
        if (owned := at_start.keys() - GLOBALS.keys()) and owned - holdings.owned().keys():
            if not (has_snapshot or "dataset" in start):
                start = start | self.dataset_state(rng=False)  # to undo the trial
            self._read_one_on_trial()
        if not (has_snapshot and "dataset" in now):
            self._load_start(start, Handover())
        if "counters" in began:
            holdings.set_counters(began["counters"])
        else:
            holdings.set_counters(start.get("counters", {}), between_epochs=True)
        if self._options.seeded:
            left = {n: s for n, s in global_states().items() if n in self.left_unseeded}
            seed_globals(stream_seed)
            holdings.load(left)
        is_new = not (position.batches or stream.ended)
        if is_new and position.salt and "rng" not in start and self._may_seed_globals:
            seed_globals(handover.salt)
        holdings.load({n: s for n, s in at_start.items() if not (is_new and n in GLOBALS)})
        if has_snapshot and not is_new and not stream.ended:
            self._resume_from_snapshot(position, handover)
            return
        handover.salt = 0
        if stream.ended:
            if has_snapshot and "dataset" in now:
                self._open(now, goes_on=False)
            holdings.set_counters(now.get("counters", {}))
            self._restore(now.get("rng"), handover)
            handover.give_owned(holdings)
            return
        handover.keep_only_globals()  # the others are as they were when the pass began
        if is_new:
            self._begin_pass(now if has_snapshot else None, "dataset" in start)
        else:
            self._replay_pass(position)

    def _has_snapshot(self, position: WorkerPosition) -> bool:
        now = position.now or {}
        if not position.resumable() or (self._has_buffer and not position.exhausted()):
            return False
        if position.batches or "own_iterator" in now:
            return True
        # From just after `iter()`. Loading it could be taken for a position, so only if need be.
        present = self.dataset_state(rng=False).get("dataset")
        return "dataset" in now and pickled({"state": present}) != pickled(
            {"state": now["dataset"]}
        )

    def _read_one_on_trial(self) -> None:
        """Some datasets make a generator only then, and its state is to be set before."""
        rewind = self.holdings.mark()
        with contextlib.suppress(Exception):  # the real reading will report it
            next(iter(self._dataset))
        rewind()

    def _begin_pass(self, snapshot: DatasetState | None, may_be_spent: bool) -> None:
        """Begin reading from the first item, and note what a resume must know of that moment."""
        stream = self._stream
        holdings = self.holdings
        news = self.news
        # A generator function runs none of its code before the first item.
        is_lazy = snapshot is None and inspect.isgeneratorfunction(type(self._dataset).__iter__)
        generators = holdings.save(with_globals=not is_lazy)
        news["began"] = {
            "generators": generators,
            "counters": holdings.counters(),
            "epochs": [int(part.epoch) for part in self._streams],
        }
        if snapshot is None:
            stream.items = iter(self._dataset)
        else:
            self._open(snapshot, goes_on=True)
        stream.may_be_spent = may_be_spent and snapshot is None

        def note(**keys: Any) -> None:
            news["began"] = news.get("began", {}) | keys

        watcher: Any = SampleStream.next_item
        if self.has_position():
            watcher = HabitWatcher(holdings, lambda habits: note(habits=habits))
        else:
            self._watch_with(Fingerprinter())

        def first_item(stream: SampleStream) -> Any:
            """Without workers, the trainer has run since `iter()`."""
            now = global_states()
            note(first_item={name: now[name] for name in now if now[name] != generators.get(name)})
            stream.watcher = watcher
            return watcher(stream)

        stream.watcher = first_item
        stream.watch_at = 1

    def _resume_from_snapshot(self, position: WorkerPosition, handover: Handover) -> None:
        now = position.now or {}
        began = position.began or {}
        stream = self._stream
        behind = position.behind()
        rng = now.get("rng") or (now.get("replay_rng") if behind else None)
        stream.count = stream.taken = (position.batches - behind) * (self._options.batch_size or 1)
        at_start = self.holdings.save(with_globals=True)
        habits = began.get("habits", {})
        reopen = functools.partial(_reopened, self._dataset, self.holdings, at_start)
        sets_up = try_for_set_up(habits, self.holdings, reopen, self._state_beside, now)
        self._open(now, goes_on=True)
        first_item = began.get("first_item", {})
        self.holdings.load({n: s for n, s in first_item.items() if n not in self.set_globals})
        drawn_from = {*habits, *self.set_globals}
        for_set_up = {}
        if rng is not None or self._globals_are_exact:
            for_set_up = set_up_states(habits, sets_up, GLOBALS.keys() - self.set_globals)
            habits = {name: habit for name, habit in habits.items() if name not in GLOBALS}
        if rng is not None:
            randomness.restore(rng)
            handover.keep_only_globals()
            handover.states |= rng.get("owned", {})
        if rng is not None or "habits" not in began:
            handover.salt = 0
        if handover.salt and self._may_seed_globals:  # a `collate_fn` may draw from the others
            in_use = {n: s for n, s in global_states().items() if n in drawn_from}
            seed_globals(handover.salt)
            self.holdings.load(in_use)
        for name, generator in self.holdings.owned().items():
            if name in handover.states and name not in habits:
                handover.give(name, generator)
        if habits:
            again = functools.partial(reopen, now)
            stream.watcher = Resumption(
                self.holdings, habits, handover, again, stream.taken, sets_up
            )
            stream.watch_at = stream.taken + 1
        if for_set_up:
            read = stream.watcher if habits else SampleStream.next_item
            stream.watcher = functools.partial(read_with, for_set_up, read)
            stream.watch_at = stream.taken + 1
        if behind:
            self._replay_gap(position)

    def _state_beside(self, items: Iterator[Any]) -> DatasetState:
        self._stream.items = items
        return self.dataset_state(rng=False)

    def _replay_gap(self, position: WorkerPosition) -> None:
        """Read the batches since the snapshot again, and check them if there is a fingerprint."""
        now = position.now or {}
        saved = position.fingerprint or {}
        self._watch_with(replayed := Fingerprinter(now["taken_after"]))
        evidence = replayed.evidence = Evidence()
        is_whole = refetch.fetch_again(self._fetcher, position.behind(), now.get("since", []))
        replayed.evidence = None
        if not is_whole and "is_estimate" in now:
            raise refetch.too_short(position.batches)
        if saved.get("after") == now["taken_after"]:
            # The stream's own state vouches for the order, so an agreeing counter is enough.
            verdict, differing = evidence.judge(replayed.so_far(), saved, self._shares_globals)
            if verdict is Likeness.DIFFERENT:
                raise refetch.other_since_snapshot(differing)

    def _replay_pass(self, position: WorkerPosition) -> None:
        """Read the pass again from its start, and prove that it gave the same items."""
        saved = position.fingerprint or {}

        def begin() -> Fingerprinter | None:
            self._stream.count = self._stream.taken = 0
            self._stream.ended = False
            self._begin_pass(None, "dataset" in (position.start or {}))
            self.holdings.load((position.began or {}).get("first_item", {}))
            return self.fingerprinter

        if "sums" in saved:
            rereading = Rereading(self._fetcher, self.holdings, begin, self._shares_globals)
            rereading.prove(position.batches, saved)
        else:
            trial = Trial(self._fetcher, self.holdings, saved.get("unknown", []))
            if not self.has_position():
                trial.read(position.batches, begin)
            replayed = begin()
            if not refetch.fetch_again(self._fetcher, position.batches, []):
                raise refetch.too_short(position.batches)
            if replayed is not None:
                trial.check(replayed)
        self._restore((position.now or {}).get("rng"), Handover())

    def _load_start(self, start: DatasetState, handover: Handover) -> None:
        """Give the dataset what it took from the last epoch into this one."""
        ambient = start.get("rng")
        if "dataset" in start:
            before = randomness.capture()  # newer than any generator in the last epoch's state
            self.set_globals = _load(self._dataset, start, goes_on=False)
            if since := start.get("since", []):
                self._restore(ambient or start.get("replay_rng"), handover)
                refetch.fetch_again(self._fetcher, len(since), since)
            ambient = None if ambient and since else ambient or before
        self._restore(ambient, handover)

    def _open(self, now: DatasetState, goes_on: bool) -> None:
        """Load a snapshot, for a pass that `goes_on` or that has ended."""
        if "dataset" in now:
            self.set_globals = _load(self._dataset, now, goes_on)
        if goes_on or "own_iterator" in now:
            self._stream.items = _iterator(self._dataset, now)
            if self._streams:
                self._stream.after_read = functools.partial(_unload, self._streams.copy())

    def _restore(self, rng: RngState | None, handover: Handover) -> None:
        """Undo `capture`. A generator that does not exist yet gets its state later."""
        if rng is not None:
            randomness.restore(rng)
            handover.states = self.holdings.load(rng.get("owned", {})) | handover.states


def _load(dataset: Any, state: DatasetState, goes_on: bool) -> frozenset[str]:
    """Give the dataset its state, and return the global generators that this has set."""
    if "own_iterator" in state:  # it may open its source only in `__iter__`
        iter(dataset)
    with randomness.finding_those_set() as generators:
        dataset.load_state_dict(copy.deepcopy(state["dataset"]))
    streams = hugging_face.streams_in(dataset)
    hugging_face.note_loaded(streams)
    if not goes_on:
        hugging_face.unload(streams)
    return frozenset(generators)


def _iterator(dataset: Any, loaded: DatasetState) -> Iterator[Any]:
    """Return the iterator of a dataset that has just loaded its part of this state."""
    items: Any = dataset if "own_iterator" in loaded else iter(dataset)
    if "iterator" in loaded:
        items.load_state_dict(copy.deepcopy(loaded["iterator"]))
    return items  # type: ignore[no-any-return]


def _reopened(
    dataset: Any, holdings: Holdings, at_start: dict[str, Any], state: DatasetState
) -> Iterator[Any]:
    holdings.load(at_start)  # `__iter__` may shuffle with them, and must get the same order again
    if "dataset" in state:
        _load(dataset, state, goes_on=True)
    return _iterator(dataset, state)


def _unload(streams: list[Any], ended: bool) -> None:
    streams[:] = hugging_face.unload(streams, only_begun=not ended)
