"""A snapshot as one web page. It has no script and loads nothing, and all names are escaped."""

import itertools
from collections.abc import Iterable, Iterator
from html import escape

from pinlane.cli.snapshot.summary import Holding, SegmentRecord, Summary, TimelinePoint, printable
from pinlane.memory.pools import DEFAULT
from pinlane.memory.snapshots.block_info import AWAITING, FREE, LIVE
from pinlane.system.sizes import format_size

HOLDER_COLUMNS = ("holder", "segments", "pinned", "in use", "awaiting", "idle")
NO_HISTORY = "No history: call pinlane.record_history() to get stacks and a timeline."
MAX_SEGMENTS = 200
MAX_BLOCKS = 500  # in a row; beyond this, neighbours are drawn as one
# The size and position of the timeline's plot, in pixels.
WIDTH = 880
HEIGHT = 220
LEFT = 80
TOP = 12

_STATES = {
    LIVE: ("live", "in use"),
    AWAITING: ("wait", "awaiting the device"),
    FREE: ("idle", "idle"),
}
_STYLE = """
:root { color-scheme: light dark; --live: #2f7ed8; --wait: #e69f00; --idle: #8884; --bad: #d33 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 980px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .4rem }
h1, td, code { overflow-wrap: anywhere } code { font-size: 13px } summary { cursor: pointer }
section { overflow-x: auto } table { border-collapse: collapse; width: 100%; min-width: 600px }
td, th { padding: .25rem .6rem; border-bottom: 1px solid var(--idle); text-align: left;
  vertical-align: top }
.n { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; width: 1% }
svg { width: 100%; min-width: 600px; font-size: 12px } text { fill: currentColor }
.live { fill: var(--live); background: var(--live) } .wait { background: var(--wait) }
.idle { fill: var(--idle); background: var(--idle) } .bad { background: var(--bad) }
.grid { stroke: var(--idle) } .oom { stroke: var(--bad); stroke-width: 2 }
.limit { stroke: currentColor; stroke-dasharray: 6 4 }
.key i { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 1em }
.key i:first-child { margin-left: 0 }
.map td:last-child { width: 60% } .bar { display: flex; height: 1.3em; min-width: 24px }
.bar b { box-shadow: inset -1px 0 Canvas } .bar b:hover { outline: 2px solid; z-index: 1 }
"""


def headline(summary: Summary) -> str:
    """The totals in one line."""
    limit = (
        "no limit" if summary.limit_bytes is None else f"limit {format_size(summary.limit_bytes)}"
    )
    peak = f"; peak {format_size(summary.peak_reserved_bytes)}" if summary.timeline else ""
    pinned = format_size(summary.reserved_bytes)
    used = format_size(summary.requested_bytes)
    return f"{pinned} pinned, {used} in use{peak}; {limit}"


def refusal_notes(summary: Summary) -> list[str]:
    """What the list of refusals does not show: their total, and the pool limits behind them."""
    notes = [
        f"{hits.count:,} by the pool limit of {format_size(hits.pool_limit_bytes)} for {hits.owner}"
        for hits in summary.refusals_by_limit
    ]
    if summary.refusal_count > len(summary.refusals):
        notes.insert(
            0, f"{summary.refusal_count:,} in all; the last {len(summary.refusals)} follow"
        )
    return notes


def holder_cells(h: Holding) -> list[str]:
    """One row of the table whose titles are HOLDER_COLUMNS."""
    sizes = (h.reserved_bytes, h.requested_bytes, h.awaiting_bytes, h.idle_bytes)
    obvious = h.pool == DEFAULT.name or h.owner.startswith(h.pool)
    return [
        h.owner if obvious else f"{h.owner} in {h.pool}",
        str(h.segments),
        *map(format_size, sizes),
    ]


def render(summary: Summary, name: str) -> str:
    """The whole page, titled with the file's name."""
    sites = [
        (escape(s.owner), _stack(s.stack), str(s.blocks), format_size(s.requested_bytes))
        for s in summary.sites
    ]
    refusals = [
        (escape(r.owner), _stack(r.stack), f"{r.seconds:.3f} s", format_size(r.requested_bytes))
        for r in summary.refusals
    ]
    holders = [map(escape, holder_cells(holding)) for holding in summary.holders]
    sections = {
        "Holders": _table(HOLDER_COLUMNS, holders, texts=1),
        "Timeline": _timeline(summary) if summary.timeline else f"<p>{NO_HISTORY}</p>",
        "Refused": "".join(f"<p>{escape(note)}</p>" for note in refusal_notes(summary))
        + _table(("holder", "asked for at", "time", "size"), refusals),
        "Largest live allocations": _table(("holder", "allocated at", "blocks", "size"), sites),
        "Segment map": _segment_map(summary.segments),
    }
    body = "".join(
        f"<h2>{t}</h2><section>{html}</section>\n" for t, html in sections.items() if html
    )
    title = escape(printable(name))
    return f"""<!DOCTYPE html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Pinned memory: {title}</title><style>{_STYLE}</style>
<h1>Pinned memory: {title}</h1><p>{headline(summary)}</p>
{body}</html>
"""


def _table(titles: Iterable[str], rows: Iterable[Iterable[str]], texts: int = 2) -> str:
    """Return an HTML table. Cells are HTML already, and columns after `texts` are numbers."""

    def row(tag: str, cells: Iterable[str]) -> str:
        classes = itertools.chain([""] * texts, itertools.repeat(" class=n"))
        return "<tr>" + "".join(
            f"<{tag}{c}>{x}</{tag}>" for x, c in zip(cells, classes, strict=False)
        )

    body = "\n".join(row("td", cells) for cells in rows)
    return body and f"<table>{row('th', titles)}{body}</table>"


def _stack(stack: list[str]) -> str:
    first, *callers = [f"<code>{escape(frame)}</code>" for frame in stack] or [""]
    return (
        f"<details><summary>{first}</summary>{'<br>'.join(callers)}</details>" if callers else first
    )


def _key(entries: Iterable[tuple[str, str]]) -> str:
    return "<p class=key>" + "".join(f"<i class={css}></i>{text}" for css, text in entries) + "</p>"


def _timeline(summary: Summary) -> str:
    """An SVG plot of pinned and used bytes over time."""
    seconds = summary.timeline[-1].seconds or 1e-6
    peak = summary.peak_reserved_bytes or 1
    limit = summary.limit_bytes if summary.limit_bytes and summary.limit_bytes <= 2 * peak else 0
    top = max(peak, limit)

    def x(at: float) -> int:
        return LEFT + round(WIDTH * at / seconds)

    def y(nbytes: float) -> str:
        return f"{TOP + HEIGHT * (1 - min(nbytes / top, 1)):.1f}"

    def area(css: str, field: str) -> str:
        steps = _steps(((x(m.seconds), m) for m in summary.timeline), field)
        path = "".join(f"H{at}V{y(high)}h1V{y(last)}" for at, high, last in steps)
        return f'<path class={css} d="M{LEFT} {y(0)}{path}V{y(0)}Z"/>'

    def rule(css: str, nbytes: float) -> str:
        return f'<path class={css} d="M{LEFT} {y(nbytes)}h{WIDTH}"/>'

    parts = [area("idle", "reserved_bytes"), area("live", "requested_bytes")]
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts += [
            rule("grid", top * share),
            f"<text x={LEFT - 8} y={y(top * share)} dy=4 text-anchor=end>"
            f"{format_size(top * share)}</text>",
            f"<text x={x(seconds * share)} y={TOP + HEIGHT + 18} text-anchor=middle>"
            f"{seconds * share:,.{0 if seconds > 100 else 2 if seconds > 1 else 4}f} s</text>",
        ]
    parts += [f'<path class=oom d="M{x(r.seconds)} {TOP}v{HEIGHT}"/>' for r in summary.refusals]
    parts += [rule("limit", limit)] if limit else []
    key = [("live", "in use"), ("idle", "pinned" + (" (dashed: the limit)" if limit else ""))]
    return (
        _key(key + [("bad", "refused")] * bool(summary.refusals))
        + f'<svg viewBox="0 0 {LEFT + WIDTH + 36} {TOP + HEIGHT + 26}" role=img '
        + f'aria-label="Pinned bytes over time">{"".join(parts)}</svg>'
    )


def _steps(
    moments: Iterable[tuple[int, TimelinePoint]], field: str
) -> Iterator[tuple[int, int, int]]:
    """For each column of pixels: its highest value, so that no spike is lost, and its last."""
    for column, group in itertools.groupby(moments, key=lambda pair: pair[0]):
        values = [getattr(moment, field) for _, moment in group]
        yield column, max(values), values[-1]


def _segment_map(segments: list[SegmentRecord]) -> str:
    """A bar for each of the largest segments, divided into its blocks."""
    shown = sorted(segments, key=lambda segment: -segment.nbytes)[:MAX_SEGMENTS]
    if not shown:
        return ""
    rows = "\n".join(
        f"<tr><td>{escape(s.owner)}<td class=n>{format_size(s.nbytes)}<td>"
        f'<div class=bar style="width:{100 * s.nbytes / shown[0].nbytes:.2f}%">{_blocks(s)}</div>'
        for s in shown
    )
    rest = len(segments) - len(shown)
    note = f"<p>{rest:,} smaller segments are not shown.</p>" if rest else ""
    return f"{_key(_STATES.values())}<table class=map>{rows}</table>{note}"


def _blocks(segment: SegmentRecord) -> str:
    parts = []
    address = segment.address
    step = -(-len(segment.blocks) // MAX_BLOCKS)
    for at in range(0, len(segment.blocks), step):
        group = segment.blocks[at : at + step]
        nbytes = sum(block.nbytes for block in group)
        css, state = _STATES[max(group, key=lambda block: block.nbytes).state]
        what = state if len(group) == 1 else f"in {len(group)} blocks"
        tip = f"{format_size(nbytes)} {what} at {address:#x}"
        parts.append(f'<b class={css} style="flex:{nbytes}" title="{tip}"></b>')
        address += nbytes
    return "".join(parts)
