"""How a holder describes its segments to a snapshot. The names of the states are torch's."""

from typing import NamedTuple

LIVE = "active_allocated"
AWAITING = "active_awaiting_free"
FREE = "inactive"


class Span(NamedTuple):
    """A block. Those of a segment follow each other without a gap."""

    address: int
    nbytes: int
    requested: int = 0
    state: str = FREE


def one_block(address: int, nbytes: int, used: int, state: str = LIVE) -> list[Span]:
    """A segment whose first `used` bytes are its only block."""
    spans = (Span(address, used, used, state), Span(address + used, nbytes - used))
    return [span for span in spans if span.nbytes]
