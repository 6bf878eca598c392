"""Fitting a saved position to a loader that may have another rank, size or number of workers."""

from dataclasses import replace
from typing import Any, NamedTuple

from pinlane.loader.options import Options, can_share
from pinlane.loader.replay import hugging_face
from pinlane.loader.replay.holdings import GLOBALS
from pinlane.loader.replay.worker_position import WorkerPosition
from pinlane.loader.resume import state_format
from pinlane.loader.resume.epoch import dataset_copies, world
from pinlane.loader.resume.position import Progress
from pinlane.loader.resume.state_format import Fields
from pinlane.loader.sampling.seeds import derive
from pinlane.loader.sampling.shards import Shard, ShardedOrder

_WORKERS = ("num_workers", "persistent_workers")
_SIZES = ("world size", "num_replicas", "batch_size")


class Fit(NamedTuple):
    """A position for this loader, and what the user should know about it."""

    progress: Progress
    warnings: list[str]


def fit(fields: Fields, options: Options) -> Fit:
    """Raises ValueError, naming the settings, unless the loader can resume these fields exactly."""
    progress = state_format.progress_of(fields)
    sharded = ShardedOrder.of(options)
    was = fields["config"] | {"seed": progress.start.seed}
    now = state_format.config(options)
    seed = options.extra.seed
    # In pinlane 0.2, num_workers="auto" drew one integer for all epochs.
    now["seed"] = was["seed"] if seed == "auto" and progress.start.old_seeds else seed
    shard = None if sharded is None else sharded.shard()
    saved_shard = None if shard is None else _saved_shard(fields, shard)
    if shard is not None and saved_shard is not None:
        was["num_replicas"] = saved_shard.replicas
        now["num_replicas"] = shard.replicas
    changed = [name for name in now if was[name] != now[name]]
    _refuse(changed, was, now, progress, options, can_resize=saved_shard is not None)

    assert progress.loaded is not None
    if fields["rank"] != world().rank or saved_shard != shard:
        progress.loaded = replace(progress.loaded, other_rank=True, rng=None, generators=None)
        _forget_generators(progress)
        # Another rank's bad samples must not use up this one's allowance.
        progress.delivered = progress.delivered._replace(skipped=0)
    if shard is not None and saved_shard is not None and saved_shard.rank != shard.rank:
        progress.start = replace(progress.start, salt=shard.rank + 1)
    if "num_replicas" in changed or "batch_size" in changed:
        progress.loaded = replace(progress.loaded, resized_from=saved_shard)
    copies = dataset_copies(options)
    is_fresh = bool(changed) or copies != len(progress.delivered.workers)
    if is_fresh:
        fresh = (WorkerPosition(),) * copies
        progress.delivered = progress.delivered._replace(workers=fresh, next_worker=0)
    add_salt(progress, options, to_all=is_fresh)
    _start_idle_workers_alike(progress)
    if is_fresh and options.extra.track_rng and progress.start.seed is None:
        what = _describe(changed, was, now) or "concurrency has changed"
        warning = (
            f"Resuming in the same order, but {what}. "
            "So random augmentation will differ from an unbroken run's, despite track_rng. "
            "With seed= it would not."
        )
        return Fit(progress, [warning])
    return Fit(progress, _of_a_tables_state(progress, fields["rank"], options))


def add_salt(progress: Progress, options: Options, to_all: bool = False) -> None:
    """Mark each copy of the dataset whose usual seed would repeat draws that it has made."""
    start = progress.start
    delivered = progress.delivered
    lives_on = start.base_seed is not None or (not options.num_workers and start.epoch > 0)
    lives_on &= start.epoch >= 0  # torchdata's state has the seed of any workers, and no epoch
    has_no_count = to_all or options.any_worker or options.fetch.concurrency > 1
    to_all = lives_on or (has_no_count and bool(delivered.yielded))
    place = (start.epoch, delivered.yielded, start.offset, start.salt, world().rank)
    workers = tuple(
        worker._replace(salt=derive(worker.salt, *place) >> 10 | 1)
        if to_all or worker.batches or worker.salt
        else worker
        for worker in delivered.workers
    )
    progress.delivered = delivered._replace(workers=workers)


def _start_idle_workers_alike(progress: Progress) -> None:
    """Workers must agree on the order of a stream's shards, even those that gave no batch."""
    workers = progress.delivered.workers
    began = next((worker.began for worker in workers if worker.began), None)
    if began is None:
        return
    owned = {name: s for name, s in began.get("generators", {}).items() if name not in GLOBALS}
    if progress.start.base_seed is not None:  # each has its own from the last epoch
        owned = {}
    common = {"counters": began["counters"], "before_set_up": owned}
    workers = tuple(w if w.began or w.batches else w._replace(began=common) for w in workers)
    progress.delivered = progress.delivered._replace(workers=workers)


def _saved_shard(fields: Fields, shard: Shard) -> Shard:
    """Version 1 did not record it. A wrong guess at another size fails the order's checksum."""
    if fields["shard"] is not None:
        return Shard(*fields["shard"])
    saved = Shard(fields["config"]["world size"], fields["rank"])
    place = world()
    if saved.replicas != place.size:
        return saved
    return shard if saved.rank == place.rank else Shard(shard.replicas, saved.rank)


def _refuse(
    changed: list[str],
    was: dict[str, Any],
    now: dict[str, Any],
    progress: Progress,
    options: Options,
    can_resize: bool,
) -> None:
    reasons: dict[str, str] = {}
    if not can_share(options.fetch.dataset):
        why = "Each worker has its own position in an iterable dataset, or in one with a state."
        reasons |= dict.fromkeys((*_WORKERS, *_SIZES), why)
    elif not can_resize:
        why = "Only torch's DistributedSampler can divide the rest of an epoch anew."
        reasons |= dict.fromkeys(_SIZES, why)
    elif not options.in_order and progress.begun:
        why = "With in_order=False one rank cannot tell which samples the others have had."
        reasons |= dict.fromkeys(_SIZES, why)
    if refused := [name for name in changed if name in reasons or name not in (*_WORKERS, *_SIZES)]:
        whys = "".join(dict.fromkeys(f"{reasons[name]} " for name in refused if name in reasons))
        raise ValueError(
            "This state is from a loader with another configuration: "
            f"{_describe(refused, was, now)}. {whys}"
            "Build the loader as it was, or start the epoch afresh without the state."
        )


def _describe(names: list[str], was: dict[str, Any], now: dict[str, Any]) -> str:
    return "; ".join(f"{name} was {was[name]!r} and is now {now[name]!r}" for name in names)


def _forget_generators(progress: Progress) -> None:
    """Drop another rank's generators and fingerprints, which do not describe this rank."""
    for worker in progress.delivered.workers:
        for state in filter(None, (worker.start, worker.now)):
            rng = state.pop("rng", None)
            if rng is not None and state.get("since") is not None:
                state["replay_rng"] = {key: part for key, part in rng.items() if key != "owned"}
    workers = tuple(
        worker._replace(
            began=worker.began
            and {name: worker.began.get(name, ()) for name in ("counters", "epochs")},
            fingerprint=None,
        )
        for worker in progress.delivered.workers
    )
    progress.delivered = progress.delivered._replace(workers=workers)


def _of_a_tables_state(progress: Progress, saved_rank: int, options: Options) -> list[str]:
    """The sampler decides a map-style dataset's samples, so another rank's state loses none."""
    is_other = progress.loaded and progress.loaded.other_rank and not options.fetch.iterable
    if not (is_other and _has_own_state(progress)):
        return []
    return [
        f"Rank {world().rank} is resuming from the dataset's state of rank {saved_rank}. "
        "Unless all ranks have the same state, save and load one for each."
    ]


def _has_own_state(progress: Progress) -> bool:
    workers = progress.delivered.workers
    return any(worker.resumable() or "dataset" in (worker.start or {}) for worker in workers)


def of_another_rank(progress: Progress, saved_rank: int, options: Options) -> str | None:
    """Say what in this position holds only for the rank that saved it, if anything does."""
    if not (progress.loaded and progress.loaded.other_rank):
        return None
    is_divided = options.fetch.iterable and not hugging_face.is_common_stream(options.fetch.dataset)
    if is_divided and _has_own_state(progress):
        what = "stream's own state"
    elif progress.loaded.ahead or (
        not options.in_order and progress.delivered.yielded and progress.start.with_workers
    ):
        what = "out-of-order position"
    else:
        return None
    return f"Rank {world().rank} was given the {what} of rank {saved_rank}, which is not its own."
