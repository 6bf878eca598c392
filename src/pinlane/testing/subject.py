"""What every conformance check is given."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from pinlane.accelerator.fences import fencing
from pinlane.memory.lease import Bytes
from pinlane.system.mappings import bytes_at

StartCopy = Callable[[Bytes, bool], Callable[[], Any]]


def require(condition: object, problem: str) -> None:
    """Unlike `assert`, this still checks under `python -O`."""
    if not condition:
        raise AssertionError(problem)


def pattern(nbytes: int) -> Bytes:
    """No byte is zero. Unseeded, or what an earlier check left behind could pass for a copy."""
    return np.random.default_rng().integers(1, 256, nbytes, np.uint8)


class Subject(ExitStack):
    """A back end for the length of one check, after which what it allocated is freed."""

    def __init__(self, hooks: Any, start_copy: StartCopy | None) -> None:
        super().__init__()
        self.hooks = hooks
        self.start_copy = start_copy
        self.keep: list[object] = []
        """What a pending copy may still use."""
        self._raw = hooks.pinned_allocator()
        self._blocks: dict[int, int] = {}
        self.callback(self._clean_up)

    def allocate(self, nbytes: int) -> int:
        ptr: int = self._raw.allocate(nbytes)
        require(
            isinstance(ptr, int) and ptr > 0,
            f"allocate({nbytes}) returned {ptr!r}. It must return an address as an int, or raise "
            "MemoryError.",
        )
        require(
            all(ptr + nbytes <= other or other + n <= ptr for other, n in self._blocks.items()),
            f"allocate({nbytes}) returned {ptr:#x}, which overlaps a block that was not freed.",
        )
        self._blocks[ptr] = nbytes
        return ptr

    def block(self, nbytes: int) -> Bytes:
        """Pinned zeros. The kernel writes them, so a bad address is an error and not a crash."""
        block = bytes_at(self.allocate(nbytes), nbytes)
        with open("/dev/zero", "rb", buffering=0) as zeros:
            try:
                written = zeros.readinto(block.data)
            except OSError:
                written = 0
        require(
            written == nbytes,
            f"The host can write only {written} of the bytes from allocate({nbytes}). They must "
            "stay mapped until free().",
        )
        return block

    def free(self, ptr: int) -> None:
        self._raw.free(ptr, self._blocks.pop(ptr))

    def _clean_up(self) -> None:
        if self.keep:
            fencing(self.hooks).synchronize()
        for ptr in list(self._blocks):
            self.free(ptr)
