"""All pinned memory as plain data, in the shape that torch's `_memory_viz` reads."""

import operator
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from pinlane.memory.allocator import SMALL_SEGMENT_BYTES
from pinlane.memory.budget import Account, Holder, budget
from pinlane.memory.snapshots import history
from pinlane.memory.snapshots.block_info import AWAITING, FREE, LIVE, BlockInfo
from pinlane.memory.snapshots.history import Event, Stack

Snapshot = dict[str, Any]
_Frames = Callable[[Stack], list[dict[str, Any]]]


def take(account: Account | None) -> Snapshot:
    """Return a snapshot of all pinned memory, or only of what is charged to `account`."""
    budget.collect()
    frames: _Frames = cache(_frames)  # equal stacks share a list, which a pickle stores once
    holders = budget.holders(account)
    segments = [_segment(h, blocks, frames) for h in holders for blocks in h.segments()]
    segments.sort(key=lambda segment: segment["address"])
    pool_id = 0 if account is None else account.pool_id
    events = [e for e in history.events() if account is None or e.pool_id == pool_id]
    if history.on:
        events.append(Event("snapshot", 0, 0, (), time.time_ns() // 1000, "", pool_id, 0))
    return {"segments": segments, "device_traces": [[_event(event, frames) for event in events]]}


def plain(value: Any) -> Any:
    """Return a built-in `str` or `int` for a look-alike, such as an enum or a NumPy scalar.

    A pickle would name the look-alike's class, and the reader refuses a file that names any.
    """
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "__index__") and not isinstance(value, bool):
        return operator.index(value)
    return value


def _record(**fields: Any) -> dict[str, Any]:
    return {key: plain(value) for key, value in fields.items()}


def _frames(stack: Stack) -> list[dict[str, Any]]:
    return [_record(filename=file, line=line, name=name) for file, line, name in stack]


def _segment(holder: Holder, blocks: list[BlockInfo], frames: _Frames) -> dict[str, Any]:
    def total(*states: str) -> int:
        return sum(block.nbytes for block in blocks if block.state in states)

    nbytes = total(LIVE, AWAITING, FREE)
    return _record(
        device=0,
        address=blocks[0].address,
        total_size=nbytes,
        allocated_size=total(LIVE),
        active_size=total(LIVE, AWAITING),
        requested_size=sum(block.requested for block in blocks if block.state == LIVE),
        stream=0,
        segment_type="small" if nbytes <= SMALL_SEGMENT_BYTES else "large",
        segment_pool_id=(0, holder.pool_id),
        is_expandable=False,
        frames=frames(history.segment_stacks.get(blocks[0].address, ())),
        blocks=[_block(block, frames) for block in blocks],
        kind=holder.kind,
        owner=holder.label,
        pool_name=holder.account.pool_name,
    )


def _block(block: BlockInfo, frames: _Frames) -> dict[str, Any]:
    stack = () if block.state == FREE else history.block_stacks.get(block.address, ())
    return _record(
        address=block.address,
        size=block.nbytes,
        requested_size=block.requested,
        state=block.state,
        frames=frames(stack),
    )


def _event(event: Event, frames: _Frames) -> dict[str, Any]:
    entry = _record(
        action=event.action,
        addr=event.address,
        size=event.nbytes,
        stream=0,
        frames=frames(event.stack),
        time_us=event.time_us,
        pool_id=(0, event.pool_id),
        owner=event.owner,
    )
    if event.action == "oom":
        entry |= _record(device_free=event.room, pool_limit=event.pool_limit)
    return entry
