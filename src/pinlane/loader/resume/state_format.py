"""The format of `DataLoader.state_dict()`: plain data, described in docs/resuming.md."""

import copy
from collections.abc import Mapping
from typing import Any

from pinlane.errors import PinlaneError
from pinlane.loader.resume.position import Mark, Progress, Stream
from pinlane.system.warn import warn

FORMAT = "pinlane.DataLoader"
VERSION = 1

_FIELDS = (
    "yielded",
    "next_worker",
    "begun",
    "base_seed",
    "sampler_epochs",
    "at_iter",
    "at_first_pull",
    "rng",
)


def encode(progress: Progress, config: dict[str, Any], rank: int) -> dict[str, Any]:
    """Shares nothing with the loader, since callers edit what they get."""
    for error in ((progress.mark.state or {}).get("error"), *map(Stream.error, progress.streams)):
        if error:
            raise PinlaneError(f"{error} Make it return plain data, or the loader cannot resume.")
    state = {"format": FORMAT, "version": VERSION, "config": config, "rank": rank}
    state |= {name: getattr(progress, name) for name in _FIELDS}
    state["sampler"] = progress.mark._asdict()
    state["ahead"] = sorted(progress.ahead)
    state["streams"] = [stream._asdict() for stream in progress.streams]
    return _copy(state)  # type: ignore[no-any-return]


def decode(state: Mapping[str, Any], config: dict[str, Any], rank: int) -> Progress:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        found = f"keys {list(state)[:6]}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(
            f"This is not what pinlane's DataLoader.state_dict() returns: got {found}."
        )
    if state.get("version") != VERSION:
        raise ValueError(
            f"This loader state has format version {state.get('version')!r}, and this pinlane "
            f"reads version {VERSION}. Upgrade pinlane."
        )
    try:
        _check_config(state["config"], config)
        state = _copy(dict(state))
        progress = Progress(
            streams=[Stream(**stream) for stream in state["streams"]],
            mark=Mark(**state["sampler"]),
            ahead=dict.fromkeys(state["ahead"]),
            resumed=True,
            other_rank=state["rank"] != rank,
            **{name: state[name] for name in _FIELDS},
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"This loader state is damaged: {error!r}. Use another.") from error
    if progress.other_rank:
        _forget_generators(progress)
    return progress


def _forget_generators(progress: Progress) -> None:
    """Another rank's would give both the same augmentation and dropout."""
    progress.rng = None
    for stream in progress.streams:
        for snapshot in (stream.start, stream.now):
            if snapshot:
                snapshot.pop("rng", None)


def warn_of_other_rank(progress: Progress, saved_rank: int, rank: int) -> None:
    """Lightning gives every rank the state of the first, which is enough for a position."""
    own_state = any(stream.resumable() for stream in progress.streams)
    if progress.other_rank and (own_state or progress.ahead):
        what = "data set's state" if own_state else "out-of-order position"
        warn(
            f"Rank {rank} is resuming from the {what} of rank {saved_rank}. "
            "Unless all ranks have the same state, save and load one for each."
        )


def _check_config(saved: Mapping[str, Any], config: dict[str, Any]) -> None:
    changes = [
        f"{name} was {saved[name]!r} and is now {value!r}"
        for name, value in config.items()
        if saved[name] != value
    ]
    if changes:
        raise ValueError(
            f"This state is from a loader with another configuration: {'; '.join(changes)}. "
            "Build the loader as it was, or start the epoch afresh without the state."
        )


def _copy(value: Any) -> Any:
    """`deepcopy`, ten times faster on plain data."""
    kind = type(value)
    if kind is dict:
        return {key: _copy(item) for key, item in value.items()}
    if kind is list:
        return [_copy(item) for item in value]
    return value if kind in (int, str, bytes, bool, float, type(None)) else copy.deepcopy(value)
