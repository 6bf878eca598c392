"""Beginning an epoch in one copy of the dataset, or taking it back to a saved position."""

import contextlib
import copy
from typing import Any

from pinlane.loader.fetch.fetcher import Fetcher
from pinlane.loader.resume import hugging_face, randomness
from pinlane.loader.resume.position import DatasetState, WorkerPosition
from pinlane.loader.sampling.seeds import Seeds, seed_globals
from pinlane.loader.stateful import is_stateful, unsaved


class DatasetCopy:
    """The dataset that one fetcher reads, in a worker or in the trainer's own process."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._options = fetcher.options
        self._dataset = fetcher.options.dataset
        self._stream = fetcher.stream
        self._loaded_streams: list[Any] = []

    def begin(self, position: WorkerPosition, stream_seed: int) -> frozenset[str]:
        """Start an epoch, or go back to where `position` says that one had got to.

        `stream_seed` is for this worker's pass over an iterable dataset. Returns the names of the
        global generators that are part of the dataset's state.
        """
        start, now, options = position.start or {}, position.now or {}, self._options
        in_mid_epoch = bool(position.batches) and position.resumable()
        hugging_face.unload_abandoned(self._dataset)
        self._stream.seeds, self._stream.ended = Seeds(stream_seed), position.exhausted()
        generators = frozenset[str]()
        ambient = start.get("rng")
        if "dataset" in start and not (in_mid_epoch and "dataset" in now):
            before = randomness.capture()  # newer than any generator in the last epoch's state
            generators = self._load(start, goes_on=False)
            self._replay(start, len(start.get("since", [])))
            ambient = None if ambient and start.get("since") else ambient or before
        if ambient is not None:
            randomness.restore(ambient)
        if options.seeded:
            seed_globals(stream_seed)
        if in_mid_epoch and "dataset" in now:
            generators = self._load(now, goes_on=not self._stream.ended)
        if options.iterable and not self._stream.ended:
            if not (in_mid_epoch and "own_iterator" in now):
                self._stream.items = iter(self._dataset)
            self._stream.may_be_spent = "dataset" in start and not in_mid_epoch
            if in_mid_epoch and "iterator" in now:
                self._stream.items.load_state_dict(now["iterator"])
        self._catch_up(position, in_mid_epoch)
        return generators

    def has_run_out(self) -> bool:
        return self._stream.ended

    def is_stateful(self) -> bool:
        return is_stateful(self._dataset) or is_stateful(self._stream.items)

    def dataset_state(self, rng: bool) -> DatasetState:
        """The state of the dataset and its iterator, and with `rng` of the global generators."""
        is_own = self._stream.items is self._dataset
        parts = {"dataset": self._dataset, "iterator": None if is_own else self._stream.items}
        try:
            state = {name: part.state_dict() for name, part in parts.items() if is_stateful(part)}
        except Exception as error:
            state = unsaved("dataset", error)
        if is_own and state:
            state["own_iterator"] = True
        if self._stream.ended:
            state["exhausted"] = True
        return state | {"rng": randomness.capture()} if rng else state

    def _load(self, state: DatasetState, goes_on: bool) -> frozenset[str]:
        """Give the dataset its state, for a pass that `goes_on` or for a new one."""
        if "own_iterator" in state:  # it may open its source only in `__iter__`
            self._stream.items = iter(self._dataset)
        with randomness.finding_those_set() as generators:
            self._dataset.load_state_dict(copy.deepcopy(state["dataset"]))
        streams = hugging_face.streams_in(self._dataset)
        hugging_face.note_loaded(streams)
        self._loaded_streams = streams if goes_on else hugging_face.unload(streams)
        self._stream.after_read = self._unload if self._loaded_streams else None
        return frozenset(generators)

    def _unload(self) -> None:
        self._loaded_streams = hugging_face.unload(self._loaded_streams, not self._stream.ended)

    def _catch_up(self, position: WorkerPosition, has_snapshot: bool) -> None:
        """Fetch and drop the batches that came after the dataset's latest state."""
        now, iterable = position.now or {}, self._options.iterable
        behind = position.batches if iterable and not has_snapshot else position.behind()
        if not (has_snapshot or iterable) or self._stream.ended:
            behind = 0
        self._stream.count = (position.batches - behind) * (self._options.batch_size or 1)
        self._replay(now if has_snapshot else {}, behind)
        if "rng" in now and not (has_snapshot and behind):
            randomness.restore(now["rng"])

    def _replay(self, state: DatasetState, batches: int) -> None:
        if batches and (rng := state.get("rng") or state.get("replay_rng")):
            randomness.restore(rng)
        since = state.get("since", [])
        for number in range(batches):
            fetch, rng = since[number] if number < len(since) else (None, None)
            if rng is not None:
                randomness.restore(rng)
            with contextlib.suppress(Exception):  # it was reported when it first happened
                self._skip(fetch)

    def _skip(self, fetch: list[Any] | None) -> None:
        """Fetch and drop a batch. A custom `collate_fn` runs too, since it may draw numbers."""
        options = self._options
        if fetch is None:
            places = range(self._stream.count, self._stream.count + (options.batch_size or 1))
            fetched = self._fetcher.read_items(places, None)
        else:
            indices, seeds = fetch
            fetched = self._fetcher.reader.read(
                indices if options.batched else [indices], Seeds(*seeds)
            )
        if fetched and not self._fetcher.by_default:
            options.collate_fn(fetched.samples if options.batched else fetched.samples[0])
