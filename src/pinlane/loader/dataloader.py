"""The public class: its options, and the life of its iterators."""

import copy
import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from pinlane.accelerator import registry
from pinlane.accelerator.current import current_accelerator, named_accelerator
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.errors import AcceleratorUnavailableError
from pinlane.loader import frameworks
from pinlane.loader.delivery.deliver import Delivery, DeliveryOptions
from pinlane.loader.inline import InlineIterator
from pinlane.loader.iterator import LoaderIterator
from pinlane.loader.parallel import ParallelIterator
from pinlane.loader.resume import randomness, state_format
from pinlane.loader.resume.epoch import Epochs, world
from pinlane.loader.resume.position import Progress
from pinlane.loader.stats import LoaderStats, Recorder
from pinlane.memory import pools
from pinlane.memory.budget import budget
from pinlane.system import forks
from pinlane.system.census import Census
from pinlane.system.warn import deprecated, warn
from pinlane.transfers.api import Uploader

T_co = TypeVar("T_co", covariant=True)


class _Session:
    """What a loader has built up in this process. A copy or a forked child starts anew."""

    def __init__(self) -> None:
        self.generation = forks.generation
        self.recorder = Recorder()
        self.iterators = Census[LoaderIterator]()
        self.delivery: Delivery | None = None
        self.progress = Progress([], finished=True)
        self.one_back: dict[str, Any] | None = None
        """The state before the latest batch, for a trainer that reads one ahead."""


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's DataLoader, with workers that write straight into pinned memory.

    It takes all of torch's arguments and gives the same batches. Beyond them:

    Args:
        device: deliver batches on this device, each copied while the last is in use.
        fence: "current_stream" promises that batches are copied to the device only on the stream
            that is current in `next()`, which lets more back ends skip a copy.
        max_worker_restarts: how many dead or timed-out workers an iterator may replace.
        track_rng: keep random augmentation the same after a resume or a restart.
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
        # Mangled, like `__config` and `__accelerator`: subclasses use such names for their own.
        self.__session: _Session | None = None
        self.__loaded: dict[str, Any] | None = None
        self._check_options()
        if pin_memory_device:
            deprecated("pin_memory_device", "leave it out, or wrap the loop in use_accelerator().")

    def __iter__(self) -> Any:
        iterator: Any = self._iterator
        if (
            iterator is None
            or not self.num_workers
            or self.__loaded is not None
            or iterator.failure is not None
            or iterator.generation != forks.generation
            or iterator.delivery.options != self._delivery_options()[0]
        ):
            if iterator is not None:
                iterator.close("the loader has started new workers")
            self._iterator = None
            iterator = self._get_iterator()
            if self.persistent_workers and self.num_workers > 0:
                self._iterator = iterator
        else:
            self._begin(iterator, None)
        self._own_session().one_back = None
        return self._remembering(iterator) if frameworks.lightning_reads_ahead() else iterator

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, as plain data. Cheap enough to take every batch."""
        if self.__loaded is not None:
            return state_format.encode(
                self._decode(self.__loaded), self.__config(), self.__loaded["rank"]
            )
        session = self._own_session()
        progress, epochs = session.progress.settled(), getattr(self._iterator, "epochs", None)
        next_epoch = None
        if loop := frameworks.lightning_loop("on_save_checkpoint"):
            if session.one_back is not None and loop.max_batches == math.inf:
                return copy.deepcopy(session.one_back)
            next_epoch = frameworks.lightning_next_epoch(loop)
        if progress.finished or next_epoch:
            epochs = epochs or Epochs(self, isinstance(self.dataset, IterableDataset))
            whole = progress.finished or progress.yielded == operator.length_hint(self, -1)
            progress = epochs.upcoming(dataclasses.replace(progress, finished=whole))
            if next_epoch:  # Lightning sets it only after iter(), too late for workers
                progress.sampler_epochs = [next_epoch for _ in epochs.order.epochs()]
        if self.track_rng:
            progress = dataclasses.replace(progress, rng=randomness.capture())
        return state_format.encode(progress, self.__config(), world()[1])

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from a saved state. An empty one cancels that."""
        if isinstance(state_dict, Mapping) and not state_dict:
            self.__loaded = None
            return
        progress = state_format.decode(state_dict, self.__config(), world()[1])
        state_format.warn_of_other_rank(progress, state_dict["rank"], world()[1])
        self.__loaded = state_format.encode(progress, self.__config(), state_dict["rank"])

    def stats(self) -> LoaderStats:
        """Where time and memory have gone, with one sentence of advice."""
        return self._own_session().recorder.report(self.num_workers)

    def close(self) -> None:
        """End the workers and unpin the slots. Kept batches stay valid; `iter()` starts anew."""
        session = self._own_session()
        for iterator in session.iterators:
            iterator.close()
        self._iterator = None
        if session.delivery is not None:
            session.delivery.close()
            session.delivery = None
        budget.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None, "_DataLoader__session": None}

    def _get_iterator(self) -> Any:
        self._check_options()
        if self.num_workers == 0 and self.timeout != 0:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        if self.num_workers > 0 and not self.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        if self.num_workers > 0:
            self.check_worker_number_rationality()
        session = self._own_session()
        options, uploader = self._delivery_options()
        if session.delivery is None or session.delivery.options != options:
            session.delivery = Delivery(options, session.recorder)
        if uploader is not None:
            uploader.on_unpinned = session.delivery.host_buffers.note_refusal
        kind = ParallelIterator if self.num_workers else InlineIterator
        iterator = kind(self, session.delivery, uploader, session.recorder)
        self._begin(iterator, None if self.__loaded is None else self._decode(self.__loaded))
        self.__loaded = None
        session.iterators.add(iterator)
        return iterator

    def _begin(self, iterator: LoaderIterator, saved: Progress | None) -> None:
        session = self._own_session()
        iterator.begin(self._IterableDataset_len_called, session.progress, saved)
        session.progress = iterator.progress

    def _remembering(self, iterator: LoaderIterator) -> Iterator[Any]:
        session, before = self._own_session(), self.state_dict()
        for batch in iterator:
            session.one_back = before
            yield batch
            before = self.state_dict()
        session.one_back = None

    def _delivery_options(self) -> tuple[DeliveryOptions, Uploader | None]:
        hooks = self.__accelerator()
        uploader = None if hooks is None or self.device is None else Uploader(hooks, self.device)
        hooks = hooks if uploader is None else uploader.hooks
        uploads = uploader is not None and uploader.moves
        pin = bool(self.pin_memory) or uploads
        options = DeliveryOptions(
            hooks, pin, uploads, self.fence == "current_stream", pools.account()
        )
        return options, uploader if uploads else None

    def __accelerator(self) -> AcceleratorHooks | None:
        if not self.pin_memory and self.device is None:
            # Detection would start a driver, as stock does not. But MPS reads any memory late.
            return current_accelerator() if torch.backends.mps.is_built() else named_accelerator()
        hooks, name = current_accelerator(), str(self.pin_memory_device or "").partition(":")[0]
        if not name or name in (hooks.name, hooks.torch_device_type):
            return hooks
        try:
            return registry.get(name)
        except AcceleratorUnavailableError as error:
            warn(f"Pinning for {hooks.name}, not for pin_memory_device={name!r}. {error}")
            return hooks

    def _check_options(self) -> None:
        if self.fence not in ("all_streams", "current_stream"):
            raise ValueError(f"fence must be 'all_streams' or 'current_stream'; got {self.fence!r}")
        restarts = self.max_worker_restarts
        if not hasattr(restarts, "__index__") or operator.index(restarts) < 0:
            raise ValueError(f"max_worker_restarts must be an integer from 0 up; got {restarts!r}")

    def _own_session(self) -> _Session:
        if self.__session is None or self.__session.generation != forks.generation:
            self.__session = _Session()
        return self.__session

    def _decode(self, saved: Mapping[str, Any]) -> Progress:
        return state_format.decode(saved, self.__config(), world()[1])

    def __config(self) -> dict[str, Any]:
        """All that the meaning of a saved position depends on."""
        iterable = isinstance(self.dataset, IterableDataset)
        sized = not iterable and hasattr(self.dataset, "__len__")
        size = getattr(self.batch_sampler, "batch_size", None)
        return {
            "kind of data set": "iterable" if iterable else "map",
            "len(dataset)": len(self.dataset) if sized else None,  # type: ignore[arg-type]
            "batch_size": int(size) if hasattr(size, "__index__") else None,  # type: ignore[arg-type]
            "drop_last": bool(self.drop_last),
            "sampler": None if iterable else type(self.sampler).__name__,
            "batch_sampler": type(self.batch_sampler).__name__,
            "num_workers": int(self.num_workers),
            "persistent_workers": bool(self.persistent_workers),
            "in_order": bool(self.in_order),
            "track_rng": bool(self.track_rng),
            "world size": world()[0],
        }
