"""Each sample's seed, which depends on its place in the epoch and not on who fetches it."""

import hashlib
import itertools
import pickle
import random
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch

from pinlane.errors import PinlaneError
from pinlane.system.warn import warn

_MASK = 0xFFFFFFFF  # NumPy takes no larger seed, and torch's CPU generator ignores the rest
_OLD_RULES = 1 << 64  # a bit of a key that no seed depends on

current_seed: ContextVar[Callable[[], int] | None] = ContextVar("current_seed", default=None)
"""Gives the seed of the sample that this thread or task is fetching."""


def sample_seed() -> int:
    """The seed of the sample that this thread or task is fetching, for use in `__getitem__`.

    With an integer `seed` it depends only on that, the epoch and the sample's place in the epoch.
    Otherwise it comes from the seed that torch's loader would draw for its workers. Unlike the
    global generators, it is repeatable with `concurrency` above 1.

    Returns:
        An integer from 0 to 2**32 - 1. No two samples of an epoch get the same, except within
        one call of a dataset's `__getitems__`, which has one seed and warns if it asks twice.

    Raises:
        PinlaneError: If pinlane's loader is not fetching a sample in this thread or task.

    Example:
        >>> class Noisy(torch.utils.data.Dataset):
        ...     def __getitem__(self, index):
        ...         return index + np.random.default_rng(sample_seed()).normal()
    """
    if (seed := current_seed.get()) is None:
        raise PinlaneError(
            "sample_seed() works only while pinlane's DataLoader is fetching a sample, in the "
            "thread or task that runs __getitem__. To read the dataset directly, catch this error."
        )
    return seed()


def derive(*parts: object) -> int:
    """A 63-bit seed that depends on all the parts."""
    digest = hashlib.blake2b(" ".join(map(format, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class Seeds(NamedTuple):
    """The seeds of consecutive samples of one rank."""

    key: int = 0
    """Made from the loader's seed and the epoch."""
    first: int = 0
    """The first sample's position in the epoch, counted over all ranks."""
    step: int = 1
    """The number of ranks."""

    def of(self, place: int) -> int:
        """The seed of the sample at this place. Each step of the mixing is one to one."""
        key, first, step = self
        bits = ((first + place * step) * 0x9E3779B1 + key) & _MASK
        bits = ((bits ^ bits >> 16) * 0x85EBCA6B + (key >> 32)) & _MASK
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _MASK
        return bits ^ bits >> 16

    def of_collation(self) -> int:
        """The seed for the `collate_fn` of the batch that begins with the first sample."""
        return self.of(0) ^ 0x5BD1E995

    def reach_owned_generators(self) -> bool:
        """Whether the dataset's own generators are seeded too."""
        return self.key < _OLD_RULES

    def from_place(self, place: int) -> "Seeds":
        """Return the seeds of the samples from this place on."""
        return Seeds(self.key, self.first + place * self.step, self.step)


def with_old_rules(key: int) -> int:
    """Mark the key of an epoch that pinlane 0.2 began, which seeded only the global generators."""
    return key | _OLD_RULES


def seed_of_batch(seeds: Seeds) -> Callable[[], int]:
    """What `sample_seed()` calls inside `__getitems__`, where samples cannot be told apart."""
    calls = itertools.count()

    def seed() -> int:
        if next(calls) == 1:
            warn(
                "sample_seed() is the same throughout one call of __getitems__, so its samples "
                "may get the same draws. Call it once there, and draw for all samples from one "
                "generator; or remove the dataset's __getitems__. For a StackDataset, pass seed=."
            )
        return seeds.of(0)

    return seed


def global_seeds(seed: int) -> tuple[int, int, int]:
    """Return seeds for Python, NumPy and torch. Equal ones would give them equal bits."""
    return seed ^ 0x3C6EF372, (seed ^ 0xA54FF53A) & _MASK, seed ^ 0x510E527F


def seed_globals(seed: int) -> None:
    """Seed Python's, NumPy's and torch's global generators."""
    of_python, of_numpy, of_torch = global_seeds(seed)
    random.seed(of_python)
    np.random.seed(of_numpy)
    torch.default_generator.manual_seed(of_torch)  # torch.manual_seed is ten times slower


def fingerprint() -> tuple[object, object, object]:
    """Return a value for each global generator, which changes with any draw from it."""
    of_torch = torch.default_generator.get_state().numpy().tobytes()
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False)), of_torch


def may_swap_globals() -> bool:
    """Whether this is the trainer's own thread, which cannot draw while it is inside the loader."""
    if threading.current_thread() is threading.main_thread():
        return True
    # Ray's worker processes run the user's function on another thread, and nothing on the main one.
    return str(getattr(sys.modules["__main__"], "__file__", "")).endswith("default_worker.py")


class PrivateGenerators:
    """A context inside which the global generators have states of their own."""

    def __init__(self) -> None:
        self._other_side = self._states()

    def __enter__(self) -> None:
        if not may_swap_globals():
            raise PinlaneError(
                "seed= with num_workers=0 cannot fetch on the thread "
                f"{threading.current_thread().name!r}: seeding the global generators there would "
                "change other threads' draws. Pass num_workers=1 or more, or iterate the loader on "
                "the main thread."
            )
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()

    def _states(self) -> tuple[Any, Any, torch.Tensor]:
        of_torch = torch.default_generator.get_state()
        return random.getstate(), np.random.get_state(legacy=False), of_torch

    def _swap(self) -> None:
        of_python, of_numpy, of_torch = self._other_side
        self._other_side = self._states()
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.default_generator.set_state(of_torch)
