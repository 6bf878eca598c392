"""How large a loader's slots should be. No driver and no memory."""

from pinlane.system.mappings import PAGE_BYTES
from pinlane.system.sizes import MIB, round_up

FIRST_WINDOW = 64  # batches that must all be small before the slots shrink
OVERSIZED_FACTOR = 8


class SlotSize:
    """One size for all slots of a loader, which grows geometrically and seldom shrinks.

    Each change costs every slot a registration, so it must settle even when batches vary.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self.settled = -1
        """A size of batch that `observe` need not be told of again, if it comes next."""
        self._window = self._left = FIRST_WINDOW
        self._largest = 0  # in this window

    def observe(self, used: int) -> bool:
        """Take a batch's size into account. Returns whether the size has shrunk."""
        if used > self.nbytes:
            self.nbytes = round_up(used + used // 4 if self.nbytes else used, PAGE_BYTES)
        if not is_oversized(self.nbytes, used):
            self._left = self._window
            self._largest = 0
            self.settled = used
            return False
        self.settled = -1
        self._left -= 1
        self._largest = max(self._largest, used)
        if self._left:
            return False
        self.nbytes = round_up(self._largest, PAGE_BYTES)
        self._largest = 0
        self._window = self._left = 8 * self._window  # or a rare large batch would make it swing
        return True


def is_oversized(nbytes: int, needed: int) -> bool:
    """Whether a slot of `nbytes` is a waste for batches of `needed` bytes."""
    return nbytes > OVERSIZED_FACTOR * needed + MIB
