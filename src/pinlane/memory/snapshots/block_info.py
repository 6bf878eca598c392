"""How a holder describes its segments to a snapshot. The names of the states are torch's."""

from typing import NamedTuple

LIVE = "active_allocated"
AWAITING = "active_awaiting_free"
FREE = "inactive"


class BlockInfo(NamedTuple):
    """A block. Those of a segment follow each other without a gap."""

    address: int
    nbytes: int
    requested: int = 0
    state: str = FREE


def one_block(address: int, nbytes: int, used: int, state: str = LIVE) -> list[BlockInfo]:
    """A segment whose first `used` bytes are its only block."""
    blocks = (BlockInfo(address, used, used, state), BlockInfo(address + used, nbytes - used))
    return [block for block in blocks if block.nbytes]
