"""The format of `DataLoader.state_dict()`: plain data, described in docs/resuming.md.

`torch.distributed.checkpoint` shapes it. That loads into the nested keys of a fresh state, so all
that varies in shape is inside tuples, which it stores whole. And where ranks share a key it keeps
any one rank's value, key by key, so each rank's position is also in one piece under "sealed".
"""

import copy
from collections.abc import Mapping
from typing import Any

from pinlane.errors import PinlaneError
from pinlane.loader.options import Options
from pinlane.loader.replay.worker_position import WorkerPosition
from pinlane.loader.resume import checksums, version_1
from pinlane.loader.resume.epoch import world
from pinlane.loader.resume.position import Delivered, EpochStart, Loaded, Progress
from pinlane.loader.sampling.order import SamplerPosition
from pinlane.loader.sampling.shards import ShardedOrder

FORMAT = "pinlane.DataLoader"
VERSION = 3

Fields = dict[str, Any]
"""A state's content, without its format, version and seal."""

_ATOMS = frozenset({int, str, bytes, bool, float, type(None)})
_OF_START = (
    *("epoch", "epoch_was_set", "sampler_epoch", "seed", "base_seed"),
    *("salt", "offset", "with_workers", "old_seeds"),
)
_GENERATORS = ("at_iter", "at_first_pull", "rng", "dataset_rng", "dataset_counters")
_SINCE_VERSION_3 = ("old_seeds", "dropped", "dataset_rng", "dataset_counters")
_NAMES = (
    *("config", "rank", "shard", "yielded", "next_worker", "skipped", "ahead", "sampler"),
    *("streams", "begun", "dropped", "sampler_epochs", "epoch_starts", "old_checksum"),
    *(*_OF_START, *_GENERATORS),
)


def fields_of(progress: Progress, options: Options, now: Loaded) -> Fields:
    """Describe an epoch. `now` has what is only known at the moment of saving."""
    start = progress.start
    workers, sampler, _, yielded, next_worker, skipped = progress.delivered
    for error in ((sampler.state or {}).get("error"), *map(WorkerPosition.error, workers)):
        if error:
            raise PinlaneError(f"{error} Make it return plain data, or the loader cannot resume.")
    sharded = ShardedOrder.of(options)
    return {
        "config": config(options),
        "rank": world().rank,
        "shard": None if sharded is None else list(sharded.shard()),
        "yielded": yielded,
        "next_worker": next_worker,
        "skipped": skipped,
        "ahead": progress.ahead(),
        "sampler": sampler._asdict(),
        "streams": [worker.without_later_batches()._asdict() for worker in workers],
        "begun": progress.begun,
        "sampler_epochs": list(start.sampler_epochs),
        "epoch_starts": list(start.epoch_starts),
        "old_checksum": False,
        "at_iter": start.at_iter,
        "at_first_pull": progress.at_first_pull,
        "rng": now.rng,
        "dataset_rng": now.generators,
        "dataset_counters": now.counters,
        "dropped": now.was_dropped,
    } | {name: getattr(start, name) for name in _OF_START}


def progress_of(fields: Fields) -> Progress:
    delivered = Delivered(
        workers=tuple(WorkerPosition(**worker) for worker in fields["streams"]),
        sampler=SamplerPosition(**fields["sampler"]),
        yielded=fields["yielded"],
        next_worker=fields["next_worker"],
        skipped=fields["skipped"],
    )
    start = EpochStart(
        sampler_epochs=tuple(fields["sampler_epochs"]),
        epoch_starts=tuple(fields["epoch_starts"]),
        at_iter=fields["at_iter"],
        **{name: fields[name] for name in _OF_START},
    )
    loaded = Loaded(
        frozenset(fields["ahead"]),
        fields["rng"],
        fields["old_checksum"],
        generators=fields["dataset_rng"],
        counters=fields["dataset_counters"],
        was_dropped=fields["dropped"],
    )
    return Progress(
        start,
        delivered,
        loaded=loaded,
        begun=fields["begun"],
        at_first_pull=fields["at_first_pull"],
    )


def config(options: Options) -> dict[str, Any]:
    """All that the meaning of a saved position depends on. The keys are part of the format."""
    dataset = options.fetch.dataset
    iterable = options.fetch.iterable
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


def write(fields: Fields, options: Options) -> dict[str, Any]:
    """A state. It shares nothing with the loader, since callers edit it."""
    state = {name: _copy(fields[name]) for name in _NAMES}
    state["streams"] = tuple(state["streams"])
    state["sampler"]["state"] = _boxed(state["sampler"]["state"])
    state |= {name: _boxed(state[name]) for name in _GENERATORS}
    sums = {name: checksums.of_data(state[name]) for name in _NAMES}
    whole = None
    if state["config"]["world size"] > 1:  # the checkpoint's loader writes into the two dicts
        whole = state | {"config": dict(state["config"]), "sampler": dict(state["sampler"])}
    serves_any_rank = (
        ShardedOrder.of(options) is not None and options.in_order and not options.extra.track_rng
    )
    sealed = {"any rank" if serves_any_rank else f"rank {world().rank}": (sums, whole)}
    return {"format": FORMAT, "version": VERSION, **state, "sealed": sealed}


def read(state: Mapping[str, Any]) -> Fields:
    """A copy of the content of a state of any version. Raises ValueError unless it is sound."""
    if not isinstance(state, Mapping) or not _is(state.get("format"), FORMAT):
        found = f"keys {list(state)[:6]}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(
            f"This is not what pinlane's DataLoader.state_dict() returns, or its 'format' is "
            f"damaged: got {found}."
        )
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"This loader state has format version {version}, and this pinlane reads up to "
            f"version {VERSION}. Upgrade pinlane."
        )
    checksums.refuse_bombs(state)
    if _is(version, 1) and "sealed" not in state:
        _refuse(version_1.damaged_keys(state))
        return _from_version_2(version_1.upgrade(_copy(dict(state))))
    is_current = _is(version, VERSION)
    _refuse([] if is_current or (_is(version, 2) and "dropped" not in state) else ["version"])
    names = [name for name in _NAMES if is_current or name not in _SINCE_VERSION_3]
    fields: Fields = _copy(_unsealed(state, names, VERSION if is_current else 2))
    fields["sampler"]["state"] = _unboxed(fields["sampler"]["state"])
    fields |= {name: _unboxed(fields[name]) for name in _GENERATORS if name in fields}
    return fields if is_current else _from_version_2(fields)


def _from_version_2(fields: Fields) -> Fields:
    """Return the fields of the present version that mean the same."""
    new = {"dropped": False, "dataset_rng": {}, "dataset_counters": {}}
    return fields | new | {"old_seeds": fields["seed"] is not None}


def _unsealed(state: Mapping[str, Any], names: list[str], version: int) -> dict[str, Any]:
    try:
        [(sums, whole)] = state["sealed"].values()
        source = dict(state if whole is None else whole)
        expected = {name: int(sums[name]) for name in names}
    except Exception:
        _refuse(["sealed"])
    damaged = [
        n for n in names if n not in source or checksums.of_data(source[n], version) != expected[n]
    ]
    _refuse(["sealed"] if damaged == names else damaged)
    if whole is not None:
        _refuse_leftover(state, whole["config"]["world size"])
    return {name: source[name] for name in names}


def _refuse_leftover(state: Mapping[str, Any], ranks: int) -> None:
    """With `allow_partial_load`, a rank that the checkpoint lacks keeps its fresh sealed part."""
    config = state.get("config")
    saved = config.get("world size") if isinstance(config, Mapping) else None
    _refuse([] if type(saved) is int else ["config"])
    if saved != ranks:
        raise ValueError(
            f"This loader state has no position for this rank: in its 'config' the world size was "
            f"{saved} and is now {ranks}. Give the rank another rank's whole state, or start the "
            "epoch afresh without the state."
        )


def _refuse(damaged: list[str]) -> None:
    if damaged:
        raise ValueError(
            f"This loader state is damaged or was edited, in {', '.join(map(repr, damaged))}. "
            "Use another checkpoint, or start the epoch afresh without the state."
        )


def _is(value: Any, expected: Any) -> bool:
    return type(value) is type(expected) and bool(value == expected)


def _boxed(value: Any) -> tuple[Any] | None:
    return None if value is None else (value,)


def _unboxed(box: Any) -> Any:
    return None if box is None else box[0]


def _copy(value: Any) -> Any:
    """`deepcopy`, ten times faster on plain data."""
    kind = type(value)
    if kind is dict:
        return {key: item if type(item) in _ATOMS else _copy(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind([item if type(item) in _ATOMS else _copy(item) for item in value])
    return value if kind in _ATOMS else copy.deepcopy(value)
