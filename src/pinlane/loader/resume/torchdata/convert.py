"""Turning a state of torchdata into one of our own.

Such a state has no epoch, no configuration and no checksum. What it does say is checked against
this loader. Its epoch is -1 until it begins, since the user may set that after loading.
"""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pinlane.loader.options import Options
from pinlane.loader.replay import hugging_face, randomness
from pinlane.loader.replay.worker_position import DatasetState, WorkerPosition
from pinlane.loader.resume import checksums, state_format
from pinlane.loader.resume.epoch import Epochs, dataset_copies
from pinlane.loader.resume.position import Delivered, EpochStart, Loaded, Progress
from pinlane.loader.resume.torchdata.layout import SavedCopy, SavedEpoch, damaged, read, refuse
from pinlane.loader.resume.torchdata.samplers import sampler_after_epoch, sampler_position
from pinlane.loader.sampling.order import SamplerPosition
from pinlane.loader.stateful import is_stateful


def fields_of(state: Mapping[str, Any], options: Options) -> state_format.Fields:
    """Return the fields of our own state that mean the same, or raise ValueError."""
    checksums.refuse_bombs(state)
    saved = read(state)
    try:
        _check_loader(saved, options)
        epochs = Epochs(options)
        progress = epochs.upcoming(Progress(), None)
        if saved.finished:
            progress.delivered = _carried_over(saved, options)
        else:
            progress.delivered = _delivered(saved, options)
        is_replayed = options.fetch.iterable and saved.workers and not saved.finished
        progress.start = replace(
            progress.start,
            epoch=0 if saved.finished else -1,
            at_iter=randomness.capture(epochs.order.generators),
            # A stream may have shuffled with its workers' seeds.
            base_seed=operator.index(saved.main["_base_seed"]) if is_replayed else None,
        )
    except (AttributeError, KeyError, TypeError) as error:
        raise damaged(error) from error
    progress.begun = not saved.finished
    return state_format.fields_of(progress, options, Loaded())


def numbered(start: EpochStart, asked: int | None, sampler_epochs: list[int]) -> EpochStart:
    """Give the loaded epoch the number that the user has set on the loader or on its sampler."""
    of_sampler = sampler_epochs[0] if sampler_epochs else 0
    return replace(
        start,
        epoch=of_sampler if asked is None else asked,
        epoch_was_set=asked is not None,
        sampler_epoch=of_sampler,
        sampler_epochs=tuple(sampler_epochs),
    )


def _check_loader(saved: SavedEpoch, options: Options) -> None:
    first = saved.copies[0]
    dataset = options.fetch.dataset
    if first.is_stream != options.fetch.iterable:
        refuse(f"it is of {'an iterable' if first.is_stream else 'a map-style'} dataset")
    if first.dataset is not None and not is_stateful(dataset):
        refuse(f"it holds a dataset's state, and {type(dataset).__name__} cannot load one")
    if saved.finished:
        return
    if not first.has_state() and is_stateful(dataset):
        refuse(f"it holds no state for {type(dataset).__name__}, which has state_dict()")
    if (first.is_stream or first.has_state()) and saved.workers != options.num_workers:
        refuse(
            f"num_workers was {saved.workers} and is now {options.num_workers}, and each worker "
            "has its own position in this dataset"
        )
    if saved.main["_shared_seed"] is not None:
        refuse("it is of a DataPipe, whose shared seed cannot be carried over")
    if saved.workers and not options.in_order:
        refuse("with in_order=False, torchdata does not record which batches were delivered")
    if saved.since and first.has_state() and not first.is_stream:
        refuse(
            f"the dataset's state is {saved.since} batches old, because of snapshot_every_n_steps"
        )


def _carried_over(saved: SavedEpoch, options: Options) -> Delivered:
    """Return what the next epoch takes from one that has ended."""
    workers = [WorkerPosition()] * dataset_copies(options)
    lives_on = options.persistent_workers or not options.num_workers
    if lives_on and any(copy.has_state() for copy in saved.copies):
        if saved.workers != options.num_workers:
            refuse(f"num_workers was {saved.workers} and is now {options.num_workers}")
        if saved.since:
            refuse("the dataset's state is out of date, because of snapshot_every_n_steps")
        states = (_dataset_state(copy, options) for copy in saved.copies)
        workers = [WorkerPosition(start=s if "dataset" in s else None) for s in states]
    sampler = SamplerPosition() if options.fetch.iterable else sampler_after_epoch(saved, options)
    return Delivered(tuple(workers), sampler)


def _delivered(saved: SavedEpoch, options: Options) -> Delivered:
    count = saved.at_snapshot + saved.since
    copies = dataset_copies(options)
    if options.fetch.iterable:
        sampler = SamplerPosition(count, samples=count * (options.fetch.batch_size or 1))
        workers, next_worker = _stream_positions(saved, options)
        return Delivered(workers, sampler, yielded=count, next_worker=next_worker)
    sampler = sampler_position(saved, options)
    workers = tuple(WorkerPosition(share) for share in _shares(sampler.position, copies))
    if saved.copies[0].has_state():
        states = (_dataset_state(copy, options) for copy in saved.copies)
        workers = tuple(
            worker._replace(now=state) if worker.batches else worker._replace(start=state)
            for worker, state in zip(workers, states, strict=True)
        )
    return Delivered(workers, sampler, yielded=count, next_worker=sampler.position % copies)


def _stream_positions(
    saved: SavedEpoch, options: Options
) -> tuple[tuple[WorkerPosition, ...], int]:
    """Return each worker's position, and whose turn it is.

    torchdata counts only the batches of all workers together. They have taken equal turns, unless
    one has run out. A replay notices that, since that worker then falls short of its share.
    """
    size = len(saved.copies)
    count = saved.at_snapshot + saved.since
    states = [_dataset_state(copy, options) for copy in saved.copies]
    has_buffer = hugging_face.has_shuffle_buffer(hugging_face.streams_in(options.fetch.dataset))
    if has_buffer or not any(states):
        if saved.last_worker != (saved.at_snapshot - 1) % size:
            refuse(
                "a worker's stream had ended, and it does not say how many batches the others had "
                "given, which a stream needs whose own state is missing or leaves out a buffer"
            )
        positions = zip(_shares(count, size), states, strict=True)
        return tuple(WorkerPosition(n, now=state or None) for n, state in positions), count % size
    before = _shares(saved.at_snapshot, size)
    since = [0] * size
    turns = [(saved.last_worker + 1 + step) % size for step in range(size)]
    live = [number for number in turns if not saved.copies[number].ended]
    for number, share in zip(live, _shares(saved.since, len(live)), strict=True):
        since[number] = share
    workers = []
    for number, (copy, state) in enumerate(zip(saved.copies, states, strict=True)):
        if saved.at_snapshot and number <= saved.last_worker:
            before[number] = max(before[number], 1)
        state |= {"taken_after": before[number], "is_estimate": True}
        workers.append(WorkerPosition(before[number] + since[number], copy.ended, now=state))
    return tuple(workers), live[saved.since % len(live)] if live else 0


def _dataset_state(copy: SavedCopy, options: Options) -> DatasetState:
    if copy.dataset is None and copy.iterator is not None and is_stateful(options.fetch.dataset):
        return {"dataset": copy.iterator, "own_iterator": True}
    parts = {"dataset": copy.dataset, "iterator": copy.iterator}
    return {name: part for name, part in parts.items() if part is not None}


def _shares(batches: int, workers: int) -> list[int]:
    """Return how many of these batches each worker has given, if they took turns."""
    return [len(range(number, batches, workers)) for number in range(workers)]
