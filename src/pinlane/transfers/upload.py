"""Copies of nests to a device: one at a time, or a loader's batches on a stream of their own."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks, Fence, Stream
from pinlane.arrays import leaves
from pinlane.arrays.layout import WIDEST_ITEM_BYTES, Extent
from pinlane.arrays.nests import Nest
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.memory.lease import address_of
from pinlane.system.warn import warn
from pinlane.transfers import coalesce, in_flight, links
from pinlane.transfers.coalesce import Bundle
from pinlane.transfers.in_flight import CopiedRange
from pinlane.transfers.staging import Sender, StagingBlock, pinned_block

UPLOADS_IN_FLIGHT = 3


class _Sent(NamedTuple):
    """Device memory, and the offset in it of each array, by its index among the extents."""

    memory: Any
    offsets: dict[int, int]


class Upload:
    """The copy of one nest to a device. The constructor starts it; `finish` returns the result."""

    def __init__(self, sender: Sender, nest: Nest, *, keep_storages: bool = False) -> None:
        """With `keep_storages`, storages are not merged, and their tensors keep any strides."""
        link = self._link = sender.link
        self._stream = sender.stream
        self._nest = nest
        arrays = [
            leaf if keep_storages and leaves.adapter().is_dense(leaf) else link.dense(leaf)
            for leaf in nest.leaves
        ]
        self._positions = [index for index, array in enumerate(arrays) if array is not None]
        self._extents = [_aligned_extent(arrays[index]) for index in self._positions]
        if keep_storages:
            # Unpinned neighbours, as in a checkpoint's file, go apart so that each is aligned.
            pinned = all(
                coalesce.pinned_range(link.hooks, *e.range) for e in self._extents if e.nbytes
            )
            regions = leaves.regions(self._extents, math.inf if pinned else 0)
            bundles = [coalesce.alone(link.hooks, region) for region in regions]
        else:
            bundles = list(coalesce.bundles(link.hooks, leaves.regions(self._extents)))
        self._sent = [self._send(sender, bundle) for bundle in bundles]
        self.fence = sender.last.fence if sender.last else None

    def finish(self) -> Any:
        """Return the nest on the device, and make the current stream wait for the copies."""
        link = self._link
        results = list(self._nest.leaves)
        stream = link.current_stream()
        crossing = stream != self._stream and self.fence is not None
        if crossing:
            in_flight.refuse_capture(link.hooks)
            stream.wait_for(self.fence)
        for memory, offsets in self._sent:
            if crossing:
                link.hand_over(memory, stream)
            for index, offset in offsets.items():
                array = link.array(memory, offset, self._extents[index], stream)
                results[self._positions[index]] = array
        for position in set(range(len(results))).difference(self._positions):
            results[position] = link.move(results[position])
        nest = self._nest
        del self._nest, self._extents, self._sent  # whoever keeps this must not keep the batch
        return nest.replace(results)

    def _send(self, sender: Sender, bundle: Bundle) -> _Sent:
        offsets = {}
        ranges = []
        sources = []
        for region, offset in zip(bundle.regions, bundle.offsets, strict=True):
            # Whether pinned arrays are packed depends on their neighbours, so all count as in use.
            in_use = bundle.address is not None or coalesce.home(self._link.hooks, region)
            for index in region.indices:
                extent = self._extents[index]  # no stride is negative, so it begins at `start`
                offsets[index] = offset + extent.start - region.start
                if in_use:
                    ranges.append(CopiedRange(extent.range, offsets[index]))
                    sources.append(extent.array)
        return _Sent(sender.send(bundle, ranges, sources), offsets)


def _aligned_extent(array: Any) -> Extent:
    """Return an array's extent, with the alignment that a device needs even if NumPy does not."""
    extent = leaves.extent(array)
    if extent.form.is_tensor:
        return extent
    return extent._replace(alignment=min(array.itemsize, WIDEST_ITEM_BYTES))


class PartialBatch(NamedTuple):
    """A batch, and the ids of the objects in it that an upload must leave as they are."""

    batch: Any
    staying: Iterable[int]


class Uploader:
    """Copies batches on a stream of its own, so that the copy overlaps the work on the last."""

    def __init__(self, hooks: AcceleratorHooks, device: object) -> None:
        self._link = links.link_to(device, hooks)
        self.moves = self._link is not None
        """False when the device is the host. `start` must not be called then."""
        self.hooks = self._link.hooks if self._link else hooks
        """The accelerator to pin batches for, which is the one that `device` belongs to."""
        self._stream = self._link.new_stream() if self._link else None
        self.on_unpinned: Callable[[OutOfPinnedMemoryError], None] = _warn_of_unpinned
        """Called each time that a batch has to be copied from unpinned memory."""
        self._in_flight: deque[Fence] = deque()

    def wait_for_room(self) -> Stream:
        """Wait until another copy may begin. Returns the stream that will use its batch."""
        assert self._link is not None
        in_flight.get_ready(self._link.hooks)
        while len(self._in_flight) >= UPLOADS_IN_FLIGHT:
            self._in_flight[0].wait()
            self._in_flight.popleft()
        stream: Stream = self._link.current_stream()
        return stream

    def start(self, batch: Any) -> Upload:
        """Begin to copy a batch or a `PartialBatch`. Its memory is held until the copy ends."""
        assert self._link is not None
        self.wait_for_room()
        batch, staying = batch if type(batch) is PartialBatch else (batch, ())
        nest = Nest(batch, links.opener_for(self._link), staying)
        upload = Upload(Sender(self._link, self._stream, self._stage), nest)
        if upload.fence is not None:
            self._in_flight.append(upload.fence)
        return upload

    def close(self) -> None:
        """Wait for the copies and release their batches. A graph capture puts that off."""
        mine = [t for t in in_flight.transfers() if t.copy.stream == self._stream]
        if mine and not fencing(self.hooks).is_capturing():
            in_flight.wait(mine)
        self._in_flight.clear()

    def _stage(self, nbytes: int) -> StagingBlock:
        try:
            return pinned_block(self.hooks, nbytes)
        except OutOfPinnedMemoryError as error:
            self.on_unpinned(error)
        buffer = np.empty(nbytes, np.uint8)
        return StagingBlock(address_of(buffer), nbytes, buffer)


def _warn_of_unpinned(error: OutOfPinnedMemoryError) -> None:
    warn(f"A batch goes to the device from unpinned memory, which is slower. {error}")
