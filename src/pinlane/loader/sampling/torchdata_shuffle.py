"""The rest of an epoch that torchdata's `shuffle=True` began."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler

KEY = "torchdata's generator"


def is_state(state: object) -> bool:
    """Return whether this is the state of a `TorchdataShuffle`."""
    return isinstance(state, dict) and KEY in state


class TorchdataShuffle(Iterator[Any]):
    """Stands in for the iterator of a RandomSampler, or of a BatchSampler around one.

    torchdata draws as torch does, but from a generator that it keeps. Its state has that
    generator as the epoch began, and how many indices had been taken.
    """

    def __init__(self, index_sampler: Any, state: dict[str, Any]) -> None:
        self._index_sampler = index_sampler
        self.load_state_dict(state)

    def __next__(self) -> Any:
        batch = next(self._batches)
        self._taken += len(batch) if isinstance(batch, list) else 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {KEY: self._generator_state, "taken": self._taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator_state = state[KEY]
        self._taken = state["taken"]
        outer = self._index_sampler
        sampler: Any = outer.sampler if isinstance(outer, BatchSampler) else outer
        # The user's own generator must move on, or later epochs would repeat the first ones.
        generator = sampler.generator or torch.Generator()
        generator.set_state(torch.frombuffer(bytearray.fromhex(state[KEY]), dtype=torch.uint8))
        same = RandomSampler(sampler.data_source, sampler.replacement, len(sampler), generator)
        self._batches: Iterator[Any] = iter(list(same)[self._taken :])
        if sampler is not outer:
            self._batches = iter(BatchSampler(self._batches, outer.batch_size, outer.drop_last))
