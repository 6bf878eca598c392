"""All pinned memory as plain data, in the shape that torch's `_memory_viz` reads."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

from pinlane.memory import history
from pinlane.memory.allocator import SMALL_SEGMENT_BYTES
from pinlane.memory.budget import Account, Holder, budget
from pinlane.memory.history import Event, Stack
from pinlane.memory.spans import AWAITING, FREE, LIVE, Span

Snapshot = dict[str, Any]
_Frames = Callable[[Stack], list[dict[str, Any]]]


def take(account: Account | None) -> Snapshot:
    """Everything, or what is charged to one pool's account."""
    budget.collect()
    frames: _Frames = cache(_frames)  # equal stacks share a list, which a pickle stores once
    holders = [h for h in budget.holders() if account is None or h.account is account]
    segments = [_segment(h, spans, frames) for h in holders for spans in h.segments()]
    segments.sort(key=lambda segment: segment["address"])
    pool_id = 0 if account is None else account.pool_id
    events = [e for e in history.trace.copy() if account is None or e.pool_id == pool_id]
    if history.on:
        events.append(Event("snapshot", 0, 0, (), time.time_ns() // 1000, "", pool_id, 0))
    return {"segments": segments, "device_traces": [[_event(event, frames) for event in events]]}


def _frames(stack: Stack) -> list[dict[str, Any]]:
    return [{"filename": file, "line": line, "name": name} for file, line, name in stack]


def _segment(holder: Holder, spans: list[Span], frames: _Frames) -> dict[str, Any]:
    def total(*states: str) -> int:
        return sum(span.nbytes for span in spans if span.state in states)

    nbytes = total(LIVE, AWAITING, FREE)
    return {
        "device": 0,
        "address": spans[0].address,
        "total_size": nbytes,
        "allocated_size": total(LIVE),
        "active_size": total(LIVE, AWAITING),
        "requested_size": sum(span.requested for span in spans if span.state == LIVE),
        "stream": 0,
        "segment_type": "small" if nbytes <= SMALL_SEGMENT_BYTES else "large",
        "segment_pool_id": (0, holder.pool_id),
        "is_expandable": False,
        "frames": frames(history.segment_stacks.get(spans[0].address, ())),
        "blocks": [_block(span, frames) for span in spans],
        "kind": holder.kind,
        "owner": holder.label,
        "pool_name": "" if holder.account is None else holder.account.pool_name,
    }


def _block(span: Span, frames: _Frames) -> dict[str, Any]:
    stack = () if span.state == FREE else history.block_stacks.get(span.address, ())
    return {
        "address": span.address,
        "size": span.nbytes,
        "requested_size": span.requested,
        "state": span.state,
        "frames": frames(stack),
    }


def _event(event: Event, frames: _Frames) -> dict[str, Any]:
    entry = {
        "action": event.action,
        "addr": event.address,
        "size": event.nbytes,
        "stream": 0,
        "frames": frames(event.stack),
        "time_us": event.time_us,
        "pool_id": (0, event.pool_id),
        "owner": event.owner,
    }
    return entry | {"device_free": event.room} if event.action == "oom" else entry
