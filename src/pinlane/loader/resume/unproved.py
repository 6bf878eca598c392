"""States that hold only a count, and no evidence of the order that it is a count in.

They are torchdata's, another rank's, and for streams those of format versions 1 and 2. The order
is then drawn twice, and must not depend on anything that the state leaves out.
"""

import itertools

from pinlane.loader.options import Options
from pinlane.loader.replay import hugging_face
from pinlane.loader.replay.holdings import Holdings
from pinlane.loader.replay.worker_position import WorkerPosition
from pinlane.loader.resume.position import Progress
from pinlane.loader.resume.sampler_contents import SamplerContents
from pinlane.loader.sampling import frameworks
from pinlane.loader.sampling.keys import checksum_of
from pinlane.loader.sampling.order import NO_CHECKSUM
from pinlane.loader.sampling.seeds import seed_globals
from pinlane.loader.stateful import ReplayError
from pinlane.system.warn import warn


def may_be_later_epoch(saved: Progress, options: Options, asked: int | None) -> bool:
    """Whether the dataset and the sampler may have made passes before the saved one."""
    if saved.start.epoch >= 0:
        return saved.start.epoch > 0 or saved.start.base_seed is not None
    told = frameworks.current_epoch(options.fetch.dataset) if asked is None else asked
    return told != 0  # torchdata's state does not say


def plan_trials(saved: Progress, options: Options) -> None:
    """Tell each worker that will replay its stream what the state does not know of it."""
    assert saved.loaded is not None
    if not options.fetch.iterable:
        return
    has_buffer = hugging_face.has_shuffle_buffer(hugging_face.streams_in(options.fetch.dataset))
    loaded = saved.loaded
    has_history = loaded.may_be_later and (options.persistent_workers or not options.num_workers)

    def unknown(worker: WorkerPosition) -> list[str]:
        if loaded.from_torchdata:  # it holds only the seed of new workers
            has_globals = options.num_workers and not (has_history or options.fetch.seeded)
        elif loaded.other_rank:
            has_globals = isinstance(saved.start.seed, int)
        else:
            goes_on = has_history and options.num_workers and not options.fetch.seeded
            has_globals = not goes_on or "rng" in (worker.start or {})
        lacks = {
            "globals": not has_globals,
            "generators": has_history,
            "counters": has_history and "counters" not in (worker.began or {}),
        }
        return [name for name, is_lacking in lacks.items() if is_lacking]

    workers = list(saved.delivered.workers)
    batches = 0
    for number, worker in enumerate(workers):
        is_replayed = not worker.exhausted() and (has_buffer or not worker.resumable())
        has_proof = "sums" in (worker.fingerprint or {}) or "generators" in (worker.began or {})
        if worker.batches and is_replayed and not has_proof:
            batches += worker.batches
            workers[number] = worker._replace(
                fingerprint=worker.fingerprint or {"unknown": unknown(worker)}
            )
    saved.delivered = saved.delivered._replace(workers=tuple(workers))
    if batches:
        warn(
            f"Resuming the stream fetches and drops {batches} batches. The state is from an older "
            "pinlane, another rank or torchdata. The loader checks that the stream repeats its "
            "order, but cannot prove that its data and seeds are those of the saved run."
        )


def check_sampler(saved: Progress, options: Options) -> None:
    """Raise ReplayError unless a sampler that torchdata has only counted repeats its order."""
    assert saved.loaded is not None
    goal = saved.delivered.sampler
    sampler = options.index_sampler
    if not (saved.loaded.from_torchdata and goal.checksum == NO_CHECKSUM and goal.position):
        return
    contents = SamplerContents(options)
    before = contents.capture(None)
    if before is None or contents.holds_an_iterator():  # torch's own; it could be used up
        return
    rewind = Holdings(sampler, "sampler", leave_out=options.fetch.dataset).mark()
    orders = []
    for seed in (1, 2):
        seed_globals(seed)
        orders.append([checksum_of(batch, 0) for batch in itertools.islice(sampler, goal.position)])
        # In a later epoch, one pass must not change the next, so the first is not undone.
        if seed == 2 or not saved.loaded.may_be_later:
            contents.restore(before)
            rewind()
    if orders[0] != orders[1]:
        raise ReplayError(
            f"Cannot resume: torchdata's state says only that {goal.position} batches were taken, "
            "and the sampler gives another order each time, so samples would be lost or repeated. "
            "Move at the end of an epoch. If the state is from the first epoch, say so with "
            "set_epoch(0) on the loader. To start the epoch afresh instead, call "
            "load_state_dict({})."
        )
