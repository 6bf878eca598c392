"""Accelerate's `prepare` and `skip_first_batches`, which would rebuild torch's loader."""

from typing import Any

import accelerate
from accelerate import data_loader

from pinlane.integrations import _versions
from pinlane.integrations._arguments import extra_arguments, torch_arguments
from pinlane.integrations._swap import continue_epochs, swap_loader
from pinlane.loader.dataloader import DataLoader

__all__ = ["prepare", "skip_first_batches"]


def prepare(
    accelerator: accelerate.Accelerator, *objects: Any, device_placement: list[bool] | None = None
) -> Any:
    """Call `accelerator.prepare(*objects)`, but keep pinlane's loaders from becoming torch's.

    Args:
        accelerator: The `accelerate.Accelerator`.
        objects: Models, optimizers, loaders and schedulers, as for `accelerator.prepare`.
        device_placement: As for `accelerator.prepare`.

    Returns:
        The prepared objects, in the same order.

    Raises:
        TypeError: The first argument is not an Accelerator.

    Example:
        >>> model, optimizer, loader = prepare(accelerator, model, optimizer, loader)
    """
    if not isinstance(accelerator, accelerate.Accelerator):
        raise TypeError(
            f"The first argument must be the Accelerator; got a {type(accelerator).__name__}. "
            "Call prepare(accelerator, model, optimizer, loader)."
        )
    result = accelerator.prepare(*objects, device_placement=device_placement)
    for given, prepared in zip(objects, (result,) if len(objects) == 1 else result, strict=True):
        if isinstance(given, DataLoader):
            swap_loader(prepared, extra_arguments(_inner(given)))
    return result


def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    """Call Accelerate's function of this name, but keep a pinlane loader from becoming torch's.

    Args:
        dataloader: A `pinlane.DataLoader`, or what `prepare` made of one.
        num_batches: How many batches to skip.

    Returns:
        A loader that starts after those batches.

    Raises:
        TypeError: `dataloader` is not pinlane's.

    Example:
        >>> rest = skip_first_batches(loader, 100)
    """
    inner = _inner(dataloader)
    if not isinstance(inner, DataLoader):
        raise TypeError(
            f"skip_first_batches() needs a pinlane.DataLoader; got a {type(inner).__module__}."
            f"{type(inner).__name__}. Accelerator.prepare() swaps the loader for torch's: "
            "use pinlane.integrations.accelerate.prepare() instead."
        )
    _versions.require("accelerate")
    rest = accelerate.skip_first_batches(dataloader, num_batches)
    if inner is dataloader and not isinstance(rest, data_loader.DataLoaderAdapter):
        rest = DataLoader(**torch_arguments(rest), **extra_arguments(inner))
    else:
        swap_loader(rest, extra_arguments(inner))
    continue_epochs(inner, _inner(rest))
    return rest


def _inner(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)
