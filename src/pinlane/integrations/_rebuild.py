"""A pinlane loader with the arguments of another loader."""

import inspect
from typing import Any

import torch
from torch.utils.data import IterableDataset

from pinlane.loader.dataloader import DataLoader

_STOCK = inspect.signature(torch.utils.data.DataLoader).parameters
_BATCHING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
EXTRAS = tuple(name for name in inspect.signature(DataLoader).parameters if name not in _STOCK)


def extras(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments that torch's loader does not have."""
    return {name: getattr(loader, name) for name in EXTRAS}


def arguments(loader: torch.utils.data.DataLoader[Any]) -> dict[str, Any]:
    """Torch's arguments. The samplers are shared, since frameworks go on adjusting them."""
    found = {name: getattr(loader, name) for name in _STOCK if name not in _BATCHING}
    if loader.batch_sampler is not None and loader.batch_size is None:
        return found | {"batch_sampler": loader.batch_sampler}
    sampler = None if isinstance(loader.dataset, IterableDataset) else loader.sampler
    return found | {
        "batch_size": loader.batch_size,
        "sampler": sampler,
        "drop_last": loader.drop_last,
    }
