"""The arguments with which a pinlane loader can be built in another loader's place."""

from typing import Any

import torch
from torch.utils.data import IterableDataset

from pinlane.loader.dataloader import DataLoader, extra_options
from pinlane.loader.limitations import torch_defaults
from pinlane.loader.options import EXTRA_NAMES

_BATCHING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")


def extra_arguments(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments that torch's loader does not have."""
    extra = extra_options(loader)
    return {name: getattr(extra, name) for name in EXTRA_NAMES}


def torch_arguments(loader: torch.utils.data.DataLoader[Any]) -> dict[str, Any]:
    """Torch's arguments. The samplers are shared, since frameworks go on adjusting them."""
    names = [name for name in torch_defaults() if name not in _BATCHING and hasattr(loader, name)]
    found = {"dataset": loader.dataset} | {name: getattr(loader, name) for name in names}
    if loader.batch_sampler is not None and loader.batch_size is None:
        return found | {"batch_sampler": loader.batch_sampler}
    sampler = None if isinstance(loader.dataset, IterableDataset) else loader.sampler
    return found | {
        "batch_size": loader.batch_size,
        "sampler": sampler,
        "drop_last": loader.drop_last,
    }
