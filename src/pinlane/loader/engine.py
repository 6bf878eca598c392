"""The engine: what pinlane keeps for one loader, and how each of its epochs starts."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pinlane.accelerator import registry
from pinlane.accelerator.current import current_accelerator, named_accelerator
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import AcceleratorUnavailableError, PinlaneError
from pinlane.loader.advice import Circumstances, advise
from pinlane.loader.contents.savings import Savings, find_savings
from pinlane.loader.delivery.deliver import Delivery, DeliveryOptions
from pinlane.loader.executors.base import Executor
from pinlane.loader.executors.inline import InlineExecutor
from pinlane.loader.executors.threads import ThreadExecutor
from pinlane.loader.iterator import LoaderIterator
from pinlane.loader.limitations import unserved, why_not_driven
from pinlane.loader.options import ExtraOptions, Options
from pinlane.loader.resume.tracker import Tracker
from pinlane.loader.sampling.seeded import end_redirects
from pinlane.loader.scheduling.scheduler import Scheduler
from pinlane.loader.stats import LoaderStats, Recorder
from pinlane.memory import pools
from pinlane.memory.budget import budget
from pinlane.system import cores, forks, installed
from pinlane.system.warn import warn
from pinlane.system.weak_map import WeakIdentityMap
from pinlane.system.weak_set import ThreadSafeWeakSet
from pinlane.transfers.upload import Uploader

if installed.POSIX:
    from pinlane.loader.executors.processes import ProcessExecutor

Loader = torch.utils.data.DataLoader[Any]

before_epoch: list[Callable[[Loader], None]] = []
"""Called before a loader's options are read for an epoch, so that `install` can choose them."""
after_epoch_begins: list[Callable[[Loader, "Engine"], None]] = []
"""Called once an epoch has begun, so that `pinlane run` can list the loader."""


class Engine:
    """Iterates one DataLoader of any class, and holds all the state that this needs.

    It has no reference to its loader, so every method that needs the options takes the loader.
    """

    def __init__(self, read_extra: Callable[[Any], ExtraOptions]) -> None:
        """`read_extra` gives pinlane's own options for the loader."""
        self.read_extra = read_extra
        self.tracker = Tracker()
        self._savings: Savings | None = None
        self._cache_keepers: dict[Any, Any] = {}  # on the nodes of a Ray cluster
        self.has_warned_of_torchs_iterator = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._generation = forks.generation
        self._recorder = Recorder()
        self._schedulers = ThreadSafeWeakSet[Scheduler]()
        self._delivery: Delivery | None = None
        self._last_route = "No epoch has begun."
        self._latest: Callable[[], Scheduler | None] = lambda: None

    def options(self, loader: Loader) -> Options:
        """The loader's options as they are now. Raises for a loader that cannot be driven."""
        if (reason := why_not_driven(loader)) is not None:
            given = ", ".join(unserved(self.read_extra(loader)))
            raise PinlaneError(
                f"This loader can only run on torch's own iterator, because {reason}. There it has "
                "none of pinlane's options, and no set_epoch(), state_dict() or "
                f"load_state_dict().{f' Leave out {given}.' if given else ''}"
            )
        return Options.read(loader, self.read_extra(loader))

    def new_iterator(self, loader: Loader) -> LoaderIterator:
        """Begin an epoch with new workers."""
        return LoaderIterator(self._begin_epoch, loader)

    def worker_count(self) -> int:
        """With "auto": the number of workers that the loader has come to; at first 0."""
        return self._recorder.chosen_workers

    def count_epochs_like(self, other: "Engine") -> None:
        """Give the next epoch the number and the seed that the other engine's next would have."""
        self.tracker.count_epochs_like(other.tracker)

    def has_failed(self) -> bool:
        """Whether the latest iterator's workers are gone, so that it is not worth keeping."""
        scheduler = self._latest()
        return scheduler is None or not scheduler.can_begin_again()

    def close_latest(self) -> None:
        """End the latest iterator's workers."""
        if (scheduler := self._latest()) is not None:
            scheduler.close("the loader has started new workers")

    def stats(self, loader: Loader) -> LoaderStats:
        return self.stats_reader(loader)()

    def stats_reader(self, loader: Loader) -> Callable[[], LoaderStats]:
        """A function for later, which keeps neither the loader nor its data nor its slots alive."""
        self._notice_fork()
        route = self._last_route if self._delivery is None else self._delivery.route
        options = Options.read(loader, self.read_extra(loader))
        if self._savings is None:  # once, since a program may ask for the stats at every step
            self._savings = find_savings(options.fetch.dataset, options.fetch.collate_fn)
        known = (options.without_data(), route, self._savings)
        return functools.partial(_stats, self._recorder, *known)

    def close(self) -> None:
        """End all workers and unpin the slots. The next epoch starts anew."""
        self._notice_fork()
        for scheduler in self._schedulers:
            scheduler.close()
        self.tracker.forget_workers()
        self._cache_keepers.clear()
        if self._delivery is not None:
            self._last_route = self._delivery.route
            self._delivery.close()
            self._delivery = None
        budget.collect()

    def _begin_epoch(self, loader: Loader, scheduler: Scheduler | None) -> Scheduler:
        """Begin an epoch, with `scheduler` and its persistent workers if they still suit."""
        self._notice_fork()
        for prepare in before_epoch:
            prepare(loader)
        options = self.options(loader)
        options.check()
        if scheduler is not None and scheduler.can_begin_again():
            options = _pinning_as(scheduler.options, options)
        # Before any worker starts, so that all share it. Holding it keeps the entries.
        self._cache = (
            None if _uses_ray(options) else options.fetch.cache and options.fetch.cache.open()
        )
        delivery, uploader = self._prepare_delivery(options)
        if scheduler is not None and not (
            self.tracker.loaded is None
            and scheduler.can_begin_again()
            and scheduler.delivery is delivery
            and options.num_workers
            and _for_workers(scheduler.options) == _for_workers(options)
        ):
            scheduler.close("the loader has started new workers")
            scheduler = None
        if scheduler is None:
            if options.num_workers and not (options.extra.auto_workers or _uses_ray(options)):
                loader.check_worker_number_rationality()
            executor = self._new_executor(options, delivery)
            scheduler = Scheduler(options, delivery, self._recorder, executor)
            self._schedulers.add(scheduler)
            self._latest = weakref.ref(scheduler)
        try:
            with self.tracker.begin(options, scheduler.epochs) as progress:
                scheduler.begin(progress, uploader)
        except BaseException:
            end_redirects()
            raise
        for notify in after_epoch_begins:
            notify(loader, self)
        return scheduler

    def _new_executor(self, options: Options, delivery: Delivery) -> Executor:
        if _uses_ray(options):
            from pinlane.loader.executors.ray import RayExecutor  # importing Ray takes a second

            return RayExecutor(options, delivery, self._recorder, self._cache_keepers)
        if options.num_workers:
            return ProcessExecutor(options, delivery, self._recorder)
        kind = ThreadExecutor if options.fetch.concurrency > 1 else InlineExecutor
        return kind(options, delivery, self._recorder)

    def _prepare_delivery(self, options: Options) -> tuple[Delivery, Uploader | None]:
        """The last epoch's delivery, with its slots, unless the options for it have changed."""
        hooks = _accelerator(options)
        device = options.extra.device
        uploader = None if hooks is None or device is None else Uploader(hooks, device)
        uploads = uploader is not None and uploader.moves
        wanted = DeliveryOptions(
            hooks=hooks if uploader is None else uploader.hooks,
            pin=options.pin_memory or uploads,
            uploads=uploads,
            current_stream=options.extra.fence == "current_stream",
            account=pools.account(),
        )
        if self._delivery is None or self._delivery.options != wanted:
            self._delivery = Delivery(wanted, self._recorder)
        if uploader is not None:
            uploader.on_unpinned = self._delivery.host_buffers.note_refusal
        return self._delivery, uploader if uploads else None

    def _notice_fork(self) -> None:
        """A forked child keeps the position, but the workers and slots are its parent's."""
        if self._generation != forks.generation:
            self._start_afresh()


def _stats(recorder: Recorder, options: Options, route: str, savings: Savings) -> LoaderStats:
    stats = recorder.report(route)
    workers = (options.extra.auto_workers and recorder.chosen_workers) or options.num_workers
    known = Circumstances(
        options,
        workers,
        recorder.cores or cores.share(),
        recorder.epochs,
        recorder.first_wait,
        recorder.fetch_queued,
    )
    return dataclasses.replace(stats, advice=advise(stats, known._replace(savings=savings)))


def _uses_ray(options: Options) -> bool:
    return options.num_workers > 0 and options.extra.worker_method == "ray"


def _pinning_as(started: Options, options: Options) -> Options:
    """Ignore a new `pin_memory` for persistent workers, as torch does. New ones would reseed."""
    pinned = started.pin_memory or options.extra.device is not None
    fetch = dataclasses.replace(options.fetch, pinned=pinned)
    return dataclasses.replace(options, fetch=fetch, pin_memory=started.pin_memory)


def _for_workers(options: Options) -> tuple[ExtraOptions, bool]:
    """The options that persistent workers were started with, and cannot change."""
    return dataclasses.replace(options.extra, device=None), options.fetch.pinned


def _accelerator(options: Options) -> AcceleratorHooks | None:
    """The accelerator that batches are pinned for, or that may read them late."""
    if not options.pin_memory and options.extra.device is None:
        # Detection would start a driver, which torch's loader does not. But MPS copies from any
        # memory asynchronously, so slots need its fences even when they are not pinned.
        return current_accelerator() if torch.backends.mps.is_built() else named_accelerator()
    hooks = current_accelerator()
    name = options.pin_memory_device.partition(":")[0]
    if not name or name in (hooks.name, hooks.torch_device_type):
        return hooks
    try:
        return registry.get(name)
    except AcceleratorUnavailableError as error:
        warn(f"Pinning for {hooks.name}, not for pin_memory_device={name!r}. {error}")
        return hooks


_engines = WeakIdentityMap[Engine]()


def engine_of(loader: Loader, read_extra: Callable[[Any], ExtraOptions]) -> Engine:
    """The loader's engine. It is made on first use, and dropped when the loader dies."""
    return _engines.get_or_add(loader, lambda: Engine(read_extra))
