"""Copy tensors into reusable pinned buffers and wait, for offloading and checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch

from pinlane.accelerator.current import current_accelerator
from pinlane.arrays import leaves, tensors
from pinlane.arrays.nests import LEAF, Nest, Reduction
from pinlane.pinning.kept import KeptBuffers
from pinlane.pinning.pin import pinned_copies
from pinlane.transfers import in_flight, links
from pinlane.transfers.api import synchronize
from pinlane.transfers.download import download


def host_copies(found: Sequence[Any], buffers: KeptBuffers, *, snapshot: bool) -> list[Any]:
    """Return pinned copies of host or device arrays. Tied arrays stay tied; gradients are dropped.

    A `snapshot` shares no memory with its source. Otherwise what is pinned already stays where it
    is, and tensors that share a storage on a device go on sharing one, as cuDNN needs.
    """
    hooks = current_accelerator()
    # Any stream may still be writing the sources, or reading what the buffers held before.
    synchronize()
    with torch.inference_mode(False), torch.no_grad():
        nest = Nest([leaves.bare(array) for array in found], _open)
        results, begun = download(nest.leaves, buffers.place, keep_storages=not snapshot)
        on_host = [i for i, leaf in enumerate(nest.leaves) if leaves.locate(leaf) is leaves.HOST]
        arrays = [results[index] for index in on_host]
        copies = pinned_copies(
            hooks, arrays, buffers.place, even_pinned=snapshot, keep_alignment=not snapshot
        )
        for index, copy in zip(on_host, copies, strict=True):
            results[index] = copy
        in_flight.wait(begun)
        in_flight.report()
        return list(nest.replace(results))


def _open(obj: Any) -> Reduction | None:
    """Open a wrapper such as a DTensor into its inner tensors, keeping its mesh and the like."""
    if not (isinstance(obj, torch.Tensor) and tensors.is_wrapper(obj) and is_flattenable(obj)):
        return leaves.open_leaf(obj) or (LEAF if links.link_from(obj) else None)
    wrapper: Any = obj
    names, details = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names}

    def wrap(inner: dict[str, Any]) -> Any:
        return type(wrapper).__tensor_unflatten__(parts | inner, details, obj.shape, obj.stride())

    return wrap, ({name: part for name, part in parts.items() if leaves.is_tensor(part)},)


def is_flattenable(tensor: torch.Tensor) -> bool:
    """Whether its class can name the tensors that it wraps. Jagged ones are opened otherwise."""
    return hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested
