"""`to_device`, `to_host`, `wait` and `synchronize`, and the loader's `Uploader`."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from pinlane.accelerator import devices
from pinlane.accelerator.current import current_accelerator
from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks, Fence, Stream, SupportsSynchronize
from pinlane.arrays import leaves
from pinlane.arrays.nests import LEAF, Nest, Reduction
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.memory.budget import budget
from pinlane.memory.lease import address_of
from pinlane.pinning.pin import pin_for
from pinlane.system.warn import warn
from pinlane.transfers import in_flight, links
from pinlane.transfers.in_flight import Transfer
from pinlane.transfers.upload import Upload, get_ready, pinned_block

__all__ = ["Upload", "Uploader", "synchronize", "to_device", "to_host", "wait"]

UPLOADS_IN_FLIGHT = 3


def to_device(obj: Any, device: object = None) -> Any:
    """Begin to copy a tensor, a NumPy array or any nest of them, on the current stream.

    The result can be used on that stream at once, and `obj` can be dropped. Pinned parts of `obj`
    must not be written to before `wait(obj)`.
    """
    found = Nest(obj, links.open_array)
    if any(leaves.is_tensor(leaf) and leaves.is_fake(leaf) for leaf in found.leaves):
        return found.replace([_beside_fakes(leaf, device) for leaf in found.leaves])
    link = links.link_to(device)
    if link is None:
        return _download(found, block=True)
    get_ready(link.hooks)
    return Upload(link, link.current_stream(), Nest(obj, link.open)).finish()


def _beside_fakes(leaf: Any, device: object) -> Any:
    return links.torch_links().move_fake(leaf, device) if leaves.is_tensor(leaf) else leaf


def to_host(obj: Any, non_blocking: bool = False) -> Any:
    """A copy in pinned memory of a device array or any nest of them.

    With `non_blocking`, the result must not be read or written before `wait(result)`.
    """
    hooks = current_accelerator()
    links.has_arrays(hooks)
    nest = Nest(obj, links.open_array)
    results = list(nest.leaves)
    on_host = [index for index, leaf in enumerate(results) if links.link_from(leaf) is None]
    sources = [_unfaked(results[index]) for index in on_host]
    for index, copy in zip(on_host, pin_for(hooks, sources), strict=True):
        results[index] = copy
    return _download(nest, block=not non_blocking, results=results)


def _unfaked(leaf: Any) -> Any:
    return leaf.cpu() if leaves.is_tensor(leaf) and leaves.is_fake(leaf) else leaf


def _download(nest: Nest, *, block: bool, results: list[Any] | None = None) -> Any:
    results = results or list(nest.leaves)
    begun: list[Transfer] = []
    for index, leaf in enumerate(nest.leaves):
        if link := links.link_from(leaf):
            if not begun:
                get_ready(link.hooks)
            results[index], copy = link.download(leaf)
            begun += [in_flight.add(copy)] if copy else []
    if block:
        in_flight.wait(begun)
        in_flight.report()
    return nest.replace(results)


def wait(obj: Any) -> None:
    """Block until pinlane's copies from and into the arrays of `obj` have finished."""
    spans, keys = [], set()
    for leaf in Nest(obj, _open_parts).leaves:
        if link := links.link_from(leaf):
            keys.add(link.key_of(leaf))
        elif type(leaf) is np.ndarray or not leaves.is_fake(leaf):
            spans.append(leaves.extent(leaf)[:2])
    chosen = [
        transfer
        for transfer in in_flight.transfers()
        if transfer.copy.device in keys or None in keys or transfer.touches(spans)
    ]
    for hooks in {transfer.copy.hooks for transfer in chosen}:
        get_ready(hooks)
    in_flight.wait(chosen)
    in_flight.report()


def _open_parts(obj: Any) -> Reduction | None:
    return leaves.open_leaf(obj) or (LEAF if links.link_from(obj) else None)


def synchronize(device: object = None) -> None:
    """Block until a device is idle; without an index, every device that this process has used.

    Pinned memory that was waiting for the device can be reused afterwards, whatever the thread.
    """
    if devices.parse(device)[0] == "meta":
        return
    found = devices.resolve(device)
    hooks, index = found.hooks, found.index
    get_ready(hooks)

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


class Uploader:
    """Copies batches on a stream of its own, so that the copy overlaps the work on the last."""

    def __init__(self, hooks: AcceleratorHooks, device: object) -> None:
        self._link = links.link_to(device, hooks)
        self.moves = self._link is not None
        """False when the device is the host. `start` must not be called then."""
        self.hooks = self._link.hooks if self._link else hooks
        """What batches must be pinned for: `device` may belong to another accelerator."""
        self._stream = self._link.new_stream() if self._link else None
        self.on_unpinned: Callable[[OutOfPinnedMemoryError], None] = _warn_of_unpinned
        """Told each time that a batch has to go from unpinned memory."""
        self._in_flight: deque[Fence] = deque()

    def wait_for_room(self) -> Stream:
        """Wait until another copy may begin. Returns the stream that will use its batch."""
        assert self._link is not None
        get_ready(self._link.hooks)
        while len(self._in_flight) >= UPLOADS_IN_FLIGHT:
            self._in_flight[0].wait()
            self._in_flight.popleft()
        return self._link.current_stream()

    def start(self, batch: Any) -> Upload:
        """Begin the copy. The batch's memory is held until it has finished."""
        link, stream = self._link, self._stream
        assert link is not None
        assert stream is not None
        get_ready(link.hooks)
        while len(self._in_flight) >= UPLOADS_IN_FLIGHT:
            self._in_flight[0].wait()
            self._in_flight.popleft()
        upload = Upload(link, stream, Nest(batch, link.open), self._stage)
        if upload.fence is not None:
            self._in_flight.append(upload.fence)
        return upload

    def close(self) -> None:
        """Wait for the copies, and let go of their batches. During a capture, a later call does."""
        mine = [t for t in in_flight.transfers() if t.copy.stream == self._stream]
        if mine and not fencing(self.hooks).is_capturing():
            in_flight.wait(mine)
        self._in_flight.clear()

    def _stage(self, nbytes: int) -> tuple[int, Any]:
        try:
            return pinned_block(self.hooks, nbytes)
        except OutOfPinnedMemoryError as error:
            self.on_unpinned(error)
        block = np.empty(nbytes, np.uint8)
        return address_of(block), block


def _warn_of_unpinned(error: OutOfPinnedMemoryError) -> None:
    warn(f"A batch goes to the device from unpinned memory, which is slower. {error}")
