"""Reading samples from a dataset one after another: seeding, timing and skipping them."""

import contextlib
import copy
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter, thread_time
from types import SimpleNamespace
from typing import Any

from torch.utils.data import StackDataset, Subset

from pinlane.cache.access import CacheAccess
from pinlane.cache.scope import serving
from pinlane.loader.collate.errors import note, short
from pinlane.loader.fetch import event_loop
from pinlane.loader.fetch.fusion import fusion_scope
from pinlane.loader.fetch.owned import OwnedSeeds
from pinlane.loader.fetch.shared_generators import SharedGenerators
from pinlane.loader.options import FetchOptions
from pinlane.loader.sampling.seeds import Seeds, current_seed, seed_globals, seed_of_batch
from pinlane.loader.stateful import is_stateful
from pinlane.system import cores

_BRIEF_SECONDS = 1e-4  # a shorter fetch counts as CPU time, since asking the kernel takes a while
_NOTHING = contextlib.nullcontext()


@dataclass(slots=True)
class Fetched:
    """The samples of a batch, or of consecutive places in one, before collation."""

    samples: Any = field(default_factory=list)
    """A list, or whatever the dataset's `__getitems__` returned."""
    failures: list[tuple[int, Any]] = field(default_factory=list)
    """The place and the error of each sample that is left out."""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    queued_seconds: float = 0.0
    """For how long the thread could have run, but had no core."""
    slowest: float = 0.0
    slowest_at: int = 0

    @classmethod
    def join(cls, parts: Sequence["Fetched"]) -> "Fetched":
        """Put consecutive parts together. Unless there is one, each was read sample by sample."""
        if len(parts) == 1:
            return parts[0]
        whole = cls()
        for part in parts:
            count = len(whole.samples) + len(whole.failures)
            whole.samples += part.samples
            whole.failures += [(count + place, error) for place, error in part.failures]
            whole.seconds += part.seconds
            whole.cpu_seconds += part.cpu_seconds
            whole.queued_seconds += part.queued_seconds
            if part.slowest > whole.slowest:
                whole.slowest = part.slowest
                whole.slowest_at = count + part.slowest_at
        return whole


def fetches_whole_batches(options: FetchOptions) -> bool:
    """Whether a batch is one call of `__getitems__`, which cannot be split."""
    if not options.batched or options.iterable:
        return False
    if options.seeded or options.concurrency > 1 or options.skips:
        return _has_own_getitems(options.dataset)
    # A Subset's own loop is the same as ours. A StackDataset's fetches in another order.
    dataset = _inside_subsets(options.dataset)
    return bool(getattr(dataset, "__getitems__", None)) and not _is_async(dataset)


def _has_own_getitems(dataset: Any) -> bool:
    """torch's wrappers have the method too, but only loop unless what they wrap has it."""
    return any(getattr(inner, "__getitems__", None) for inner in _unwrapped(dataset))


def _is_async(dataset: Any) -> bool:
    methods = (getattr(inner, "__getitem__", None) for inner in _unwrapped(dataset))
    return any(map(inspect.iscoroutinefunction, methods))


def check_awaitable(options: FetchOptions) -> None:
    """Refuse a dataset whose samples would be tuples or dicts with coroutines inside."""
    dataset = _inside_subsets(options.dataset)
    if options.awaits and type(dataset) is StackDataset and _is_async(dataset):
        raise TypeError(
            "A StackDataset cannot await a dataset with `async def __getitem__`. Write one "
            "dataset whose own `async def __getitem__` awaits the parts."
        )


def _inside_subsets(dataset: Any) -> Any:
    return _inside_subsets(dataset.dataset) if type(dataset) is Subset else dataset


def _unwrapped(dataset: Any) -> list[Any]:
    if type(dataset := _inside_subsets(dataset)) is StackDataset:
        parts = dataset.datasets
        return [
            d for p in (parts.values() if isinstance(parts, dict) else parts) for d in _unwrapped(p)
        ]
    return [dataset]


class SampleReader:
    """Reads a dataset by index. Any number of threads may use it at once."""

    def __init__(self, options: FetchOptions, dataset: Any) -> None:
        """For an iterable dataset, `dataset` gives the next item whatever the index."""
        self.dataset = dataset
        self.whole_batches = fetches_whole_batches(options)
        self.cache = CacheAccess(options.cache, options.concurrency > 1) if options.cache else None
        self.awaits = options.awaits
        self.fused = options.fused
        self.is_async = self.awaits and not options.iterable and _is_async(dataset)
        self._iterable = options.iterable
        self._skips = options.skips
        # Threads share the generators, so seeding those for each sample would make draws repeat.
        self._seeds_globals = options.seeded and options.concurrency == 1 and not options.iterable
        self._seeds_owned = options.seeded and not options.iterable
        self._shared = SharedGenerators(dataset) if options.concurrency > 1 else None
        self._of_thread = threading.local() if options.concurrency > 1 else SimpleNamespace()

    def for_copy(self, dataset: Any) -> "SampleReader":
        """Return a reader for one thread's copy of the dataset, which seeds its own generators."""
        reader = copy.copy(self)
        reader.dataset = dataset
        reader._of_thread = SimpleNamespace()
        return reader

    def before_task(self, seeds: Seeds, index: Any) -> None:
        """Call this before a task fetches this index, from a copy that no other task is using."""
        if self._seeds_owned and (owned := self._owned_seeds(seeds)) is not None:
            owned.seed_for(seeds.key, seeds.of(0), index)

    def read(
        self, indices: Any, seeds: Seeds, store: Callable[[Any], Any] | None = None
    ) -> Fetched:
        """Fetch these indices. `store` may replace each sample as soon as it is there."""
        fetched = Fetched()
        samples = fetched.samples
        failures = fetched.failures
        began = perf_counter()
        cpu_began = thread_time()
        switches = cores.switches()
        token = current_seed.set(lambda: seeds.of(len(samples) + len(failures)))
        try:
            owned = self._owned_seeds(seeds) if self._seeds_owned else None
            read = self._read_whole if self.whole_batches else self._read_each
            if self._iterable and self.dataset.watch_at <= self.dataset.taken:
                read = self._read_stream
            if owned is None and self.cache is None and self.fused is None:
                read(indices, seeds, fetched, store, None)  # empty contexts would cost ten calls
            else:
                borrowed = _NOTHING if owned is None else owned.borrowed()
                with serving(self.cache), fusion_scope(self.fused, store), borrowed:
                    read(indices, seeds, fetched, store, owned)
        finally:
            current_seed.reset(token)
            # Copies of the context, such as an open connection's, keep the function above for
            # good. It must not keep the samples, which may be rows of a pinned batch.
            samples = failures = []
        fetched.seconds = fetched.cpu_seconds = perf_counter() - began
        if fetched.seconds > _BRIEF_SECONDS:
            fetched.cpu_seconds = thread_time() - cpu_began
            if (off_core := fetched.seconds - fetched.cpu_seconds) > _BRIEF_SECONDS:
                fetched.queued_seconds = off_core * cores.queued_share(switches)
        return fetched

    def name(self, index: Any) -> str:
        return f"item {index}" if self._iterable else f"index {short(index)}"

    def failed(self, error: Exception, index: Any, place: int, fetched: Fetched) -> bool:
        """Say in the error where it arose. Returns whether the sample is left out."""
        note(error, f"While fetching the dataset's {self.name(index)}.")
        if self._skips:
            fetched.failures.append((place, error))
        return self._skips

    def _owned_seeds(self, seeds: Seeds) -> OwnedSeeds | None:
        """What seeds the dataset's own generators, unless there is nothing for it to do."""
        owned: OwnedSeeds | None = getattr(self._of_thread, "owned", None)
        if owned is None:
            # A second fetch of a sample would move the position of a dataset that has one.
            owned = OwnedSeeds(self.dataset, "dataset", not is_stateful(self.dataset), self._shared)
            self._of_thread.owned = owned
        return owned if seeds.reach_owned_generators() and not owned.is_idle(seeds.key) else None

    def _read_one(self, index: Any, seed: int) -> Any:
        if self._seeds_globals:
            seed_globals(seed)
        sample = self.dataset[index]
        return (
            event_loop.wait_for(sample) if self.awaits and inspect.iscoroutine(sample) else sample
        )

    def _read_each(
        self,
        indices: Any,
        seeds: Seeds,
        fetched: Fetched,
        store: Callable[[Any], Any] | None,
        owned: OwnedSeeds | None,
    ) -> None:
        dataset = self.dataset
        samples = fetched.samples
        seeded = self._seeds_globals
        coroutine = event_loop.CoroutineType
        worst = 0.0
        last = perf_counter()
        for place, index in enumerate(indices):
            try:
                if owned is not None:
                    seed = seeds.of(place)
                    read = functools.partial(self._read_one, index, seed)
                    sample = owned.call(read, seeds.key, seed, index)
                else:
                    if seeded:
                        seed_globals(seeds.of(place))
                    sample = dataset[index]
                    if type(sample) is coroutine and self.awaits:
                        sample = event_loop.wait_for(sample)
            except Exception as error:
                if self._iterable and isinstance(error, StopIteration):
                    break
                if self.failed(error, index, place, fetched):
                    continue
                raise
            now = perf_counter()
            if now - last > worst:
                worst = fetched.slowest = now - last
                fetched.slowest_at = place
            last = now
            if store is not None:
                sample = store(sample)
                last = perf_counter()
            samples.append(sample)

    def _read_stream(
        self,
        indices: Any,
        seeds: Seeds,
        fetched: Fetched,
        store: Callable[[Any], Any] | None,
        owned: OwnedSeeds | None,
    ) -> None:
        """`_read_each` for a stream that has no watcher. It saves a Python call for each item."""
        samples = fetched.samples
        coroutine = event_loop.CoroutineType
        worst = 0.0
        last = perf_counter()
        try:
            for sample in map(next, itertools.repeat(self.dataset.items, len(indices))):
                if type(sample) is coroutine and self.awaits:
                    sample = event_loop.wait_for(sample)
                now = perf_counter()
                if now - last > worst:
                    worst = fetched.slowest = now - last
                    fetched.slowest_at = len(samples)
                last = now
                if store is not None:
                    sample = store(sample)
                    last = perf_counter()
                samples.append(sample)
        except Exception as error:
            self.failed(error, indices[len(samples)], len(samples), fetched)
            raise

    def _read_whole(
        self, indices: Any, seeds: Seeds, fetched: Fetched, store: object, owned: OwnedSeeds | None
    ) -> None:
        def call(indices: Any) -> Any:
            read = functools.partial(self._call_getitems, indices, seeds)
            return read() if owned is None else owned.call(read, seeds.key, seeds.of(0))

        try:
            fetched.samples = call(indices)
            return
        except Exception as error:
            note(error, f"While fetching the dataset's indices {short(indices)}.")
            if not self._skips:
                raise
        # The error does not say which sample is bad, so ask for each alone.
        good = []
        for place, index in enumerate(indices):
            try:
                call([index])
                good.append(index)
            except Exception as error:
                self.failed(error, index, place, fetched)
        if good:
            fetched.samples = call(good)

    def _call_getitems(self, indices: Sequence[Any], seeds: Seeds) -> Any:
        if self._seeds_globals:
            seed_globals(seeds.of(0))
        current_seed.set(seed_of_batch(seeds))
        samples = self.dataset.__getitems__(indices)
        return (
            event_loop.wait_for(samples)
            if self.awaits and inspect.iscoroutine(samples)
            else samples
        )
