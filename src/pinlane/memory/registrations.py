"""Which registrations a set of in-place pins needs. No driver and no lock.

A copy may not span two registrations, and a page may not be in two. So pins that share a page
share a registration. It runs from the first byte of its pins to the last and no further: rounding
it up would leave unrelated arrays partly registered, and a driver refuses to copy those.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from pinlane.accelerator.hooks import Fence
from pinlane.memory.budget import Charge, Holder
from pinlane.memory.snapshots.block_info import AWAITING, LIVE, BlockInfo
from pinlane.system.mappings import PAGE_BYTES
from pinlane.system.sizes import round_up

Range = tuple[int, int]
"""The first address, and the one after the last."""


class Memory(Protocol):
    """A buffer of the user's, which stays allocated for as long as this object lives."""

    start: int
    end: int

    def in_use(self) -> bool:
        """Whether anything other than this object still refers to the buffer."""

    def guard(self) -> None:
        """Stop the buffer from being moved or resized while it is pinned."""


class Payer(Holder):
    """A holder with one charge for all of its registrations."""

    def __init__(self) -> None:
        self.charge = Charge(self)


@dataclass(eq=False)
class Pin:
    """One buffer that the user has pinned in place."""

    memory: Memory
    holder: Payer
    claims: set[Range]
    """The views that the user has pinned and not unpinned."""

    def wanted(self) -> bool:
        """Whether the user has not unpinned it, and still has the memory."""
        return bool(self.claims) and self.memory.in_use()


@dataclass(eq=False)
class Registration:
    """One range registered with the driver, which covers pins that share pages."""

    pins: list[Pin]
    start: int
    end: int
    holder: Payer
    fence: Fence | None = None
    """Recorded when its last pin was dropped. It can be unregistered once this has completed."""

    @property
    def first_page(self) -> int:
        return self.start - self.start % PAGE_BYTES

    @property
    def nbytes(self) -> int:
        """The size of all the pages that it touches, which is what counts against the limit."""
        return round_up(self.end, PAGE_BYTES) - self.first_page

    def wanted(self) -> list[Pin]:
        return [pin for pin in self.pins if pin.wanted()]

    def runs(self) -> list[BlockInfo]:
        """Return the address ranges of its pins, with overlapping ones merged."""
        runs: list[BlockInfo] = []
        for pin in self.pins:
            start = pin.memory.start
            end = pin.memory.end
            state = LIVE if pin.wanted() else AWAITING
            if runs and start < runs[-1].address + runs[-1].nbytes:
                last = runs.pop()
                start = last.address
                end = max(end, last.address + last.nbytes)
                state = LIVE if last.state == LIVE else state
            runs.append(BlockInfo(start, end - start, end - start, state))
        return runs

    def blocks(self) -> list[BlockInfo]:
        """Describe its pages for a snapshot: the pinned ranges, and the gaps around them."""
        blocks = []
        at = self.first_page
        for run in self.runs():
            blocks += [BlockInfo(at, run.address - at), run]
            at = run.address + run.nbytes
        blocks.append(BlockInfo(at, self.first_page + self.nbytes - at))
        return [block for block in blocks if block.nbytes]


def cluster(pins: Iterable[Pin]) -> list[Registration]:
    """Group pins that share pages into registrations, each charged to its largest pin's pool."""
    found: list[Registration] = []
    largest = 0
    for pin in sorted(pins, key=lambda pin: pin.memory.start):
        start = pin.memory.start
        end = pin.memory.end
        if not found or start >= round_up(found[-1].end, PAGE_BYTES):
            found.append(Registration([], start, end, pin.holder))
            largest = 0
        last = found[-1]
        last.pins.append(pin)
        last.end = max(last.end, end)
        if end - start > largest:
            largest = end - start
            last.holder = pin.holder
    return found
