"""The public class: torch's DataLoader with more options, over pinlane's engine."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from pinlane.loader.engine import Engine, engine_of
from pinlane.loader.limitations import unserved, why_not_driven
from pinlane.loader.options import (
    EXTRA_NAMES,
    AutoWorkers,
    ExtraOptions,
    GivenFactor,
    first_worker_count,
)
from pinlane.loader.stats import LoaderStats
from pinlane.system.warn import deprecated, warn

T_co = TypeVar("T_co", covariant=True)

_LOADED = "_DataLoader__loaded"  # where a pickled loader keeps a state that it has loaded
_GIVEN = "_DataLoader__given"  # the extra options that a subclass passed to `__init__`
_MISSING: Any = object()


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's DataLoader, with workers that write straight into pinned memory.

    It is a subclass of torch's, takes all its arguments and gives the same batches. It is also a
    context manager that calls `close()`. Only the new or extended arguments are listed here.

    Args:
        num_workers: As in torch, or "auto" to let the loader find the number. That implies
            `seed="auto"`, unless there is a seed.
        seed: Seed the global generators, and the dataset's own, for each sample. Then any worker
            may fetch any batch. With an integer, batches depend only on it and the epoch. With
            "auto", each epoch draws its seed from torch's generator, and the order is torch's.
        concurrency: How many samples each worker fetches at once, on threads or, for an
            `async def __getitem__`, as tasks. Without workers, the training process fetches them.
        max_skipped_samples: How many samples an epoch may leave out because `__getitem__` raised.
        device: Deliver batches on this device, each copied while the one before is in use. It
            implies `pin_memory=True`.
        fence: "current_stream" promises that batches are copied to the device only on the stream
            that is current in `next()`, which lets more backends skip a copy.
        max_worker_restarts: How many dead or timed-out workers an iterator may replace.
        track_rng: Keep random augmentation the same after a resume or a restart.
        snapshot_every_n_steps: How often a dataset's own `state_dict()` is taken. With None, the
            loader chooses from what it costs.
        cache: A size such as "8GiB". That much of decoded images and of `cached` results is kept,
            once for all workers, loaders and ranks on this host. The batches stay the same.
        cache_dir: Keep the cache in a nameless file in this folder, instead of in memory.
        fuse_transforms: Run the known steps of the dataset's torchvision and timm pipelines as
            one kernel, with the same bits. It needs the extra `vision`.
        prefetch_next_epoch: Let persistent workers begin the next epoch before `iter()` is called.
            It needs an integer `seed`, and is your promise that the data does not change between
            epochs.
        worker_method: "ray" runs the workers as actors of a Ray cluster, on any of its machines.
            That implies `seed="auto"`, unless there is a seed, and needs the extra `ray`.
        ray_options: Ray's options for each of those actors, such as `{"num_cpus": 2}`.
        newer_arguments: Arguments that only a newer torch has. They are passed on to it.

    Raises:
        ValueError: If an option is out of range, or two exclude each other.

    Example:
        >>> with DataLoader(range(8), batch_size=4, num_workers=2, pin_memory=True) as loader:
        ...     [batch.tolist() for batch in loader]
        [[0, 1, 2, 3], [4, 5, 6, 7]]
    """

    device: torch.device | str | int | None  # as every extra option, it can be assigned later

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        fence: Literal["all_streams", "current_stream"] = "all_streams",
        max_worker_restarts: int = 0,
        track_rng: bool = False,
        seed: int | Literal["auto"] | None = None,
        concurrency: int = 1,
        max_skipped_samples: int = 0,
        snapshot_every_n_steps: int | None = None,
        cache: str | int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        fuse_transforms: bool = False,
        prefetch_next_epoch: bool = False,
        worker_method: Literal["multiprocessing", "ray"] = "multiprocessing",
        ray_options: Mapping[str, Any] | None = None,
        **newer_arguments: Any,
    ) -> None:
        if worker_method == "ray":  # torch would compare the workers with this host's cores
            vars(self)["check_worker_number_rationality"] = lambda: None
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            _worker_count(num_workers, dataset),
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=GivenFactor(2) if prefetch_factor == 2 else prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
            **newer_arguments,
        )
        vars(self).pop("check_worker_number_rationality", None)
        if seed is None and isinstance(self.num_workers, AutoWorkers):
            seed = "auto"
        _set_options(self, {name: value for name, value in locals().items() if name in EXTRA_NAMES})
        extra_options(self).check_dataset(dataset)
        extra_options(self).check_workers(dataset, persistent_workers)
        if pin_memory_device:
            deprecated("pin_memory_device", "leave it out, or wrap the loop in use_accelerator().")

    @property
    def num_workers(self) -> int:
        """The number of workers. With "auto", the number that the loader has come to."""
        count: int = vars(self).get("num_workers", _MISSING)
        if count is _MISSING:
            raise AttributeError("num_workers")
        if isinstance(count, AutoWorkers):
            return AutoWorkers(_engine(self).worker_count() or count)
        return count

    @num_workers.setter
    def num_workers(self, count: int | Literal["auto"]) -> None:
        vars(self)["num_workers"] = _worker_count(count, getattr(self, "dataset", None))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next `iter()`. Later ones count on from it.

        It is passed on to the sampler and the dataset if they have this method, in persistent
        workers too. It reaches the datasets inside a `Subset`, `ConcatDataset`, `StackDataset` or
        `ChainDataset`.

        Raises:
            ValueError: If `epoch` is not an integer from 0 up.
        """
        engine = _engine(self)
        engine.tracker.set_epoch(engine.options(self), epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Begin an epoch. Its batches are whatever `collate_fn` returns."""
        engine = _engine(self)
        is_ours = self._iterator is not None and _why_torchs_iterator(self) is None
        if is_ours and (engine.has_failed() or not self.num_workers):
            engine.close_latest()
            self._iterator = None
        return super().__iter__()

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, as plain data. Cheap enough to take every batch.

        Raises:
            PinlaneError: If the `state_dict()` of the dataset or sampler has failed.
        """
        engine = _engine(self)
        return engine.tracker.state_dict(engine.options(self))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, at the next `iter()` or the live iterator's next batch.

        Args:
            state_dict: What `state_dict()` returned, here or on torchdata's `StatefulDataLoader`.
                An empty one cancels an earlier call.

        Raises:
            ValueError: If the state is damaged, or is from a loader that it cannot resume.
        """
        engine = _engine(self)
        engine.tracker.load_state_dict(engine.options(self), state_dict)

    def stats(self) -> LoaderStats:
        """Return the loader's statistics so far, with advice. They print as a table."""
        return _engine(self).stats(self)

    def close(self) -> None:
        """End the workers and unpin the loader's buffers.

        Batches that you have kept stay valid, and the loader can be iterated again.
        """
        _engine(self).close()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None, _LOADED: _engine(self).tracker.loaded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _engine(self).tracker.loaded = vars(self).pop(_LOADED, None)

    def _get_iterator(self) -> Any:
        engine = _engine(self)
        if (reason := _why_torchs_iterator(self)) is None:
            return engine.new_iterator(self)
        if not engine.has_warned_of_torchs_iterator:
            warn(f"This loader runs on torch's own iterator, because {reason}.", RuntimeWarning)
            engine.has_warned_of_torchs_iterator = True
        return super()._get_iterator()


# Functions, not methods: subclasses use all the short private names for their own ends.
def _engine(loader: DataLoader[Any]) -> Engine:
    return engine_of(loader, extra_options)


def _why_torchs_iterator(loader: DataLoader[Any]) -> str | None:
    """None also where that iterator would ignore an option, for the engine to refuse it."""
    reason = why_not_driven(loader)
    return None if reason is None or unserved(extra_options(loader)) else reason


def _worker_count(count: int | str, dataset: Any) -> int:
    if not isinstance(count, str):
        return count
    if count != "auto":
        raise ValueError(f"num_workers must be an integer or 'auto'; got {count!r}")
    return AutoWorkers(first_worker_count(dataset))


def _set_options(loader: DataLoader[Any], options: dict[str, Any]) -> None:
    """Store extra options as attributes, from which Lightning rebuilds a loader.

    A subclass may use the same names for its own ends, such as `self.device`. So its attributes
    are never overwritten or read, and its options are kept apart.
    """
    if type(loader) is DataLoader:
        vars(loader).update(options)
        return
    vars(loader)[_GIVEN] = options
    for name, value in options.items():
        if not (hasattr(type(loader), name) or hasattr(loader, name)):
            setattr(loader, name, value)


def extra_options(loader: DataLoader[Any]) -> ExtraOptions:
    """The options of this loader that torch's does not have."""
    stored = vars(loader).get(_GIVEN, vars(loader))
    values = {name: stored[name] for name in EXTRA_NAMES if name in stored}
    auto = isinstance(vars(loader).get("num_workers"), AutoWorkers)
    return ExtraOptions(**values, auto_workers=auto)
