"""The keys of a state of torchdata 0.11, and what they say."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn


class SavedCopy(NamedTuple):
    """What torchdata saved of one worker's copy of the dataset."""

    dataset: Any
    iterator: Any
    ended: bool
    is_stream: bool

    def has_state(self) -> bool:
        return self.dataset is not None or self.iterator is not None


class SavedEpoch(NamedTuple):
    """torchdata's two layouts, with and without workers, as one."""

    main: Mapping[str, Any]
    copies: list[SavedCopy]
    workers: int
    at_snapshot: int
    """How many batches had been delivered when `main` and `copies` were taken."""
    since: int
    """How many had been delivered after that."""
    last_worker: int
    finished: bool


def is_state(state: object) -> bool:
    """Return whether this is what a `StatefulDataLoader` saves."""
    return (
        isinstance(state, Mapping)
        and "_iterator_finished" in state
        and ("_snapshot" in state or "_num_yielded" in state)
    )


def batches_in(state: Mapping[str, Any]) -> int:
    """Return how many batches of the epoch had been delivered."""
    saved = read(state)
    return saved.at_snapshot + saved.since


def has_dataset_state(state: Mapping[str, Any]) -> bool:
    """Return whether the dataset or its iterator has saved a state of its own."""
    return any(copy.has_state() for copy in read(state).copies)


def one_batch_earlier(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return this state less its last batch. Only for a stream that has no state of its own."""
    return {**state, "_steps_since_snapshot": read(state).since - 1}


def read(state: Mapping[str, Any]) -> SavedEpoch:
    """Return the content of a state, or raise ValueError if it is damaged."""
    try:
        since = operator.index(state.get("_steps_since_snapshot", 0))
        finished = bool(state["_iterator_finished"])
        if "_snapshot" in state:
            snapshot = state["_snapshot"]
            main = snapshot["_main_snapshot"]
            parts = snapshot["_worker_snapshots"]
            workers = operator.index(main["_num_workers"])
            copies = [_read_copy(parts[f"worker_{number}"]) for number in range(workers)]
            step = snapshot["_snapshot_step"]
            last = snapshot["_last_yielded_worker_id"]
        else:
            main = state
            copies = [_read_copy(state)]
            workers = 0
            step = state["_num_yielded"]
            last = 0
        if min(step, step + since, last, len(copies) - last - 1) < 0:
            raise ValueError("a count is out of range")
        return SavedEpoch(
            main, copies, workers, operator.index(step), since, operator.index(last), finished
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(error) from error


def refuse(reason: str) -> NoReturn:
    """Raise the error for a state that cannot be carried over."""
    raise ValueError(
        f"Cannot go on from this state of torchdata's StatefulDataLoader: {reason}. Build the "
        "loader as it was, or move at the end of an epoch, or start the epoch without the state."
    )


def damaged(error: Exception) -> ValueError:
    """Return the error for a state that cannot be read."""
    return ValueError(
        "This state of torchdata's StatefulDataLoader is damaged, or has another layout than that "
        f"of torchdata 0.11 ({error!r}). Use another checkpoint, or start the epoch without it."
    )


def _read_copy(part: Mapping[str, Any]) -> SavedCopy:
    if (fetcher := part["fetcher_state"]) is None:
        return SavedCopy(part["dataset_state"], None, ended=False, is_stream=False)
    iterator = fetcher["dataset_iter_state"]
    ended = bool(fetcher["fetcher_ended"])
    return SavedCopy(part["dataset_state"], iterator, ended, is_stream=True)
