"""What every conformance check is given."""

import contextvars
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from pinlane.accelerator.fences import fencing
from pinlane.memory.lease import Bytes
from pinlane.system.mappings import bytes_at

StartCopy = Callable[[Bytes, bool], Callable[[], Any]]

_abandoned: list[object] = []  # checks whose memory a device that hangs may still use


def require(condition: object, problem: str) -> None:
    """Fail the check unless the condition holds. Unlike `assert`, it works under `python -O`."""
    if not condition:
        raise AssertionError(problem)


def pattern(nbytes: int) -> Bytes:
    """Return random non-zero bytes. Unseeded, so that old data cannot pass for a copy."""
    return np.random.default_rng().integers(1, 256, nbytes, np.uint8)


class Subject(ExitStack):
    """A backend for the length of one check, after which what it allocated is freed."""

    def __init__(self, hooks: Any, start_copy: StartCopy | None, timeout: float) -> None:
        super().__init__()
        self.hooks = hooks
        self.start_copy = start_copy
        self.keep: list[object] = []
        """What a pending copy may still use."""
        self.hung = False
        """Set when a wait has not returned. The device may then still use the check's memory."""
        self._timeout = timeout
        self._raw = hooks.pinned_allocator()
        self._blocks: dict[int, int] = {}
        self.callback(self._clean_up)

    def wait(self, function: Callable[[], object], description: str) -> None:
        """Call a function that waits for the device, and fail if it takes longer than the timeout.

        It runs on a thread that can be abandoned, since a driver's wait cannot be interrupted.
        """
        errors: list[BaseException] = []

        def run() -> None:
            try:
                function()
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
        self.hung = True
        thread.start()
        thread.join(self._timeout)
        self.hung = thread.is_alive()
        require(
            not self.hung,
            f"{description} did not return within {self._timeout:g} seconds. A fence must complete "
            "once the work before it has. If that work is slow, pass a longer timeout.",
        )
        if errors:
            raise errors[0]

    def allocate(self, nbytes: int) -> int:
        """Return the address of a new pinned block, which must overlap no other."""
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
        """Return pinned zeros. The kernel writes them, so a bad address raises, not crashes."""
        block = bytes_at(self.allocate(nbytes), nbytes)
        with tempfile.TemporaryFile(buffering=0) as zeros:
            zeros.truncate(nbytes)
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
        if self.keep and not self.hung:
            self.wait(fencing(self.hooks).synchronize, "The wait for the whole device")
        if self.hung:  # freeing would wait for the device too
            _abandoned.append(self)
            return
        for ptr in list(self._blocks):
            self.free(ptr)
