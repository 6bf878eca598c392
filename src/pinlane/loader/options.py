"""A loader's options as frozen records. The engine never reads the loader itself."""

import dataclasses
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.utils.data import ChainDataset, IterableDataset, default_collate, default_convert

from pinlane.cache.settings import CacheSettings
from pinlane.loader.stateful import is_stateful
from pinlane.system import cores, installed, torch_private
from pinlane.vision.report import FusionReport
from pinlane.vision.scope import load_kernel

_RAY_OPTIONS = (
    *("num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "label_selector"),
    *("runtime_env", "enable_task_events"),
)


class AutoWorkers(int):
    """What `num_workers="auto"` reads as. A loader that is given one is "auto" too."""


class GivenFactor(int):
    """A `prefetch_factor` that the user passed. torch stores its default of 2 in the same way."""


@dataclass(frozen=True)
class ExtraOptions:
    """The options that torch's loader does not have. `DataLoader` documents them."""

    device: Any = None
    fence: str = "all_streams"
    max_worker_restarts: int = 0
    track_rng: bool = False
    seed: int | Literal["auto"] | None = None
    concurrency: int = 1
    max_skipped_samples: int = 0
    snapshot_every_n_steps: int | None = None
    cache: str | int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    fuse_transforms: bool = False
    prefetch_next_epoch: bool = False
    worker_method: str = "multiprocessing"
    ray_options: Mapping[str, Any] | None = None
    auto_workers: bool = False
    """Whether `num_workers` is "auto". Then there is a seed."""

    def __post_init__(self) -> None:
        if self.fence not in ("all_streams", "current_stream"):
            raise ValueError(f"fence must be 'all_streams' or 'current_stream'; got {self.fence!r}")
        CacheSettings.parse(self.cache, self.cache_dir)
        check_integer("max_worker_restarts", self.max_worker_restarts, least=0)
        check_integer("concurrency", self.concurrency, least=1)
        check_integer("max_skipped_samples", self.max_skipped_samples, least=0)
        self._check_worker_method()
        if self.seed is None and (self.auto_workers or self.worker_method == "ray"):
            object.__setattr__(self, "seed", "auto")
        if isinstance(self.seed, str):
            if self.seed != "auto":
                raise ValueError(f"seed must be an integer or 'auto'; got {self.seed!r}")
        elif self.seed is not None:
            check_integer("seed", self.seed, least=-(2**63))
        if self.snapshot_every_n_steps is not None:
            check_integer("snapshot_every_n_steps", self.snapshot_every_n_steps, least=1)
        if self.fuse_transforms not in (True, False):
            raise ValueError(f"fuse_transforms must be True or False; got {self.fuse_transforms!r}")
        if self.fuse_transforms:
            installed.require_vision()

    def _check_worker_method(self) -> None:
        if self.worker_method not in ("multiprocessing", "ray"):
            raise ValueError(
                f"worker_method must be 'multiprocessing' or 'ray'; got {self.worker_method!r}"
            )
        if self.worker_method == "ray":
            installed.require_ray()
        if self.ray_options is None:
            return
        if self.worker_method != "ray":
            raise ValueError("ray_options needs worker_method='ray'.")
        if not isinstance(self.ray_options, Mapping):
            raise ValueError(f"ray_options must be a dict; got {self.ray_options!r}")
        if others := [name for name in self.ray_options if name not in _RAY_OPTIONS]:
            raise ValueError(
                f"ray_options may hold {', '.join(_RAY_OPTIONS)}; got {others[0]!r}. The loader "
                "itself places, names and restarts its actors: choose nodes with resources or "
                "label_selector, and allow restarts with max_worker_restarts."
            )

    def check_workers(self, dataset: Any, persistent: bool) -> None:
        """Raise ValueError if `prefetch_next_epoch` cannot serve a loader with these workers."""
        if not self.prefetch_next_epoch:
            return
        if not hasattr(self.seed, "__index__"):
            need = "an integer seed, from which the next epoch's order follows. Pass seed=0"
        elif not persistent:
            need = "workers that outlast an epoch. Pass num_workers and persistent_workers=True"
        elif not can_share(dataset):
            need = "a map-style dataset without a state_dict(). Leave the option out"
        else:
            return
        raise ValueError(f"prefetch_next_epoch=True needs {need}.")

    def check_dataset(self, dataset: Any) -> None:
        """Raise ValueError for an option that cannot serve this dataset."""
        if isinstance(dataset, IterableDataset):
            if self.concurrency > 1:
                raise ValueError(
                    f"concurrency={self.concurrency} needs a map-style dataset: an iterable one "
                    "gives its items one after another. Raise num_workers instead."
                )
            if self.max_skipped_samples:
                raise ValueError(
                    "max_skipped_samples needs a map-style dataset: a generator cannot go on "
                    "after an error. Catch the error inside the dataset's __iter__ instead."
                )
        elif self.concurrency > 1 and is_stateful(dataset):
            raise ValueError(
                f"concurrency={self.concurrency} cannot serve a dataset with a state_dict(): with "
                "fetches in flight, no state would match a batch. Raise num_workers instead."
            )


EXTRA_NAMES = tuple(f.name for f in dataclasses.fields(ExtraOptions) if f.name != "auto_workers")
"""The extra arguments of `DataLoader`, which are its attributes too."""


def check_integer(name: str, value: Any, least: int) -> None:
    """Raise ValueError unless the option is an integer of at least `least`."""
    if not hasattr(value, "__index__") or operator.index(value) < least:
        bound = f" from {least} up" if least >= 0 else ""
        raise ValueError(f"{name} must be an integer{bound}; got {value!r}")


def first_worker_count(dataset: Any) -> int:
    """Where "auto" begins. It stays at one where each copy of the dataset has a position."""
    return 2 if can_share(dataset) and cores.share() >= 2 else 1


def can_share(dataset: Any) -> bool:
    """Whether any worker's copy of the dataset can fetch any sample."""
    return not (isinstance(dataset, IterableDataset) or is_stateful(dataset))


@dataclass(frozen=True)
class FetchOptions:
    """What it takes to turn indices into a batch. Each worker gets a copy."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    iterable: bool
    batched: bool
    """False with `batch_size=None`, where one sample is a whole batch."""
    drop_last: bool
    batch_size: int | None
    seeded: bool = False
    concurrency: int = 1
    skips: bool = False
    """Whether a sample that fails is left out of its batch."""
    awaits: bool = True
    """Whether a sample that is a coroutine is awaited."""
    cache: CacheSettings | None = None
    fused: FusionReport | None = None
    """With `fuse_transforms`, where fetches note what became of each step."""
    pinned: bool = False
    """Whether `pin_memory=True` or `device=` applies, so that aliases in a batch come apart."""


@dataclass(frozen=True)
class Options:
    """All of a loader's options, as they were when it was read."""

    fetch: FetchOptions
    extra: ExtraOptions
    sampler: Any
    batch_sampler: Any
    index_sampler: Any
    """Whichever of the two gives the indices of each batch."""
    generator: torch.Generator | None
    num_workers: int
    """With "auto", the number to begin with."""
    prefetch_factor: int
    prefetch_was_given: bool
    """Whether the user chose `prefetch_factor`, which then bounds an adaptive window too."""
    persistent_workers: bool
    in_order: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    context: Any
    pin_memory: bool
    pin_memory_device: str

    @classmethod
    def read(cls, loader: torch.utils.data.DataLoader[Any], extra: ExtraOptions) -> "Options":
        """Read torch's own attributes of any DataLoader."""
        fetch = FetchOptions(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            iterable=isinstance(loader.dataset, IterableDataset),
            batched=torch_private.auto_collation(loader),
            drop_last=loader.drop_last,
            batch_size=loader.batch_size,
            seeded=extra.seed is not None,
            concurrency=int(extra.concurrency),
            skips=bool(extra.max_skipped_samples),
            cache=CacheSettings.parse(extra.cache, extra.cache_dir),
            fused=FusionReport() if extra.fuse_transforms else None,
            pinned=bool(loader.pin_memory) or extra.device is not None,
            # torch's loader passes coroutines on, and the user's own code may await them.
            awaits=extra.concurrency > 1
            or loader.collate_fn is default_collate
            or (loader.collate_fn is default_convert and loader.num_workers > 0),
        )
        auto = extra.auto_workers
        return cls(
            fetch=fetch,
            extra=extra,
            sampler=loader.sampler,
            batch_sampler=loader.batch_sampler,
            index_sampler=torch_private.index_sampler(loader),
            generator=loader.generator,
            num_workers=first_worker_count(loader.dataset) if auto else loader.num_workers,
            prefetch_factor=loader.prefetch_factor or (2 if auto else 0),
            prefetch_was_given=isinstance(loader.prefetch_factor, GivenFactor)
            or loader.prefetch_factor not in (None, 2),
            persistent_workers=loader.persistent_workers,
            in_order=loader.in_order,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            context=loader.multiprocessing_context or torch.multiprocessing,
            pin_memory=bool(loader.pin_memory),
            pin_memory_device=str(loader.pin_memory_device or ""),
        )

    @property
    def any_worker(self) -> bool:
        """Whether any free worker takes the next batch, instead of taking turns as torch's do."""
        fetch = self.fetch
        free = fetch.seeded or fetch.concurrency > 1
        return bool(self.num_workers) and free and can_share(fetch.dataset)

    @property
    def wants_repeatable(self) -> bool:
        """Whether the user has asked for random draws that can be repeated."""
        seed = self.extra.seed
        has_seed = seed is not None and seed != "auto"
        return has_seed or self.generator is not None or self.extra.track_rng

    def without_data(self) -> "Options":
        """A copy for advice, without the user's objects. Its dataset only answers `can_share`."""
        dataset = () if can_share(self.fetch.dataset) else ChainDataset(())
        fetch = dataclasses.replace(self.fetch, dataset=dataset, collate_fn=list)
        samplers = dict.fromkeys(("sampler", "batch_sampler", "index_sampler"), ())
        return dataclasses.replace(self, fetch=fetch, worker_init_fn=None, **samplers)  # type: ignore[arg-type]

    def check(self) -> None:
        """Refuse what torch's loader refuses only in `iter()`, with its type of error."""
        self.extra.check_dataset(self.fetch.dataset)
        if self.extra.fuse_transforms:
            load_kernel()  # once, before any worker starts
        persistent = self.persistent_workers and self.num_workers > 0
        self.extra.check_workers(self.fetch.dataset, persistent)
        if self.num_workers == 0 and self.timeout != 0 and self.fetch.concurrency == 1:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        if self.num_workers > 0 and not self.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
