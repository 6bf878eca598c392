"""`to_device`, `to_host`, `wait` and `synchronize`."""

import sys
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, overload

from pinlane.accelerator import devices
from pinlane.accelerator.current import current_accelerator
from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import SupportsSynchronize
from pinlane.arrays import leaves
from pinlane.arrays.leaves import FAKE, HOST
from pinlane.arrays.nests import LEAF, Nest, Reduction
from pinlane.memory.budget import budget
from pinlane.pinning.pin import pin_for
from pinlane.transfers import in_flight, into, links
from pinlane.transfers.download import download
from pinlane.transfers.in_flight import Transfer
from pinlane.transfers.staging import Sender
from pinlane.transfers.upload import Upload

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")


@overload
def to_device(obj: Any, device: object = None, *, out: T) -> T: ...
@overload
def to_device(obj: "NDArray[Any]", device: object = None) -> Any: ...
@overload
def to_device(obj: T, device: object = None) -> T: ...
def to_device(obj: Any, device: object = None, *, out: Any = None) -> Any:
    """Begin to copy a tensor, a NumPy array or any nest of them, on the current stream.

    The result can be used on that stream at once, and `obj` can be dropped. Pinned parts of `obj`
    must not be written to before `wait(obj)`.

    Args:
        obj: What to copy.
        device: An index, a name such as "cuda:1" or a torch.device. None is the current device.
        out: A nest of the same structure on the device, to copy into.

    Returns:
        `out`, or else a nest like `obj` whose arrays are the device's.

    Raises:
        AcceleratorUnavailableError: There is no such device.
        OutOfPinnedMemoryError: Not even a small staging block can be pinned.
        TypeError: `obj` is an iterator, or holds an array that the device cannot take.
        ValueError: `out` does not match `obj`. Nothing has been copied then.

    Example:
        >>> batch = pinlane.to_device({"image": torch.rand(3, 8, 8)})
    """
    if out is None and _is_tensor(obj) and (moved := _single().to_device(obj, device)) is not None:
        return moved
    found = Nest(obj, links.open_array)
    found.refuse_iterators("to_device")
    if out is None and FAKE in map(leaves.locate, found.leaves):
        return found.replace([links.via_torch().move_fake(leaf, device) for leaf in found.leaves])
    link = links.link_to(device)
    if out is not None:
        begun = into.copy_into(out, obj, link, any_device=device is None)
        return _after(out, begun if link is None else [])
    if link is None:
        nest = leaves.take_apart(obj, links.open_array)
        results, begun = download(nest.leaves)
        return _after(nest.replace(results), begun)
    in_flight.get_ready(link.hooks)
    nest = leaves.take_apart(obj, links.opener_for(link))
    return Upload(Sender(link, link.current_stream()), nest).finish()


@overload
def to_host(obj: Any, non_blocking: bool = False, *, out: T) -> T: ...
@overload
def to_host(obj: T, non_blocking: bool = False) -> T: ...
def to_host(obj: Any, non_blocking: bool = False, *, out: Any = None) -> Any:
    """Copy a device array, or any nest of them, into pinned memory.

    Args:
        obj: What to copy. Arrays on the host are pinned as by `pin_memory`.
        non_blocking: Return at once. The result must not be read or written before `wait(result)`.
        out: A nest of the same structure on the host, to copy into.

    Returns:
        `out`, or else a nest like `obj` whose arrays are pinned. Tied arrays stay tied.

    Raises:
        OutOfPinnedMemoryError: The limit or the driver allows no more.
        TypeError: `obj` is an iterator, or a collection of them.
        ValueError: `out` does not match `obj`. Nothing has been copied then.

    Example:
        >>> state = pinlane.to_host(model.state_dict())
        >>> pinlane.to_host(model.state_dict(), out=state)  # later, with no allocation
    """
    if (
        out is None
        and _is_tensor(obj)
        and (back := _single().to_host(obj, non_blocking)) is not None
    ):
        return back
    hooks = current_accelerator()
    links.has_arrays(hooks)
    nest = leaves.take_apart(obj, links.open_array)
    nest.refuse_iterators("to_host")
    if out is not None:
        result = out
        begun = into.copy_into(out, obj, None)
    else:
        found = [leaf.cpu() if leaves.locate(leaf) is FAKE else leaf for leaf in nest.leaves]
        on_host = {i: leaf for i, leaf in enumerate(found) if links.link_from(leaf) is None}
        results, begun = download(found)
        for index, copy in pin_for(hooks, on_host).items():
            results[index] = copy
        result = nest.replace(results)
    return result if non_blocking else _after(result, begun)


def _is_tensor(obj: object) -> bool:
    """Whether `obj` is exactly a `torch.Tensor`, and not of a subclass."""
    return type(obj) is getattr(sys.modules.get("torch"), "Tensor", None)


@cache
def _single() -> Any:
    from pinlane.transfers import single

    return single


def _after(result: T, transfers: list[Transfer]) -> T:
    in_flight.wait(transfers)
    in_flight.report()
    return result


def wait(obj: object) -> None:
    """Block until pinlane's copies from and into the arrays of `obj` have finished.

    Args:
        obj: An array on the host or on a device, or any nest of them.

    Raises:
        TypeError: `obj` is an iterator, or a collection of them.

    Example:
        >>> result = pinlane.to_host(batch, non_blocking=True)
        >>> pinlane.wait(result)
    """
    ranges = []
    keys = set()
    nest = Nest(obj, _open_parts)
    nest.refuse_iterators("wait")
    for leaf in nest.leaves:
        if link := links.link_from(leaf):
            found = link.locate(leaf)
            keys.add(found and link.key(found.memory))  # None: it may be any memory
        elif leaves.locate(leaf) is HOST:
            ranges.append(leaves.extent(leaf).range)
    chosen = [
        transfer
        for transfer in in_flight.transfers()
        if transfer.copy.memory_key in keys or None in keys or transfer.touches(ranges)
    ]
    for hooks in {transfer.copy.hooks for transfer in chosen}:
        in_flight.get_ready(hooks)
    _after(None, chosen)


def _open_parts(obj: Any) -> Reduction | None:
    return leaves.open_leaf(obj) or (LEAF if links.link_from(obj) else None)


def synchronize(device: object = None) -> None:
    """Block until a device is idle.

    Pinned memory that was waiting for the device can be reused afterwards, whatever the thread.

    Args:
        device: As for `to_device`. Without an index, every device that this process has used.

    Raises:
        AcceleratorUnavailableError: There is no such device.

    Example:
        >>> pinlane.synchronize()
    """
    if devices.parse(device)[0] == "meta":
        return
    found = devices.resolve(device)
    hooks = found.hooks
    index = found.index
    in_flight.get_ready(hooks)

    def block() -> None:
        if isinstance(hooks, SupportsSynchronize):
            hooks.synchronize(index)
        else:
            fencing(hooks).synchronize()

    in_flight.wait([t for t in in_flight.transfers() if _is_on(t, found)], first=block)
    for holder in budget.holders():
        holder.settle(hooks)
    in_flight.report()


def _is_on(transfer: Transfer, device: devices.Device) -> bool:
    index = devices.parse(transfer.copy.stream.device)[1]
    return transfer.copy.hooks is device.hooks and device.index in (None, index)
