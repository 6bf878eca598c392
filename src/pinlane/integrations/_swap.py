"""Put pinlane's loader inside the wrapper that Accelerate has built around torch's."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from accelerate import data_loader

from pinlane.integrations import _versions
from pinlane.integrations._arguments import torch_arguments
from pinlane.loader.dataloader import DataLoader, extra_options
from pinlane.loader.engine import engine_of


class _WrappedLoader(DataLoader[Any]):
    """Follows the wrapper's `set_epoch`, which Accelerate passes on only to samplers."""

    wrapper: Callable[[], Any] | None = None
    batches_per_round = 1
    """How many batches the wrapper reads for each that it gives, and so how far it reads ahead."""
    after_first_round: Callable[[], None] | None = None
    """Called once, when the next iterator has given that many."""
    _counted = -1
    """The wrapper's epoch at the last `iter()`. It counts on by itself after a whole epoch."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.wrapper is not None and (wrapper := self.wrapper()) is not None:
            if wrapper.iteration not in (self._counted, self._counted + 1):
                self.set_epoch(wrapper.iteration)
            self._counted = wrapper.iteration
        batches = super().__iter__()
        call = vars(self).pop("after_first_round", None)
        return batches if call is None else _calling(call, self.batches_per_round, batches)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"wrapper": None}


class _DispatchedLoader(_WrappedLoader):
    """Its state stays at the start of a round: Accelerate asks while it reads the next one."""

    _round: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._round is None or state["yielded"] % self.batches_per_round == 0:
            self._round = state
        return copy.copy(self._round)


def swap_loader(prepared: Any, options: Mapping[str, Any]) -> Any:
    """The wrapper stays, and with it Accelerate's sharding, seeding and gradient bookkeeping."""
    _versions.require("accelerate")
    if not isinstance(prepared, data_loader.DataLoaderAdapter):
        raise TypeError(
            f"Cannot put pinlane's DataLoader inside a {type(prepared).__name__}: only inside the "
            "loaders of accelerate.data_loader. On XLA, use torch's DataLoader."
        )
    base = prepared.base_dataloader
    if isinstance(base, DataLoader):
        return prepared
    rounds = _batches_per_round(prepared)
    arguments = torch_arguments(base) | dict(options)
    loader: Any = DataLoader(**arguments)
    extra = extra_options(loader)
    if rounds > 1 or extra.seed is not None or extra.track_rng:
        loader = (_DispatchedLoader if rounds > 1 else _WrappedLoader)(**arguments)
    if extra.seed is not None:
        loader.wrapper = weakref.ref(prepared)
    if rounds > 1:
        loader.batches_per_round = rounds
    prepared.base_dataloader = loader
    prepared.dl_state_dict = loader.state_dict()
    return prepared


def continue_epochs(whole: DataLoader[Any], rest: DataLoader[Any]) -> None:
    """Make the loader that skips some batches begin the epoch that the whole one would."""
    engine_of(rest, extra_options).count_epochs_like(engine_of(whole, extra_options))
    if isinstance(whole, _WrappedLoader) and isinstance(rest, _WrappedLoader):
        rest._counted = whole._counted


def _calling(call: Callable[[], None], after: int, batches: Iterator[Any]) -> Iterator[Any]:
    for count, batch in enumerate(batches, 1):
        if count == after:
            call()
        yield batch


def _batches_per_round(prepared: Any) -> int:
    if not isinstance(prepared, data_loader.DataLoaderDispatcher):
        return 1
    return 1 if prepared.split_batches or prepared.submesh_tp else prepared.state.num_processes
