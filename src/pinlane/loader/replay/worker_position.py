"""How far one copy of the dataset has been read, and what it takes into the next epoch."""

from typing import Any, NamedTuple

DatasetState = dict[str, Any]
"""One copy of a dataset, with any of these keys:

- "dataset", "iterator": their own `state_dict()`, and "own_iterator" if the two are one object.
- "exhausted", "error": it has run out; its state could not be taken.
- "counters": at its end, the numbers by which it counts its epochs.
- "rng": the global generators, and under "owned" the dataset's.
- "replay_rng": the same, but put back only for a replay.
- "is_estimate": it is from torchdata, which does not count each worker's batches.
- "taken_after": how many batches it had given. "since" describes later ones, for a replay.
"""


class WorkerPosition(NamedTuple):
    """How far one worker has read its copy of the dataset. Without workers there is just one."""

    batches: int = 0
    ended: bool = False
    start: DatasetState | None = None
    """As the epoch began; None for a new worker, whose seed says it all."""
    now: DatasetState | None = None
    """After its latest batch, or after an earlier one if snapshots are costly."""
    began: dict[str, Any] | None = None
    """A stream's "generators", "counters" and "epochs" when this pass began. Also the global
    generators at its "first_item", and the "habits" of a stream with a state."""
    fingerprint: dict[str, Any] | None = None
    """Of the items that a resume reads again. A state that has none gets only the key "unknown",
    which a `Trial` takes."""
    salt: int = 0
    """If set, it makes new seeds for the generators that would repeat their earlier draws."""

    def told(self, news: dict[str, Any]) -> "WorkerPosition":
        """Return this with the news of a `DatasetCopy`, which are taken out of the dict."""
        began = self.began
        fingerprint = self.fingerprint
        if "began" in news:
            began = (began or {}) | news.pop("began")
        if "fingerprint" in news:
            fingerprint = (fingerprint or {}) | news.pop("fingerprint")
        # The same as calling the class, without the Python call that this makes.
        return tuple.__new__(WorkerPosition, (*self[:4], began, fingerprint, self.salt))

    def behind(self) -> int:
        """How many batches have come since `now` was taken."""
        taken_after: int = (self.now or {}).get("taken_after", self.batches)
        return self.batches - taken_after

    def batches_to_replay(self, is_stream: bool) -> int:
        """How many batches a new worker fetches and drops to get here."""
        if not is_stream:
            return self.behind() + len((self.start or {}).get("since", ()))
        if self.exhausted():
            return 0
        if "unknown" in (self.fingerprint or {}):  # the stream is read twice
            return 2 * self.batches
        return self.behind() if self.resumable() else self.batches

    def without_later_batches(self) -> "WorkerPosition":
        """Return this without the prefetched batches in the list of those since the snapshot."""
        if self.now is None or "since" not in self.now:
            return self
        return self._replace(now=self.now | {"since": self.now["since"][: self.behind()]})

    def exhausted(self) -> bool:
        """Whether the stream has run out, which a short last batch also shows."""
        return self.ended or "exhausted" in (self.now or {})

    def error(self) -> str | None:
        """Why the dataset's latest state is missing."""
        return (self.now or self.start or {}).get("error")

    def resumable(self) -> bool:
        """Whether the dataset or its iterator has given a state of its own."""
        return bool({"dataset", "iterator"} & (self.now or {}).keys())


def all_carried_over(workers: tuple[WorkerPosition, ...]) -> list[DatasetState | None]:
    """All get the same epoch counters, or they would disagree on the order of the shards."""
    states = list(map(carried_over, workers))
    counters: dict[str, int] = {}
    for state in filter(None, states):
        for path, count in state.get("counters", {}).items():
            counters[path] = max(count, counters.get(path, count))
    return [(state or {}) | {"counters": counters} for state in states] if counters else states


def carried_over(worker: WorkerPosition) -> DatasetState | None:
    """What a dataset that was read to its end takes into the next epoch."""
    last = worker.now or worker.start or {}
    names = ["dataset", "own_iterator", "counters", "error"]
    if worker.now or not worker.batches:  # those of the epoch's start have been drawn from since
        names.append("rng")
    if worker.behind():  # only a map-style dataset can be brought to its end by a replay
        if not (since := last.get("since", [])[: worker.behind()]) or since[0][0] is None:
            return None
        last = last | {"since": since}
        names = [*names, "since", "replay_rng"]
    return {name: last[name] for name in names if name in last} or None
