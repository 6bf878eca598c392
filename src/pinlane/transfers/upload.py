"""A nest on its way to a device."""

from typing import Any

from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks, Fence, Stream
from pinlane.arrays import leaves
from pinlane.arrays.nests import Nest
from pinlane.errors import PinlaneError
from pinlane.memory import pools
from pinlane.memory.lease import address_of
from pinlane.pinning import placing
from pinlane.transfers import coalesce, in_flight
from pinlane.transfers.coalesce import Parcel, Stage
from pinlane.transfers.in_flight import Copy, Piece
from pinlane.transfers.links import Link


class Upload:
    """Begins its copies at once. Each is listed as pending before the next is packed."""

    def __init__(self, link: Link, stream: Stream, nest: Nest, stage: Stage | None = None) -> None:
        self._link, self._stream, self._nest = link, stream, nest
        dense = {i: a for i, a in enumerate(map(link.dense, nest.leaves)) if a is not None}
        self._positions = list(dense)
        self._extents = [leaves.extent(array) for array in dense.values()]
        self._sent: list[tuple[Any, list[tuple[int, int]]]] = []
        """Device memory, and the index and offset of each array in it."""
        self.fence: Fence | None = None
        regions = leaves.regions(self._extents)
        for parcel in coalesce.parcels(link.hooks, regions, stage or self._stage):
            self._send(parcel)

    def finish(self) -> Any:
        """The nest on the device, with the caller's current stream ordered after the copies."""
        link, results = self._link, list(self._nest.leaves)
        stream = link.current_stream()
        crossing = stream != self._stream and self.fence is not None
        if crossing:
            _refuse_capture(link.hooks)
            stream.wait_for(self.fence)
        for memory, arrays in self._sent:
            if crossing:
                link.hand_over(memory, stream)
            for index, offset in arrays:
                array = link.array(memory, offset, self._extents[index], stream)
                results[self._positions[index]] = array
        for position in set(range(len(results))).difference(self._positions):
            results[position] = link.move(results[position])
        nest = self._nest
        del self._nest, self._extents, self._sent  # whoever keeps this must not keep the batch
        return nest.replace(results)

    def _stage(self, nbytes: int) -> tuple[int, Any]:
        return pinned_block(self._link.hooks, nbytes)

    def _send(self, parcel: Parcel) -> None:
        link, stream, extents = self._link, self._stream, self._extents
        memory = stream.upload(parcel.address, parcel.nbytes)
        arrays, pieces, keep = [], [], [parcel.block, link.keep(memory)]
        for region, offset in parcel.contents:
            # Whether pinned arrays are packed depends on their neighbours, so all count as in use.
            in_use = parcel.block is None or coalesce.home(link.hooks, region)
            for index in region.indices:
                extent = extents[index]  # `link.dense` has made it begin with its first item
                arrays.append((index, at := offset + extent.start - region.start))
                if in_use:
                    pieces.append(Piece((extent.start, extent.nbytes), at))
                    keep.append(extent.array)
        self._sent.append((memory, arrays))
        copy = Copy(
            link.hooks, stream, False, pieces, memory, link.key(memory), parcel.nbytes, keep
        )
        self.fence = in_flight.add(copy).fence


def pinned_block(hooks: AcceleratorHooks, nbytes: int) -> tuple[int, Any]:
    if placing.uses_torch_pool(hooks):
        storage = leaves.adapter().from_torch_pool(hooks, nbytes)
        return storage.data_ptr(), storage
    block = pools.allocator_for(hooks).allocate(nbytes)
    return address_of(block), block


def get_ready(hooks: AcceleratorHooks) -> None:
    _refuse_capture(hooks)
    in_flight.sweep(copying=True)
    in_flight.report()


def _refuse_capture(hooks: AcceleratorHooks) -> None:
    if fencing(hooks).is_capturing():
        raise PinlaneError(
            "pinlane cannot copy or wait while a graph is being captured: a replay would use "
            "memory that has been reused. Copy before the capture, into the graph's own inputs."
        )
