"""The commonest transfers, of one plain tensor, without the cost of a nest and a plan.

Each function returns None where it does not apply, and the general way then takes over.
"""

from typing import Any

import torch

from pinlane.accelerator.current import current_accelerator
from pinlane.arrays import tensors
from pinlane.arrays.layout import AddressRange
from pinlane.memory import in_place
from pinlane.memory.bounds import bounds
from pinlane.pinning.pin import empty_like
from pinlane.system import torch_private
from pinlane.transfers import in_flight, links, staging
from pinlane.transfers.in_flight import CopiedRange, Copy
from pinlane.transfers.via_torch import TorchLink, current_stream


def to_device(tensor: torch.Tensor, device: object) -> torch.Tensor | None:
    """`to_device` of a tensor that is pinned or small."""
    if in_flight.watcher is not None or not tensors.is_plain(tensor):
        return None
    link = links.link_to(device)
    if type(link) is not TorchLink:
        return None
    hooks, stream = link.hooks, current_stream(link.device)
    host = AddressRange(tensor.data_ptr(), tensor.nbytes)
    if stream.stream is None or not host.nbytes:
        return None
    in_flight.get_ready(hooks)
    ranges: tuple[CopiedRange, ...] = ()
    if in_place.verdict(hooks, host.start, host.start + host.nbytes) is False:
        return None
    if found := bounds(hooks).find(*host):
        if host.start < found[0] or sum(host) > sum(found):
            return None
        ranges = (CopiedRange(host, 0),)
    elif torch_private.unpatched_is_pinned(tensor):
        ranges = (CopiedRange(host, 0),)
    elif host.nbytes <= staging.SMALLEST_BLOCK_BYTES:  # more may have to go in pieces
        in_flight.before_reading([host])
        tensor = empty_like(hooks, tensor).copy_(tensor)
    else:
        return None
    moved = tensor.to(link.device, non_blocking=True)
    key, keep = link.key(moved), tensor.untyped_storage()
    in_flight.hold(Copy(hooks, stream, False, ranges, None, key, host.nbytes, keep), None)
    return moved


def to_host(tensor: Any, non_blocking: bool) -> torch.Tensor | None:
    """`to_host` of a contiguous tensor on a device."""
    if in_flight.watcher is not None or tensor.is_cpu or not tensors.is_only_bytes(tensor):
        return None
    hooks = current_accelerator()
    in_flight.get_ready(hooks)
    host: torch.Tensor = empty_like(hooks, tensor)
    if non_blocking and (stream := current_stream(tensor.device)).stream is not None:
        host.copy_(tensor, non_blocking=True)
        link = TorchLink(hooks, tensor.device)
        in_flight.add(link.describe(host, tensor, stream, fills_host=True))
        return host
    return host.copy_(tensor)
