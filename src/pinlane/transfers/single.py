"""The commonest transfers, of one plain tensor, without the cost of a nest and a plan.

Each function returns None where it does not apply, and the general way then takes over.
"""

import ctypes
from collections import deque
from typing import Any, NamedTuple

import torch

from pinlane.accelerator.current import current_accelerator
from pinlane.accelerator.hooks import Fence
from pinlane.arrays import tensors
from pinlane.arrays.layout import AddressRange
from pinlane.memory import in_place, pools
from pinlane.memory.bounds import bounds
from pinlane.memory.budget import budget
from pinlane.pinning.pin import empty_like
from pinlane.system import forks, torch_private
from pinlane.transfers import in_flight, links, staging
from pinlane.transfers.in_flight import CopiedRange, Copy
from pinlane.transfers.via_torch import TorchLink, current_stream, link_on


class _Staged(NamedTuple):
    """The pinned copy of a small source. Once `fence` has passed, it can hold the next one."""

    kind: tuple[Any, ...]
    """Its accelerator, pool, dtype, shape and strides."""
    tensor: torch.Tensor
    fence: Fence


_last_staged = deque[_Staged](maxlen=1)  # whoever pops it has it alone, so there is no lock
budget.collect_hooks.append(lambda reclaiming: _last_staged.clear())


@forks.in_child
def _abandon() -> None:
    forks.kept_alive.extend(_last_staged)
    _last_staged.clear()


def _reusable(kind: tuple[Any, ...]) -> torch.Tensor | None:
    try:
        last = _last_staged.pop()
    except IndexError:
        return None
    return last.tensor if last.kind == kind and last.fence.done() else None


def to_device(tensor: torch.Tensor, device: object) -> torch.Tensor | None:
    """`to_device` of a tensor that is pinned or small."""
    if in_flight.watcher is not None or not tensors.is_plain(tensor):
        return None
    link = links.link_to(device)
    if type(link) is not TorchLink:
        return None
    hooks = link.hooks
    stream = current_stream(link.device)
    host = AddressRange(tensor.data_ptr(), tensor.nbytes)
    if stream.stream is None or not host.nbytes:
        return None
    in_flight.get_ready(hooks)
    ranges: tuple[CopiedRange, ...] = ()
    kind = None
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
        kind = hooks, pools.account(), tensor.dtype, tensor.shape, tensor.stride()
        staged = _reusable(kind)
        source = tensor
        tensor = empty_like(hooks, tensor) if staged is None else staged
        ctypes.memmove(tensor.data_ptr(), source.data_ptr(), host.nbytes)
    else:
        return None
    moved = tensor.to(link.device, non_blocking=True)
    key = link.key(moved)
    keep = tensor.untyped_storage()
    begun = in_flight.hold(Copy(hooks, stream, False, ranges, None, key, host.nbytes, keep), None)
    if kind is not None:
        _last_staged.append(_Staged(kind, tensor, begun.fence))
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
        nbytes = host.nbytes
        keep = (host.untyped_storage(), tensor.untyped_storage())
        ranges = (CopiedRange(AddressRange(host.data_ptr(), nbytes), 0),)
        key = link_on(hooks, stream.device).key(tensor)
        in_flight.hold(Copy(hooks, stream, True, ranges, None, key, nbytes, keep), None)
        return host
    return host.copy_(tensor)
