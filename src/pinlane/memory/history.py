"""A bounded trace of what happened to pinned memory, and the stacks that made it happen.

Callers test `on` first, so nothing here runs while it is off. Nothing here takes a lock, so a
finalizer may record too.
"""

import sys
import time
from collections import deque
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple, Protocol

from pinlane.system import forks

MAX_FRAMES = 32

Stack = tuple[tuple[str, int, str], ...]
"""File, line and function, innermost first."""


class Source(Protocol):
    """A holder, as far as the trace needs it."""

    @property
    def label(self) -> str: ...
    @property
    def pool_id(self) -> int: ...


class Event(NamedTuple):
    action: str
    address: int
    nbytes: int
    stack: Stack
    time_us: int
    owner: str
    pool_id: int
    room: int
    """For "oom": the bytes that the limit still allowed."""


on = False
trace: deque[Event] = deque()
block_stacks: dict[int, Stack] = {}
segment_stacks: dict[int, Stack] = {}


def record_history(enabled: bool = True, *, max_entries: int = 100_000) -> None:
    """Record a stack for each block, and the last `max_entries` events, for snapshots.

    Switching it on starts a new trace. Switching it off discards the trace, so dump it first.
    """
    global on, trace
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False; got {enabled!r}")
    if isinstance(max_entries, bool) or not isinstance(max_entries, int) or max_entries < 1:
        raise ValueError(f"max_entries must be a positive integer; got {max_entries!r}")
    trace = deque(trace.copy() if on and enabled else (), max_entries)
    on = enabled
    if not enabled:
        _forget()


def note(action: str, source: Source, address: int, nbytes: int, room: int = 0) -> None:
    stack = () if action == "free_completed" else _stack()
    if action == "alloc":
        block_stacks[address] = stack
    elif action == "segment_alloc":
        segment_stacks[address] = stack
    elif action == "free_completed":
        block_stacks.pop(address, None)
    elif action == "segment_free":
        segment_stacks.pop(address, None)
    now = time.time_ns() // 1000
    trace.append(Event(action, address, nbytes, stack, now, source.label, source.pool_id, room))


def lend(source: Source, address: int, nbytes: int, released: deque[Any]) -> Any:
    """Note an allocation. Returns what its lease should report its death to."""
    note("alloc", source, address, nbytes)
    return _Watched(source, address, nbytes, released)


class _Watched(NamedTuple):
    source: Source
    address: int
    nbytes: int
    released: deque[Any]

    def append(self, item: Any) -> None:
        try:
            if on:
                note("free_requested", self.source, self.address, self.nbytes)
        finally:
            self.released.append(item)


def _stack() -> Stack:
    frames: list[tuple[str, int, str]] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and len(frames) < MAX_FRAMES:
        if frames or not str(frame.f_globals.get("__name__")).startswith("pinlane."):
            frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return _shared(tuple(frames))


@lru_cache(maxsize=4096)
def _shared(stack: Stack) -> Stack:
    """One object for equal stacks, so that a long trace of a loop stays small."""
    return stack


@forks.in_child
def _forget() -> None:
    trace.clear()
    block_stacks.clear()
    segment_stacks.clear()
