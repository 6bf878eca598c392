"""One copy under watch.

A program can wait for a device in ways that we never see. So each verdict rests on what the device
itself shows, never on a wait being absent: that is why there are no false alarms.
"""

import contextlib
import zlib
from collections.abc import Callable
from typing import Any

from pinlane.errors import OutOfPinnedMemoryError, RaceError
from pinlane.sanitizer import reports
from pinlane.system.mappings import bytes_at
from pinlane.transfers.in_flight import Copy, Piece, Span, overlap
from pinlane.transfers.upload import pinned_block

_OUR_WAIT = "pinlane.wait(array) or pinlane.synchronize() between the two"
_TORCH_WAIT = (
    "pinlane.synchronize(), or the synchronize() of the copy's stream or of a later event, between "
    "the two. pinlane.wait() knows only pinlane's own copies"
)


class Watched:
    def __init__(self, copy: Copy, earlier: list["Watched"], *, ours: bool, exact: bool) -> None:
        """`exact` says that the device holds the very bytes of the host, in the same order."""
        self.copy = copy
        self.rivals = [other for other in earlier if self._clash(other)]
        """Copies on other streams that must finish first."""
        self._exact = exact
        self._missing = _OUR_WAIT if ours else _TORCH_WAIT
        self._began = reports.stack()
        # What another copy fills may change with no write by the host.
        filled = [p.span for other in earlier if other.copy.fills_host for p in other.copy.pieces]
        stable = [p for p in copy.pieces if not any(overlap(p.span, span) for span in filled)]
        self._first = {piece: self._sample(piece.span) for piece in stable}
        self._changed: dict[Piece, Any] = {}
        if copy.fills_host:
            for other in earlier:
                other._excuse(copy)
        self._echoes = self._read_back() if exact and not copy.fills_host else {}
        self.fence = copy.stream.record()

    def access(
        self, touches: Callable[[Span], bool], name: str, *, write: bool
    ) -> RaceError | None:
        """The host is about to read or write."""
        if write or self.copy.fills_host:
            for piece in self.copy.pieces:
                if touches(piece.span) and not self.fence.done():
                    kind = "write" if write else "read"
                    return self._race(kind, piece, f"The {kind} ({name}) is here")
        return None

    def look(self) -> RaceError | None:
        """Before a wait: has the memory changed although the copy has not finished?"""
        now = {piece: self._sample(piece.span) for piece in list(self._first)}
        if self.fence.done():  # asked second, since a write after the end is in order
            return None
        if self.copy.fills_host:  # it may be the copy's own doing; `verdict` can tell
            self._changed = {p: seen for p, seen in now.items() if (seen != self._first[p]).any()}
            return None
        return self._written([piece for piece in now if now[piece] != self._first[piece]])

    def is_suspect(self) -> bool:
        """Whether only a wait can tell if there was a race."""
        return bool(self._changed or self.rivals)

    def verdict(self) -> RaceError | None:
        """Once it has finished."""
        rivals, self.rivals = self.rivals, []
        for rival in rivals:
            if not rival.fence.done():
                return reports.race(
                    "Unordered copies on two streams use the same memory",
                    self._clash(rival) or (0, 0),
                    rival._began,
                    ("A copy on another stream began here, and overtook it", self._began),
                    f"a wait of the second stream for the first, or {rival._missing}",
                )
        first, echoes = self._first, self._echoes.items()
        wrong = [p for p, (span, _) in echoes if p in first and self._sample(span) != first[p]]
        for piece, seen in self._changed.items():
            # The copy takes each byte from its first value straight to its last.
            if piece in first and ((seen != first[piece]) & (seen != bytes_at(*piece.span))).any():
                wrong.append(piece)
        return self._written(wrong)

    def _sample(self, span: Span) -> Any:
        return bytes_at(*span).copy() if self.copy.fills_host else zlib.crc32(bytes_at(*span).data)

    def _read_back(self) -> dict[Piece, tuple[Span, Any]]:
        """Queue a copy of what the device received, which shows a write however late we look."""
        copy, echoes = self.copy, {}
        with contextlib.suppress(OutOfPinnedMemoryError):  # at the limit, `look` must do
            for piece in self._first:
                nbytes = piece.span[1]
                address, block = pinned_block(copy.hooks, nbytes)
                copy.stream.download(copy.memory, piece.offset, address, nbytes)
                echoes[piece] = (address, nbytes), block
        return echoes

    def _excuse(self, later: Copy) -> None:
        self._first = {
            piece: sample
            for piece, sample in self._first.items()
            if not any(overlap(piece.span, other.span) for other in later.pieces)
        }

    def _clash(self, other: "Watched") -> Span | None:
        """Bytes that both use on different streams, and one of them writes."""
        mine, theirs = self.copy, other.copy
        if mine.stream == theirs.stream:
            return None
        on_host = mine.fills_host or theirs.fills_host
        on_device = mine.device == theirs.device and not (mine.fills_host and theirs.fills_host)
        for span, offset in mine.pieces:
            for their_span, their_offset in theirs.pieces:
                if on_host and overlap(span, their_span):
                    return span
                if on_device and overlap((offset, span[1]), (their_offset, their_span[1])):
                    return span
        return None

    def _written(self, pieces: list[Piece]) -> RaceError | None:
        heading = "The write, through NumPy or by another thread, changed its checksum before here"
        return self._race("write", pieces[0], heading) if pieces else None

    def _race(self, kind: str, piece: Piece, heading: str) -> RaceError:
        what = (
            f"Host {kind} {'to' if kind == 'write' else 'of'} memory that a copy is still "
            f"{'filling' if self.copy.fills_host else 'reading'}"
        )
        return reports.race(
            what, piece.span, self._began, (heading, reports.stack()), self._missing
        )
