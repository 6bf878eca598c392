"""What resuming must know of Hugging Face's streams and samplers, without importing them.

A stream of `datasets` applies a loaded state to every later pass, and ignores one of another epoch.
"""

import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from pinlane.loader.contents.walk import walk
from pinlane.loader.replay.worker_position import WorkerPosition

_loaded: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""The streams that hold a state from us, and what their `state_dict()` said before any reading."""
_MOST_ITEMS = 256  # a longer container holds data, not streams


def is_common_stream(dataset: object) -> bool:
    """Every rank reads all of it and keeps a part, so all ranks must make the same draws."""
    names = ((kind.__module__, kind.__name__) for kind in type(dataset).__mro__)
    return ("accelerate.data_loader", "IterableDatasetShard") in names


def streams_in(dataset: Any) -> list[Any]:
    """The dataset if it is a stream of `datasets`, or else those that it wraps."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if not isinstance(kind, type):
        return []
    return list({id(stream): stream for stream in _find(dataset, kind, depth=4)}.values())


def has_shuffle_buffer(streams: list[Any]) -> bool:
    """Whether the state of one of them leaves out rows that it has read and not yet given."""

    def is_own(find: Any) -> bool:
        kind = type(find.value)
        return kind in (list, tuple) or str(kind.__module__).startswith("datasets.iterable")

    def is_buffer(value: Any) -> bool:
        return any(kind.__name__.startswith("BufferShuffled") for kind in type(value).__mro__)

    return any(any(walk(stream._ex_iterable, is_buffer, enter=is_own)) for stream in streams)


def go_to_saved_epoch(dataset: Any, workers: tuple[WorkerPosition, ...]) -> None:
    """Call this in the trainer: a stream keeps its epoch in memory that all workers share."""
    if streams := streams_in(dataset):
        states = [worker.now for worker in workers if worker.batches]
        begun = [epoch for worker in workers for epoch in (worker.began or {}).get("epochs", ())]
        if begun and has_shuffle_buffer(streams):  # it is read again from the pass's start
            states = []
        if epochs := [*_epochs(states, depth=6), *begun]:
            for stream in streams:
                stream.set_epoch(max(epochs))  # one that was not yet read tells an older epoch


def note_loaded(streams: list[Any]) -> None:
    _loaded.update((stream, repr(stream.state_dict())) for stream in streams)


def unload_abandoned(dataset: Any) -> None:
    """Take back the states that an earlier pass was given and never used."""
    if _loaded:
        unload(streams_in(dataset))


def unload(streams: list[Any], only_begun: bool = False) -> list[Any]:
    """Make their next pass a whole one. Returns those that have yet to use their state."""
    for stream in streams:
        if stream in _loaded and not (only_begun and repr(stream.state_dict()) == _loaded[stream]):
            stream.load_state_dict({})
            del _loaded[stream]
    return [stream for stream in streams if stream in _loaded]


def _find(value: Any, kind: type, depth: int) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif depth:
        for part in _parts(getattr(value, "__dict__", None) or value):
            yield from _find(part, kind, depth - 1)


def _epochs(state: Any, depth: int) -> Iterator[int]:
    if isinstance(state, Mapping) and "examples_iterable" in state and "epoch" in state:
        yield state["epoch"]
    elif depth:
        for part in _parts(state):
            yield from _epochs(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    if not isinstance(value, dict | list | tuple) or len(value) > _MOST_ITEMS:
        return []
    return list(value.values() if isinstance(value, dict) else value)
