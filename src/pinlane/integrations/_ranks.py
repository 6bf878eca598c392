"""Sends a value from every rank to the first, without a collective.

A checkpoint that is written after an exception or a signal may be written by one rank alone. A
collective would then hang before the file exists. The process group's store can stop waiting.
"""

import pickle
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from pinlane.loader.resume.epoch import world

WAIT_SECONDS = 30.0
_PIECE = 4 << 20  # the store refuses values over 8 MiB


def gather(name: str, value: Any) -> list[Any] | None:
    """On the first rank, return each rank's value, or None for one that is late. Else return None.

    The ranks must meet at a barrier before they use the same `name` again.
    """
    size, rank = world()
    group: Any = dist.group.WORLD
    store = dist.PrefixStore(f"pinlane/{name}", group.get_group_store())  # type: ignore[attr-defined]
    if rank:
        data = pickle.dumps(value)
        starts = range(0, len(data), _PIECE)
        for number, start in enumerate(starts):
            store.set(f"{rank}/{number}", data[start : start + _PIECE])  # type: ignore[arg-type]
        store.set(str(rank), str(len(starts)))
        return None
    deadline = time.monotonic() + WAIT_SECONDS
    return [value, *(_receive(store, other, deadline) for other in range(1, size))]


def _receive(store: Any, rank: int, deadline: float) -> Any:
    try:
        store.wait([str(rank)], timedelta(seconds=max(deadline - time.monotonic(), 0.05)))
    except RuntimeError:  # the time is up
        return None
    keys = [f"{rank}/{number}" for number in range(int(store.get(str(rank))))]
    data = b"".join(map(store.get, keys))
    for key in (str(rank), *keys):
        store.delete_key(key)
    return pickle.loads(data)
