"""A bounded trace of what happened to pinned memory, and the stacks that made it happen.

Callers test `on` first, so nothing here runs while it is off. Nothing here takes a lock.
"""

import sys
import time
from collections import deque
from functools import lru_cache
from types import FrameType
from typing import NamedTuple, Protocol

from pinlane.system import forks
from pinlane.system.finalizers import Finalizer

MAX_FRAMES = 32

Stack = tuple[tuple[str, int, str], ...]
"""A call stack, as the file, line and function of each frame, innermost first."""


class Labelled(Protocol):
    """The attributes of a memory holder that the trace records."""

    @property
    def label(self) -> str: ...
    @property
    def pool_id(self) -> int: ...


class Event(NamedTuple):
    """One entry of the trace."""

    action: str
    address: int
    nbytes: int
    stack: Stack
    time_us: int
    owner: str
    pool_id: int
    room: int
    """For "oom": the bytes that the limit still allowed."""
    pool_limit: int | None = None
    """For "oom": the limit of the holder's pool, if that was in the way."""


on = False
trace: deque[Event] = deque()
block_stacks: dict[int, Stack] = {}
segment_stacks: dict[int, Stack] = {}
_deaths: list[tuple[Event, int]] = []  # of leases, with the time in ns; not yet in the trace


def record_history(enabled: bool = True, *, max_entries: int = 100_000) -> None:
    """Record a stack for each block, and the last `max_entries` events, for snapshots.

    Switching it on starts a new trace. Switching it off discards the trace, so dump it first.

    Args:
        enabled: Whether to record.
        max_entries: How many events to keep.

    Raises:
        TypeError: `enabled` is not a bool.
        ValueError: `max_entries` is not a positive integer.

    Example:
        >>> pinlane.record_history(max_entries=10_000)
    """
    global on, trace
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False; got {enabled!r}")
    if isinstance(max_entries, bool) or not isinstance(max_entries, int) or max_entries < 1:
        raise ValueError(f"max_entries must be a positive integer; got {max_entries!r}")
    earlier = events()
    trace = deque(earlier if on and enabled else (), max_entries)
    on = enabled
    if not enabled:
        _forget()


def note(
    action: str,
    holder: Labelled,
    address: int,
    nbytes: int,
    room: int = 0,
    pool_limit: int | None = None,
) -> None:
    """Add an event to the trace, with the caller's stack."""
    _trace_deaths()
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
    trace.append(
        Event(action, address, nbytes, stack, now, holder.label, holder.pool_id, room, pool_limit)
    )


def lend(holder: Labelled, address: int, nbytes: int) -> Finalizer:
    """Record an allocation. Return a finalizer that records its release, without a stack."""
    note("alloc", holder, address, nbytes)
    event = Event("free_requested", address, nbytes, (), 0, holder.label, holder.pool_id, 0)
    # `zip` is lazy, so the clock is read at the death, and by built-in code only.
    return Finalizer(_deaths.extend, zip([event], iter(time.time_ns, None), strict=False))


def events() -> list[Event]:
    """The trace so far, oldest first."""
    _trace_deaths()
    return list(trace)


def _trace_deaths() -> None:
    while _deaths:
        event, time_ns = _deaths[0]
        del _deaths[0]
        if on:
            trace.append(event._replace(time_us=time_ns // 1000))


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
    """Return one shared object for equal stacks, so that a long trace of a loop stays small."""
    return stack


@forks.in_child
def _forget() -> None:
    trace.clear()
    _deaths.clear()
    block_stacks.clear()
    segment_stacks.clear()
