"""A slot, which is a shared file for one batch, and the right to write to one."""

import itertools
import os
from enum import Enum, auto

from pinlane.accelerator.fences import Recordable
from pinlane.memory.allocations import Handle
from pinlane.system.finalizers import Finalizer
from pinlane.system.mappings import Mapping, shared_file

_ids = itertools.count()


class SlotState(Enum):
    """What a slot is being used for. `LENT` lasts until the slot's fence has passed."""

    FREE = auto()
    GRANTED = auto()
    LENT = auto()


class Slot:
    """One nameless shared file that holds a batch, and the trainer's mapping of it."""

    def __init__(self) -> None:
        self.id = next(_ids)
        self.descriptor = shared_file()
        self.state = SlotState.FREE
        self.mapping: Mapping | None = None
        self.address = self.nbytes = self.used = 0
        self.registration: Handle | None = None
        """Set while the mapping is pinned."""
        self.retiring = False
        """Whether its present use is its last."""
        self.forks_when_lent: int | None = None
        """`forks.children` when it was lent; None once no child can have seen the batch."""
        self.stream: Recordable | None = None
        """With `fence="current_stream"`, the stream of the `next()` that lent it."""


class SlotFile(Finalizer):
    """Keeps a slot's descriptor open, and so the slot reusable, for as long as it lives."""

    __slots__ = ("slot",)

    def __init__(self) -> None:
        self.slot = Slot()
        super().__init__(os.close, self.slot.descriptor)


class Grant(Finalizer):
    """The right to a slot until it is lent. Dropping it frees the slot, so whoever holds one for a
    worker keeps it until that worker has replied or been reaped.
    """

    __slots__ = ("slot",)
    slot: Slot

    __init__ = object.__init__  # the pool sets `__del__` itself, which is faster
