"""The public class: torch's DataLoader with more options, over pinlane's engine."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from pinlane.loader.engine import Engine, engine_of
from pinlane.loader.options import EXTRA_NAMES, ExtraOptions
from pinlane.loader.resume import frameworks
from pinlane.loader.stats import LoaderStats
from pinlane.system.warn import deprecated

T_co = TypeVar("T_co", covariant=True)

_LOADED = "_DataLoader__loaded"  # where a pickled loader keeps a state that it has loaded


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's DataLoader, with workers that write straight into pinned memory.

    It takes all of torch's arguments and gives the same batches. These are the extra ones:

    Args:
        device: Deliver batches on this device, each copied while the last is in use.
        fence: "current_stream" promises that batches are copied to the device only on the stream
            that is current in `next()`, which lets more backends skip a copy.
        max_worker_restarts: How many dead or timed-out workers an iterator may replace.
        track_rng: Keep random augmentation the same after a resume or a restart.

    Raises:
        ValueError: If an option is out of range, or two exclude each other.

    Example:
        >>> with DataLoader(range(8), batch_size=4, num_workers=2, pin_memory=True) as loader:
        ...     [batch.tolist() for batch in loader]
        [[0, 1, 2, 3], [4, 5, 6, 7]]
    """

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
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
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        # Plain attributes under the arguments' names: Lightning rebuilds a loader from them.
        if device is not None or not hasattr(self, "device"):  # a subclass may have set its own
            self.device = device
        self.fence = fence
        self.max_worker_restarts = max_worker_restarts
        self.track_rng = track_rng
        _read_extra(self)  # checks them
        if pin_memory_device:
            deprecated("pin_memory_device", "leave it out, or wrap the loop in use_accelerator().")

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Begin an epoch. Its batches are whatever `collate_fn` returns."""
        engine = _engine(self)
        if self._iterator is not None and (engine.has_failed() or not self.num_workers):
            engine.close_latest()
            self._iterator = None
        iterator = super().__iter__()
        return _remembering(self, iterator) if frameworks.lightning_reads_ahead() else iterator

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, as plain data. Cheap enough to take every batch.

        Raises:
            PinlaneError: If the `state_dict()` of the dataset or sampler has failed.
        """
        engine = _engine(self)
        return engine.tracker.state_dict(
            engine.options(self), lambda: operator.length_hint(self, -1)
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a saved state.

        Args:
            state_dict: What `state_dict()` returned. An empty one cancels an earlier call.

        Raises:
            ValueError: If the state is damaged, or is from a loader that it cannot resume.
        """
        engine = _engine(self)
        engine.tracker.load_state_dict(engine.options(self), state_dict)

    def stats(self) -> LoaderStats:
        """Where time and memory have gone, with one sentence of advice."""
        return _engine(self).stats(self)

    def close(self) -> None:
        """End the workers and unpin the slots. Kept batches stay valid; `iter()` starts anew."""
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
        return _engine(self).new_iterator(self)


# Functions, not methods: subclasses use all the short private names for their own ends.
def _engine(loader: DataLoader[Any]) -> Engine:
    return engine_of(loader, _read_extra)


def _read_extra(loader: DataLoader[Any]) -> ExtraOptions:
    return ExtraOptions(**{name: getattr(loader, name) for name in EXTRA_NAMES})


def _remembering(loader: DataLoader[Any], iterator: Iterator[Any]) -> Iterator[Any]:
    tracker, before = _engine(loader).tracker, loader.state_dict()
    for batch in iterator:
        tracker.one_back = before
        yield batch
        before = loader.state_dict()
    tracker.one_back = None
