"""The copies under watch, and the races found and not yet raised."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence

from pinlane.accelerator.fences import fencing
from pinlane.arrays.layout import AddressRange
from pinlane.errors import RaceError
from pinlane.sanitizer.copies import Watched
from pinlane.transfers import in_flight
from pinlane.transfers.in_flight import Copy, Transfer


class Sanitizer:
    """The `Watcher` of transfers.

    It needs no lock: whichever thread pops a copy from the table gives its verdict.
    """

    def __init__(self) -> None:
        self.copies: dict[Watched, bool] = {}
        self._found: deque[RaceError] = deque()

    def started(self, copy: Copy, *, ours: bool = True, exact: bool = True) -> Watched:
        watched = Watched(copy, list(self.copies), ours=ours, exact=exact)
        self.copies[watched] = True
        return watched

    def started_by_torch(self, copy: Copy, *, exact: bool) -> None:
        # Held, but hidden from `wait`, which would not know it without the sanitizer either.
        watched = self.started(copy, ours=False, exact=exact)
        in_flight.hold(copy._replace(ranges=(), memory_key=object()), watched)

    def access(self, touches: Callable[[AddressRange], bool], name: str, *, write: bool) -> None:
        for watched in self._open():
            if race := watched.access(touches, name, write=write):
                raise race

    def waiting(self, block: Callable[[], None], transfers: Sequence[Transfer]) -> None:
        # A wait also covers what is earlier on its stream.
        chosen = {transfer.watched for transfer in transfers}
        covered = []
        streams = set()
        for watched in reversed(self._open()):
            if watched in chosen or watched.copy.stream in streams:
                streams.add(watched.copy.stream)
                covered.append(watched)
        self.examine(covered)
        block()
        self.poll()

    def examine(self, copies: list[Watched] | None = None) -> None:
        """Check unfinished copies, latest first: a later one that ends first has overtaken."""
        copies = self._open()[::-1] if copies is None else copies
        for watched in copies:
            if race := watched.look():
                self._close(watched, race)
        for watched in copies:
            if watched.is_suspect():
                watched.fence.wait()
                self._close(watched)

    def poll(self) -> None:
        for watched in self._open():
            if watched.fence.done():
                self._close(watched)

    def report(self) -> None:
        found = []
        with contextlib.suppress(IndexError):  # another thread took the last one
            while self._found:
                found.append(self._found.popleft())
        if found:
            if len(found) > 1:
                found[0].add_note(f"{len(found) - 1} more found at the same time.")
            raise found[0]

    def _open(self) -> list[Watched]:
        """Return the copies that can be checked now. Querying a fence breaks a graph capture."""
        return [w for w in list(self.copies) if not fencing(w.copy.hooks).is_capturing()]

    def _close(self, watched: Watched, race: RaceError | None = None) -> None:
        if self.copies.pop(watched, False) and (race := race or watched.verdict()):
            self._found.append(race)
