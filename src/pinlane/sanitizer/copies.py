"""Detect races on one copy between the host and a device.

A program can wait for a device in ways that we never see. So each verdict rests on what the device
itself shows, never on a wait being absent: that is why there are no false alarms.
"""

import contextlib
import zlib
from collections.abc import Callable
from typing import Any

from pinlane.arrays.layout import AddressRange
from pinlane.errors import OutOfPinnedMemoryError, RaceError
from pinlane.sanitizer import reports
from pinlane.system.mappings import bytes_at
from pinlane.transfers.in_flight import CopiedRange, Copy
from pinlane.transfers.staging import pinned_block

_OUR_WAIT = "pinlane.wait(array) or pinlane.synchronize() between the two"
_TORCH_WAIT = (
    "pinlane.synchronize(), or the synchronize() of the copy's stream or of a later event, between "
    "the two. pinlane.wait() knows only pinlane's own copies"
)


class Watched:
    """A copy, with samples of its host memory from which a race can be told."""

    def __init__(self, copy: Copy, earlier: list["Watched"], *, ours: bool, exact: bool) -> None:
        """`exact` says that the device holds the very bytes of the host, in the same order."""
        self.copy = copy
        self.rivals = [other for other in earlier if self._clash(other)]
        """Copies on other streams that must finish first."""
        self._exact = exact
        self._missing = _OUR_WAIT if ours else _TORCH_WAIT
        self._began = reports.stack()
        # What another copy fills may change with no write by the host.
        filled = [p.host for other in earlier if other.copy.fills_host for p in other.copy.ranges]
        stable = [p for p in copy.ranges if not any(p.host.overlaps(host) for host in filled)]
        self._first = {copied: self._sample(copied.host) for copied in stable}
        self._changed: dict[CopiedRange, Any] = {}
        if copy.fills_host:
            for other in earlier:
                other._excuse(copy)
        self._echoes = self._read_back() if exact and not copy.fills_host else {}
        self.fence = copy.stream.record()

    def access(
        self, touches: Callable[[AddressRange], bool], name: str, *, write: bool
    ) -> RaceError | None:
        """Return an error if the host's coming read or write races with this copy."""
        if write or self.copy.fills_host:
            for copied in self.copy.ranges:
                if touches(copied.host) and not self.fence.done():
                    kind = "write" if write else "read"
                    return self._race(kind, copied, f"The {kind} ({name}) is here")
        return None

    def look(self) -> RaceError | None:
        """Check, before a wait, whether the memory has changed while the copy is unfinished."""
        now = {copied: self._sample(copied.host) for copied in list(self._first)}
        if self.fence.done():  # check completion last: writing after the copy has ended is legal
            return None
        if self.copy.fills_host:  # it may be the copy's own doing; `verdict` can tell
            self._changed = {p: seen for p, seen in now.items() if (seen != self._first[p]).any()}
            return None
        return self._written([copied for copied in now if now[copied] != self._first[copied]])

    def is_suspect(self) -> bool:
        """Whether only a wait can tell if there was a race."""
        return bool(self._changed or self.rivals)

    def verdict(self) -> RaceError | None:
        """Return the race that this copy took part in, if any. Call it after the copy ends."""
        rivals = self.rivals
        self.rivals = []
        for rival in rivals:
            if not rival.fence.done():
                return reports.race(
                    "Unordered copies on two streams use the same memory",
                    self._clash(rival) or AddressRange(0, 0),
                    rival._began,
                    ("A copy on another stream began here, and overtook it", self._began),
                    f"a wait of the second stream for the first, or {rival._missing}",
                )
        first = self._first
        echoes = self._echoes.items()
        wrong = [p for p, (host, _) in echoes if p in first and self._sample(host) != first[p]]
        for copied, seen in self._changed.items():
            # The copy takes each byte from its first value straight to its last.
            if (
                copied in first
                and ((seen != first[copied]) & (seen != bytes_at(*copied.host))).any()
            ):
                wrong.append(copied)
        return self._written(wrong)

    def _sample(self, host: AddressRange) -> Any:
        return bytes_at(*host).copy() if self.copy.fills_host else zlib.crc32(bytes_at(*host).data)

    def _read_back(self) -> dict[CopiedRange, tuple[AddressRange, Any]]:
        """Queue a copy of what the device received, which shows a write however late we look."""
        copy = self.copy
        echoes = {}
        with contextlib.suppress(OutOfPinnedMemoryError):  # at the limit, `look` must do
            for copied in self._first:
                nbytes = copied.host.nbytes
                address, _, owner = pinned_block(copy.hooks, nbytes)
                copy.stream.download(copy.memory, copied.offset, address, nbytes)
                echoes[copied] = AddressRange(address, nbytes), owner
        return echoes

    def _excuse(self, later: Copy) -> None:
        self._first = {
            copied: sample
            for copied, sample in self._first.items()
            if not any(copied.host.overlaps(other.host) for other in later.ranges)
        }

    def _clash(self, other: "Watched") -> AddressRange | None:
        """Return bytes that both copies use on different streams, if at least one writes them."""
        mine = self.copy
        theirs = other.copy
        if mine.stream == theirs.stream:
            return None
        on_host = mine.fills_host or theirs.fills_host
        on_device = mine.memory_key == theirs.memory_key and not (
            mine.fills_host and theirs.fills_host
        )
        for host, offset in mine.ranges:
            for their_host, their_offset in theirs.ranges:
                if on_host and host.overlaps(their_host):
                    return host
                if on_device and AddressRange(offset, host.nbytes).overlaps(
                    AddressRange(their_offset, their_host.nbytes)
                ):
                    return host
        return None

    def _written(self, ranges: list[CopiedRange]) -> RaceError | None:
        heading = "The write, through NumPy or by another thread, changed its checksum before here"
        return self._race("write", ranges[0], heading) if ranges else None

    def _race(self, kind: str, copied: CopiedRange, heading: str) -> RaceError:
        what = (
            f"Host {kind} {'to' if kind == 'write' else 'of'} memory that a copy is still "
            f"{'filling' if self.copy.fills_host else 'reading'}"
        )
        return reports.race(
            what, copied.host, self._began, (heading, reports.stack()), self._missing
        )
