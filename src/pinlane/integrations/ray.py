"""Ray Train's `prepare_data_loader`, which would rebuild torch's loader to shard it."""

from typing import Any, TypeVar

import ray.train
import ray.train.torch
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from pinlane.integrations._arguments import extra_arguments, torch_arguments
from pinlane.loader.dataloader import DataLoader

__all__ = ["prepare_data_loader"]

T = TypeVar("T")


def prepare_data_loader(
    data_loader: DataLoader[T],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> DataLoader[T]:
    """Shard a loader over Ray Train's workers. Call it in the training function.

    As with Ray's, an iterable dataset must shard itself, and `loader.sampler.set_epoch(epoch)`
    reshuffles. The loader makes the copies to the device, so it knows when each has ended.

    Args:
        data_loader: A `pinlane.DataLoader`.
        add_dist_sampler: Give it a `DistributedSampler`, if it has none.
        move_to_device: Deliver batches on this worker's device.
        auto_transfer: Ray's switch for copying on a second stream. It has no effect, since the
            loader chooses its streams itself.

    Returns:
        A pinlane loader of this worker's share.

    Raises:
        TypeError: `data_loader` is not pinlane's.
        ValueError: Sharding would replace a custom sampler.
    """
    if not isinstance(data_loader, DataLoader):
        kind = type(data_loader)
        raise TypeError(
            f"prepare_data_loader() needs a pinlane.DataLoader; got a {kind.__module__}."
            f"{kind.__name__}. For other loaders use ray.train.torch.prepare_data_loader()."
        )
    changes: dict[str, Any] = {}
    context = ray.train.get_context()
    size = context.get_world_size()
    rank = context.get_world_rank()
    if add_dist_sampler and size > 1 and _needs_sharding(data_loader):
        shuffle = _shuffles(data_loader)
        changes["sampler"] = DistributedSampler(data_loader.dataset, size, rank, shuffle)
    if move_to_device and extra_arguments(data_loader)["device"] is None:
        device = ray.train.torch.get_device()
        if device.type != "cpu":
            changes["device"] = device
    if not changes:
        return data_loader
    return DataLoader(**torch_arguments(data_loader) | extra_arguments(data_loader) | changes)


def _needs_sharding(loader: DataLoader[Any]) -> bool:
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    return not isinstance(loader.dataset, IterableDataset) and not any(
        isinstance(sampler, DistributedSampler) for sampler in samplers
    )


def _shuffles(loader: DataLoader[Any]) -> bool:
    """Refuses an order that a DistributedSampler would change, such as a weighted one."""
    sampler: Any = torch_arguments(loader).get("batch_sampler", loader.sampler)
    plain = type(sampler) in (SequentialSampler, RandomSampler)
    if not plain or getattr(sampler, "replacement", False) or len(sampler) != len(loader.dataset):  # type: ignore[arg-type]
        raise ValueError(
            f"Sharding would replace the loader's {type(sampler).__name__} and change which "
            "samples are drawn. Shard in the sampler, and pass add_dist_sampler=False."
        )
    return type(sampler) is RandomSampler
