"""What the Lightning callback adds to a checkpoint, and how it gives that back to the loaders.

Lightning keeps the first rank's loader states under "combined_loader". The checkpoint's key
"pinlane" holds the rest, as `{"version": 1, "ranks": [...]}`. Each rank has a dict, or None if it
did not take part in saving. Both of its values are None, or a list like "combined_loader":

- "now": the rank's own states.
- "next_epoch": the start of the next epoch, if Lightning will resume inside one that has ended.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler

from pinlane.integrations import _ranks
from pinlane.loader.dataloader import DataLoader, extra_options
from pinlane.loader.engine import engine_of
from pinlane.loader.options import can_share
from pinlane.loader.resume.epoch import World, world
from pinlane.loader.resume.torchdata import layout as torchdata
from pinlane.loader.resume.tracker import Moment, Tracker, states_of
from pinlane.loader.stateful import is_stateful
from pinlane.system.warn import warn

KEY = "pinlane"
VERSION = 1

States = list[Any]
"""One state for each training loader that has `state_dict`."""


def save(trainer: Any, checkpoint: dict[str, Any], next_epoch: States | None) -> None:
    """Ask the loaders again, for the moment that Lightning will resume from, on every rank.

    `next_epoch` is from the checkpoint that this run resumed, if that epoch has yet to begin.
    """
    loop = trainer.fit_loop
    batches = loop.epoch_loop.batch_progress
    epochs = loop.epoch_progress.current
    saved = checkpoint["loops"]["fit_loop"]["state_dict"]
    has_ended = batches.is_last_batch or batches.current.ready == trainer.num_training_batches
    moment = _moment(trainer, has_ended)
    if moment != Moment():
        saved["combined_loader"] = _states_at(loop, moment)
    if not has_ended or moment.start_of_epoch is not None:
        next_epoch = None
    elif next_epoch is None:
        number = epochs.processed + (epochs.processed != epochs.started)
        next_epoch = _states_at(loop, Moment(start_of_epoch=int(number)))
    place = _place(trainer)
    own = {"now": saved["combined_loader"] if place.rank else None, "next_epoch": next_epoch}
    ranks = _ranks.gather(f"step {trainer.global_step}", own) if place.size > 1 else [own]
    if ranks is None:  # some strategies write a file on every rank
        ranks = [own if rank == place.rank else None for rank in range(place.size)]
    elif late := [rank for rank, states in enumerate(ranks) if states is None]:
        warn(
            f"The checkpoint lacks the loader states of ranks {late}, which did not call "
            f"save_checkpoint() within {_ranks.WAIT_SECONDS:.0f} s. They will resume from the "
            "first rank's."
        )
    checkpoint[KEY] = {"version": VERSION, "ranks": ranks}


def take_own_states(trainer: Any, checkpoint: dict[str, Any]) -> States | None:
    """Put this rank's states where Lightning reads them. Returns those of the next epoch."""
    saved = checkpoint["loops"]["fit_loop"]["state_dict"]
    added = checkpoint[KEY]
    first = saved.get("combined_loader")
    if not first:  # the user has dropped the states
        return None
    if not isinstance(added, Mapping) or added.get("version") != VERSION:
        raise ValueError(
            f"The checkpoint's key {KEY!r} is damaged or from a newer pinlane: this one reads its "
            f"version {VERSION}. Upgrade pinlane."
        )
    ranks = added["ranks"]
    place = _place(trainer)
    # At another size, the first rank's position is the one that is divided anew.
    own = (ranks[place.rank] if len(ranks) == place.size else None) or ranks[0] or {}

    def unless_dropped(states: States) -> States:
        return [state if kept else kept for state, kept in zip(states, first, strict=False)]

    if own.get("now"):
        saved["combined_loader"] = unless_dropped(own["now"])
    return unless_dropped(own["next_epoch"]) if own.get("next_epoch") else None


def load_before_first_iter(loop: Any) -> None:
    """Load the states that Lightning would, and also those from the end of an epoch."""
    states = loop._combined_loader_states_to_load
    for loader in our_loaders(loop):
        _tracker(loader).is_lenient = True
    if not loop.restarting:
        load_epoch_start(loop, states)
        for loader in our_loaders(loop):
            _tell_samplers(loader, int(loop.epoch_progress.current.processed))
        return
    for number, (loader, state) in enumerate(_paired(loop, states)):
        if isinstance(loader, DataLoader) and torchdata.is_state(state):
            states[number] = _from_torchdata(loop, loader, state)
    loop._load_combined_loader_states()


def load_epoch_start(loop: Any, states: States) -> None:
    """Make the epoch that is about to begin the one that the unbroken run began here."""
    epoch = int(loop.epoch_progress.current.processed)
    period = loop.trainer.reload_dataloaders_every_n_epochs
    is_rebuilt = bool(period) and epoch % period == 0
    for loader, state in _paired(loop, states):
        if not isinstance(loader, DataLoader) or state.get("begun", True):
            continue
        # The unbroken run had a new sampler and a new dataset here, which began without a state.
        if is_rebuilt and not (can_share(loader.dataset) and type(loader.sampler) is RandomSampler):
            continue
        try:
            loader.load_state_dict(state)
        except ValueError as error:  # between epochs no sample can be lost
            if not is_rebuilt:
                warn(
                    "Resuming without the loader's state, as Lightning does by itself, so the "
                    f"order and the augmentation may repeat those of earlier epochs. {error}"
                )


def count_batches_anew(loop: Any) -> None:
    """After a change of size, count the epoch's batches as the loader does.

    Lightning ends an epoch when its count reaches the loader's length, so the old count would cut
    this one short.
    """
    combined = loop._combined_loader
    batches = loop.epoch_loop.batch_progress
    for loader in our_loaders(loop):
        progress = _tracker(loader).progress
        if progress.start.offset and len(loader) == len(combined):
            ready = progress.delivered.yielded
        elif progress.loaded and batches.is_last_batch and loop.max_batches < math.inf:
            ready = loop.max_batches  # or it carries the old count into the next epoch
        else:
            continue
        shift = ready - batches.current.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(batches.current, name, getattr(batches.current, name) + shift)


def our_loaders(loop: Any) -> list[DataLoader[Any]]:
    """Return the training loaders that are pinlane's."""
    loaders = loop._combined_loader.flattened if loop._combined_loader is not None else []
    return [loader for loader in loaders if isinstance(loader, DataLoader)]


def _place(trainer: Any) -> World:
    """Return the Trainer's size and rank. Each process of a group may have a Trainer of its own."""
    return world() if trainer.world_size == world().size else World(1, 0)


def _moment(trainer: Any, has_ended: bool) -> Moment:
    """Return the moment that Lightning's own counters will resume from."""
    loop = trainer.fit_loop
    epochs = loop.epoch_progress.current
    if has_ended and epochs.processed == epochs.started and trainer.max_steps == -1:
        # Lightning stops at the loader's length, so the loader has not seen the epoch end.
        # With `max_steps` it resumes inside the old epoch, and must find that one empty.
        return Moment(start_of_epoch=int(epochs.processed))
    if getattr(loop._data_fetcher, "batches", None):
        # Where a loader has no length, Lightning holds a batch that it has not trained on.
        return Moment(before_latest_batch=True)
    if _is_at_last_batch(loop):
        return Moment(start_of_epoch=int(epochs.processed) + 1)
    return Moment()


def _is_at_last_batch(loop: Any) -> bool:
    """From such a checkpoint, Lightning begins the next epoch with the resumed iterator."""
    batches = loop.epoch_loop.batch_progress
    return bool(batches.is_last_batch and batches.total.completed < batches.total.processed)


def _from_torchdata(loop: Any, loader: DataLoader[Any], state: Any) -> Any:
    """Return the state to load. torchdata's is saved without regard to Lightning's counters."""
    batches = loop.epoch_loop.batch_progress
    epoch = int(loop.epoch_progress.current.processed)
    if _is_at_last_batch(loop):
        _tell_samplers(loader, epoch + 1)
        return {}
    _tell_samplers(loader, epoch)
    if batches.is_last_batch:
        return state
    if _may_be_lightnings_shuffle(loop.trainer, loader.sampler):
        raise ValueError(
            "Cannot go on from torchdata's state: with shuffle=True, Lightning had wrapped "
            "torchdata's sampler in a distributed one, and the order was not saved. Move at the "
            "end of an epoch. If both loaders get a DistributedSampler from you, say so with "
            "Trainer(use_distributed_sampler=False)."
        )
    has_own_position = torchdata.has_dataset_state(state)
    if has_own_position and loop.trainer.world_size > 1:
        raise ValueError(
            "Cannot go on from torchdata's state: Lightning has saved only the first rank's "
            "position in the dataset. Move at the end of an epoch."
        )
    if not can_share(loader.dataset) and torchdata.batches_in(state) == batches.current.ready + 1:
        if not has_own_position:
            return torchdata.one_batch_earlier(state)
        warn(
            "Lightning had read one batch ahead when it saved torchdata's state, and a stream's "
            "own state cannot be taken back. That batch is left out, as it is with torchdata."
        )
    return state


def _may_be_lightnings_shuffle(trainer: Any, sampler: Any) -> bool:
    """Lightning leaves no mark on a sampler that it has put in."""
    adds_samplers = (
        trainer.world_size > 1 and trainer._accelerator_connector.use_distributed_sampler
    )
    return bool(adds_samplers and type(sampler) is DistributedSampler and sampler.shuffle)


def _tell_samplers(loader: DataLoader[Any], epoch: int) -> None:
    """Lightning does this only after its first `iter()`, which is too late for workers."""
    parts: list[Any] = [loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
    for part in {id(part): part for part in parts}.values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def _states_at(loop: Any, moment: Moment) -> States:
    with states_of(moment):
        return list(loop.on_save_checkpoint()["combined_loader"])


def _paired(loop: Any, states: States) -> list[tuple[Any, Any]]:
    loaders = [loader for loader in loop._combined_loader.flattened if is_stateful(loader)]
    return list(zip(loaders, states, strict=True)) if len(loaders) == len(states) else []


def _tracker(loader: DataLoader[Any]) -> Tracker:
    return engine_of(loader, extra_options).tracker
