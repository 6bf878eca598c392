"""The copies of a loader with `device=`."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks, Fence, Stream
from pinlane.arrays.nests import Nest
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.memory.lease import address_of
from pinlane.system.warn import warn
from pinlane.transfers import in_flight, links
from pinlane.transfers.staging import Sender, StagingBlock, pinned_block
from pinlane.transfers.upload import Upload

UPLOADS_IN_FLIGHT = 3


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
        in_flight.get_ready(self._link.hooks)
        while len(self._in_flight) >= UPLOADS_IN_FLIGHT:
            self._in_flight[0].wait()
            self._in_flight.popleft()
        stream: Stream = self._link.current_stream()
        return stream

    def start(self, batch: Any) -> Upload:
        """Begin the copy. The batch's memory is held until it has finished."""
        assert self._link is not None
        self.wait_for_room()
        nest = Nest(batch, links.opener_for(self._link))
        upload = Upload(Sender(self._link, self._stream, self._stage), nest)
        if upload.fence is not None:
            self._in_flight.append(upload.fence)
        return upload

    def close(self) -> None:
        """Wait for the copies, and let go of their batches. During a capture, a later call does."""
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
