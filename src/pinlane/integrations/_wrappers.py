"""Finding the DataLoader inside the wrappers that frameworks hand out."""

from typing import Any

import torch

from pinlane.loader.engine import Loader

_ALWAYS_WRAP = (
    "base_dataloader",  # Accelerate
    "_dataloader",  # Fabric, Ray
)
_MAY_WRAP = (
    "loader",  # the prefetchers of timm and PyG
    "pipeline",  # WebDataset's list of stages
)


def inner_loader(wrapper: Any, caller: str) -> Loader:
    """The DataLoader that does the loading for `wrapper`, which may be that object itself."""
    found = wrapper
    for _ in range(8):
        # Not `isinstance`: Accelerate's wrappers claim the class of the loader inside them.
        is_loader = issubclass(type(found), torch.utils.data.DataLoader)
        # A subclass that never ran torch's constructor only poses as a loader.
        is_loader = is_loader and hasattr(found, "multiprocessing_context")
        names = _ALWAYS_WRAP if is_loader else _ALWAYS_WRAP + _MAY_WRAP
        attributes = getattr(found, "__dict__", {})
        inner = next((attributes[name] for name in names if name in attributes), None)
        if inner is None:
            if is_loader:
                return found  # type: ignore[no-any-return]
            break
        found = inner[0] if isinstance(inner, list) and inner else inner
    raise TypeError(
        f"{caller}() needs a torch DataLoader, or a framework's wrapper around one; got a "
        f"{type(wrapper).__name__}. Pass the DataLoader that it holds."
    )
