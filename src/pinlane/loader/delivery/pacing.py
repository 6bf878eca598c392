"""Back-pressure from compute, for a loader with `device=`."""

from collections import deque

from pinlane.accelerator.fences import Recordable, Waiter
from pinlane.accelerator.hooks import Fence

STEPS_AHEAD = 2
PATIENCE_SECONDS = 5.0  # longer than a step, since giving up lets batches pile up


class Pacer:
    """Keeps the trainer at most `STEPS_AHEAD` steps ahead of the stream that uses the batches.

    Uploads never wait for compute, so each step that is queued would hold a batch on the device.
    """

    def __init__(self) -> None:
        self._steps: deque[Fence] = deque()
        self._waiter = Waiter(PATIENCE_SECONDS)

    def step(self, stream: Recordable) -> None:
        """Mark the end of a step on `stream`, after waiting for an earlier one."""
        while len(self._steps) >= STEPS_AHEAD:
            if not self._waiter.wait(self._steps[0]):
                return  # the stream may be waiting for something that needs the next batch
            self._steps.popleft()
        self._steps.append(stream.record())
