"""Put pinlane's loader inside the wrapper that Accelerate has built around torch's."""

import copy
from collections.abc import Mapping
from typing import Any

from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher

from pinlane.integrations._arguments import torch_arguments
from pinlane.loader.dataloader import DataLoader


class _DispatchedLoader(DataLoader[Any]):
    """Its state stays at the start of a round: Accelerate asks while it reads the next one."""

    batches_per_round = 1
    _round: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._round is None or state["yielded"] % self.batches_per_round == 0:
            self._round = state
        return copy.copy(self._round)


def swap_loader(prepared: Any, options: Mapping[str, Any]) -> Any:
    """The wrapper stays, and with it Accelerate's sharding, seeding and gradient bookkeeping."""
    if not isinstance(prepared, DataLoaderAdapter):
        raise TypeError(
            f"Cannot put pinlane's DataLoader inside a {type(prepared).__name__}: only inside the "
            "loaders of accelerate.data_loader. On XLA, use torch's DataLoader."
        )
    base = prepared.base_dataloader
    if isinstance(base, DataLoader):
        return prepared
    rounds = _batches_per_round(prepared)
    loader: Any = (DataLoader if rounds == 1 else _DispatchedLoader)(**torch_arguments(base), **options)
    if rounds > 1:
        loader.batches_per_round = rounds
    prepared.base_dataloader = loader
    prepared.dl_state_dict = loader.state_dict()
    return prepared


def _batches_per_round(prepared: Any) -> int:
    if not isinstance(prepared, DataLoaderDispatcher):
        return 1
    return 1 if prepared.split_batches or prepared.submesh_tp else prepared.state.num_processes
