"""The trainer's record of where one worker stands, from which a replacement takes over."""

from pinlane.errors import WorkerError
from pinlane.loader.options import FetchOptions
from pinlane.loader.replay import snapshots
from pinlane.loader.replay.worker_position import WorkerPosition
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.sampling.seeds import derive


class WorkerLog:
    """Takes in one worker's reports, in the order in which they were sent.

    Workers that may take any batch have no position, so for them only `restart` is needed.
    """

    def __init__(self, fetch: FetchOptions, position: WorkerPosition) -> None:
        self.position = position
        """The dataset's position at the last reply."""
        self._fetch = fetch
        self._unproven: str | None = None
        """The report of a death, while the replacement has yet to show that it has a state."""

    def began_epoch(self, report: bytes | None) -> None:
        """Take in what `Reporter.begin_again` returned."""
        self.position = WorkerPosition(start=snapshots.unpack(report) if report else None)
        self._unproven = None

    def after_reply(
        self, batch: IndexBatch, report: bytes | None, ended: bool, failed: bool
    ) -> WorkerPosition:
        """Take in what `Reporter.after_batch` returned, and return the worker's new position.

        Raises:
            WorkerError: If this shows that the worker should not have been restarted.
        """
        state = None
        if report is not None and (state := snapshots.unpack(report)) and self._fetch.iterable:
            self.position = self.position.told(state)
        batches, _, _, now, *_ = position = self.position
        if ended:
            self.position = position._replace(ended=True, now=state)
        else:
            if not state and now and not self._fetch.iterable:
                snapshots.note_batch(position, batch)
            fields = (batches + 1, *position[1:3], state or now, *position[4:])
            self.position = tuple.__new__(WorkerPosition, fields)  # saves a Python call
        if self._unproven is not None and not failed:
            death = self._unproven
            self._unproven = None
            self._require_state(death)
        return self.position

    def restart(self, death: str) -> WorkerPosition:
        """Return the position that a replacement starts from. `death` says what happened.

        Raises:
            WorkerError: If a replacement would lose or repeat samples.
        """
        position = self.position
        if error := position.error():
            raise WorkerError(f"{death}\nThe worker cannot be restarted. {error}")
        # LitData's `state_dict` takes arguments, so its stream is read again, as in a resume.
        has_state = all(hasattr(self._fetch.dataset, n) for n in ("state_dict", "load_state_dict"))
        if self._fetch.iterable and not (position.ended or has_state):
            if not position.batches:  # a state may be its iterator's, which a first batch shows
                self._unproven = death
            elif "sums" not in (position.fingerprint or {}):  # else the replay will be checked
                self._require_state(death)
        if position.batches or self._fetch.concurrency > 1:
            self.position = position._replace(salt=derive(position.salt, position.batches))
        return self.position

    def _require_state(self, death: str) -> None:
        if not self.position.resumable():
            why = self.position.error() or (
                "Its iterable dataset has no state_dict() and load_state_dict(), and had given no "
                "batch by which to check that it can be read twice, so samples might be lost."
            )
            raise WorkerError(f"{death}\nThe worker cannot be restarted. {why}")
