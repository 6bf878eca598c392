"""What a snapshot file says, as checked records. Nothing in the file is trusted."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from pinlane.memory.snapshots import dumps
from pinlane.memory.snapshots.block_info import AWAITING, FREE, LIVE
from pinlane.memory.snapshots.history import MAX_FRAMES

MAX_TEXT = 300
MAX_SITES = 50
MAX_REFUSALS = 20


@dataclass(frozen=True)
class BlockRecord:
    """One block of a segment, as the file describes it."""

    nbytes: int
    requested: int
    state: str
    frames: list[Any]


@dataclass(frozen=True)
class SegmentRecord:
    """One allocation from a driver, as the file describes it."""

    address: int
    nbytes: int
    owner: str
    pool: str
    blocks: list[BlockRecord]


@dataclass(frozen=True)
class Holding:
    """The totals of one owner's segments in one pool."""

    owner: str
    pool: str
    segments: int
    reserved_bytes: int
    requested_bytes: int
    awaiting_bytes: int
    idle_bytes: int


@dataclass(frozen=True)
class CallSite:
    """The live blocks that one stack allocated."""

    owner: str
    blocks: int
    requested_bytes: int
    stack: list[str]


@dataclass(frozen=True)
class Refusal:
    """A request for pinned memory that failed."""

    seconds: float
    owner: str
    requested_bytes: int
    stack: list[str]
    pool_limit_bytes: int | None
    """The limit of the request's pool, if that was in the way."""


@dataclass(frozen=True)
class LimitHits:
    """How many of one holder's requests the limit of its pool refused."""

    owner: str
    pool_limit_bytes: int
    count: int


@dataclass(frozen=True)
class TimelinePoint:
    """The totals at one point of the trace."""

    seconds: float
    reserved_bytes: int
    requested_bytes: int


@dataclass(frozen=True)
class Summary:
    """Everything that the command and the page show of a snapshot."""

    limit_bytes: int | None
    reserved_bytes: int
    requested_bytes: int
    peak_reserved_bytes: int
    """Covers only the recorded trace, not the whole life of the process."""
    holders: list[Holding]
    sites: list[CallSite]
    refusals: list[Refusal]
    """The latest refused requests."""
    refusal_count: int
    """Covers only the recorded trace, not the whole life of the process."""
    refusals_by_limit: list[LimitHits]
    segments: list[SegmentRecord]
    timeline: list[TimelinePoint]


def read(path: Path, max_bytes: int | None) -> Summary:
    """Summarize a snapshot file, or raise PinlaneError if it is damaged or too large."""
    data = dumps.load(path, max_bytes)
    try:
        return _summarize(data)
    except ValueError as error:
        raise dumps.damaged(path, str(error)) from error


def printable(text: str) -> str:
    """Shorten a text, and replace the control characters that a terminal would obey."""
    text = text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "..."
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def _get(record: Any, key: str, kind: type) -> Any:
    """A field of a record, checked for its type and made safe to print."""
    value: Any = record.get(key) if isinstance(record, dict) else None
    # A limit or a refused request may be as large as the user wrote it, if a float can show it.
    bits = 1000 if key in ("limit_bytes", "pool_limit", "size") else 64
    if not isinstance(value, kind) or (isinstance(value, int) and not 0 <= value < 1 << bits):
        raise ValueError(f"{key!r} is missing or is not a valid {kind.__name__}")
    return printable(value) if isinstance(value, str) else value


def _summarize(data: dict[str, Any]) -> Summary:
    records = _get(data, "segments", list)
    traces = _get(data, "device_traces", list)
    if len(traces) != 1 or type(events := traces[0]) is not list:
        raise ValueError("it must have one trace")
    blocks = (block for record in records for block in _get(record, "blocks", list))
    _refuse_repeats(chain(records, blocks, events))
    header = data["pinlane"]
    limit = None if header.get("limit_bytes") is None else _get(header, "limit_bytes", int)
    segments = [_segment(record) for record in records]
    holders = sorted(_holdings(segments), key=lambda holding: -holding.reserved_bytes)
    reserved = sum(holding.reserved_bytes for holding in holders)
    requested = sum(holding.requested_bytes for holding in holders)
    timeline = _timeline(events, reserved, requested)
    peak = max((moment.reserved_bytes for moment in timeline), default=reserved)
    pairs = zip(events, timeline[1:], strict=True)
    refused = [(event, moment) for event, moment in pairs if event["action"] == "oom"]
    limits = ((_get(event, "owner", str), _pool_limit(event)) for event, _ in refused)
    # Counted as text, because large integers can be chosen so that all their hashes collide.
    hits = Counter((owner, str(at)) for owner, at in limits if at is not None)
    by_limit = [LimitHits(owner, int(at), count) for (owner, at), count in hits.most_common()]
    return Summary(
        limit_bytes=limit,
        reserved_bytes=reserved,
        requested_bytes=requested,
        peak_reserved_bytes=peak,
        holders=holders,
        sites=_sites(segments),
        refusals=[_refusal(event, moment) for event, moment in refused[-MAX_REFUSALS:]],
        refusal_count=len(refused),
        refusals_by_limit=by_limit[:MAX_REFUSALS],
        segments=segments,
        timeline=timeline,
    )


def _refuse_repeats(records: Iterable[Any]) -> None:
    """A pickle can repeat a record for two bytes, and so describe far more than its size.

    A dump never does. Without repeats, the work of reading grows only with the file.
    """
    seen = set()
    for record in records:
        if id(record) in seen:
            raise ValueError("it lists the same segment, block or event more than once")
        seen.add(id(record))


def _refusal(event: Any, moment: TimelinePoint) -> Refusal:
    owner = _get(event, "owner", str)
    stack = _stack(_get(event, "frames", list))
    return Refusal(moment.seconds, owner, event["size"], stack, _pool_limit(event))


def _pool_limit(event: Any) -> int | None:
    return None if event.get("pool_limit") is None else int(_get(event, "pool_limit", int))


def _segment(record: Any) -> SegmentRecord:
    blocks = [
        BlockRecord(
            _get(block, "size", int),
            _get(block, "requested_size", int),
            _get(block, "state", str),
            _get(block, "frames", list),
        )
        for block in record["blocks"]
    ]
    nbytes = _get(record, "total_size", int)
    if not nbytes or sum(block.nbytes for block in blocks) != nbytes:
        raise ValueError("the blocks of a segment do not add up to its size")
    if any(b.state not in (LIVE, AWAITING, FREE) or b.requested > b.nbytes for b in blocks):
        raise ValueError("a block has an unknown state, or is smaller than its request")
    names = _get(record, "owner", str), _get(record, "pool_name", str)
    return SegmentRecord(_get(record, "address", int), nbytes, *names, blocks)


def _holdings(segments: list[SegmentRecord]) -> Iterator[Holding]:
    groups: dict[tuple[str, str], list[SegmentRecord]] = {}
    for segment in segments:
        groups.setdefault((segment.owner, segment.pool), []).append(segment)
    for names, group in groups.items():
        sizes: Counter[str] = Counter()
        for block in (block for segment in group for block in segment.blocks):
            sizes[block.state] += block.requested if block.state == LIVE else block.nbytes
        reserved = sum(segment.nbytes for segment in group)
        yield Holding(*names, len(group), reserved, sizes[LIVE], sizes[AWAITING], sizes[FREE])


def _sites(segments: list[SegmentRecord]) -> list[CallSite]:
    """Return the largest call sites. A dump stores equal stacks once, so they group by identity."""
    groups: dict[tuple[str, int], list[BlockRecord]] = {}
    for segment in segments:
        for block in segment.blocks:
            if block.state == LIVE and block.frames:
                groups.setdefault((segment.owner, id(block.frames)), []).append(block)
    totals = Counter({key: sum(b.requested for b in blocks) for key, blocks in groups.items()})
    return [
        CallSite(key[0], len(groups[key]), nbytes, _stack(groups[key][0].frames))
        for key, nbytes in totals.most_common(MAX_SITES)
    ]


def _stack(frames: list[Any]) -> list[str]:
    return [
        f"{_get(frame, 'filename', str)}:{_get(frame, 'line', int)} in {_get(frame, 'name', str)}"
        for frame in frames[:MAX_FRAMES]
    ]


def _timeline(events: list[Any], reserved: int, requested: int) -> list[TimelinePoint]:
    """The state before the trace and after each event. A trace may lack its beginning, so the
    changes are anchored at the end, which the segments give.
    """
    if not events:
        return []
    start = now = _get(events[0], "time_us", int)
    steps = [(now, 0, 0)]
    awaiting: set[int] = set()
    for event in events:
        action = _get(event, "action", str)
        size = _get(event, "size", int)
        address = _get(event, "addr", int)
        now = max(now, _get(event, "time_us", int))
        pinned = size * ((action == "segment_alloc") - (action == "segment_free"))
        used = size * (action == "alloc")
        if action == "free_requested":
            awaiting.add(address)
            used = -size
        elif action == "free_completed":
            used = 0 if address in awaiting else -size
            awaiting.discard(address)
        steps.append((now, steps[-1][1] + pinned, steps[-1][2] + used))
    reserved = reserved - steps[-1][1]
    requested = requested - steps[-1][2]
    return [
        TimelinePoint((time - start) / 1e6, max(reserved + pinned, 0), max(requested + used, 0))
        for time, pinned, used in steps
    ]
