"""The format of `DataLoader.state_dict()`: plain data, described in docs/resuming.md."""

import copy
from collections.abc import Mapping
from typing import Any

from pinlane.errors import PinlaneError
from pinlane.loader.options import DrawnSeed, Options
from pinlane.loader.resume.epoch import world
from pinlane.loader.resume.position import Delivered, Position, SamplerPosition, WorkerPosition
from pinlane.system.warn import warn

FORMAT = "pinlane.DataLoader"
VERSION = 2

_FIELDS = (
    *("begun", "base_seed", "sampler_epochs", "at_iter", "at_first_pull", "rng"),
    *("epoch", "epoch_was_set", "sampler_epoch", "seed"),
)
_SINCE_2 = {"epoch": 0, "epoch_was_set": False, "sampler_epoch": 0, "seed": None, "skipped": 0}
"""The keys that version 1 lacks, and what its states mean by that."""


def encode(position: Position, options: Options, rank: int) -> dict[str, Any]:
    """A position as a state. It shares nothing with the loader, since callers edit it."""
    workers, sampler, ahead, yielded, next_worker, skipped = position.delivered
    for error in ((sampler.state or {}).get("error"), *map(WorkerPosition.error, workers)):
        if error:
            raise PinlaneError(f"{error} Make it return plain data, or the loader cannot resume.")
    state = {"format": FORMAT, "version": VERSION, "config": _config(options), "rank": rank}
    state |= {name: getattr(position, name) for name in _FIELDS}
    state |= {"yielded": yielded, "next_worker": next_worker, "ahead": sorted(ahead)}
    state["skipped"] = skipped
    state["sampler"] = sampler._asdict()
    state["streams"] = [worker._asdict() for worker in workers]
    return _copy(state)  # type: ignore[no-any-return]


def decode(state: Mapping[str, Any], options: Options) -> Position:
    """The position in a state. Raises ValueError unless a loader with `options` can resume it."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        found = f"keys {list(state)[:6]}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(
            f"This is not what pinlane's DataLoader.state_dict() returns: got {found}."
        )
    if state.get("version") not in (1, VERSION):
        raise ValueError(
            f"This loader state has format version {state.get('version')!r}, and this pinlane "
            f"reads up to version {VERSION}. Upgrade pinlane."
        )
    try:
        _check_config(state["config"], _config(options))
        state = _copy((_SINCE_2 if state["version"] == 1 else {}) | dict(state))
        _check_seed(state["seed"], options.extra.seed)
        delivered = Delivered(
            workers=tuple(WorkerPosition(**worker) for worker in state["streams"]),
            sampler=SamplerPosition(**state["sampler"]),
            ahead=dict.fromkeys(state["ahead"]),
            yielded=state["yielded"],
            next_worker=state["next_worker"],
            skipped=state["skipped"],
        )
        position = Position(
            delivered,
            resumed=True,
            other_rank=state["rank"] != world().rank,
            **{name: state[name] for name in _FIELDS},
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"This loader state is damaged: {error!r}. Use another.") from error
    if position.other_rank:
        _forget_generators(position)
    return position


def _check_seed(saved: int | None, seed: int | None) -> None:
    if saved != seed and not (saved is not None and isinstance(seed, DrawnSeed)):
        _check_config({"seed": saved}, {"seed": seed})


def _forget_generators(position: Position) -> None:
    """Another rank's would give both the same augmentation and dropout."""
    position.rng = None
    for worker in position.delivered.workers:
        for state in (worker.start, worker.now):
            if state:
                state.pop("rng", None)


def warn_of_other_rank(position: Position, saved_rank: int) -> None:
    """Lightning gives every rank the state of the first, which is enough for a position."""
    own_state = any(worker.resumable() for worker in position.delivered.workers)
    if position.other_rank and (own_state or position.delivered.ahead):
        what = "dataset's state" if own_state else "out-of-order position"
        warn(
            f"Rank {world().rank} is resuming from the {what} of rank {saved_rank}. "
            "Unless all ranks have the same state, save and load one for each."
        )


def _config(options: Options) -> dict[str, Any]:
    """All that the meaning of a saved position depends on. The keys are part of the format."""
    dataset, iterable = options.fetch.dataset, options.fetch.iterable
    size: Any = getattr(options.batch_sampler, "batch_size", None)
    return {
        "kind of data set": "iterable" if iterable else "map",
        "len(dataset)": len(dataset) if not iterable and hasattr(dataset, "__len__") else None,
        "batch_size": int(size) if hasattr(size, "__index__") else None,
        "drop_last": bool(options.fetch.drop_last),
        "sampler": None if iterable else type(options.sampler).__name__,
        "batch_sampler": type(options.batch_sampler).__name__,
        "num_workers": int(options.num_workers),
        "persistent_workers": bool(options.persistent_workers),
        "in_order": bool(options.in_order),
        "track_rng": bool(options.extra.track_rng),
        "world size": world().size,
    }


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
