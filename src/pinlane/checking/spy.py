"""Watches a loader's samples and random generators from inside its workers.

It stands in for `worker_init_fn` and `collate_fn`, since every loader calls those two there.
"""

import dis
import itertools
import os
import pickle
import random
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from pinlane.checking.fingerprints import short_hash, whole
from pinlane.loader.contents import generators
from pinlane.loader.contents.walk import Find, attributes

GLOBALS = ("random", "np.random", "torch.default_generator")
_BEFORE_A_CALL = ("PUSH_NULL", "PRECALL")  # instructions that only some Pythons have


@dataclass
class GeneratorTrace:
    """What became of one generator in one worker."""

    is_transforms: bool
    """Whether a callable object keeps it, as a transform does."""
    is_unseeded: bool | None
    """Whether its state came from the operating system. None if there is no telling."""
    states: list[str] = field(default_factory=list)
    """A hash of its state when it was first seen, and after each later batch."""

    @property
    def keeps_drawing(self) -> bool:
        """False if it is idle, or drew only once, such as for a shuffle that all workers share."""
        return len(set(self.states)) >= (2 if len(self.states) <= 2 else 3)

    @property
    def drew_once(self) -> bool:
        return len(set(self.states)) > 1 and not self.keeps_drawing


@dataclass
class WorkerTrace:
    """What one worker did in one epoch. The trainer's own process counts as worker 0."""

    epoch: int
    id: int
    samples: list[str] = field(default_factory=list)
    generators: dict[str, GeneratorTrace] = field(default_factory=dict)


class Spy:
    """Writes a `WorkerTrace` for each process into a folder, and can reseed generators."""

    def __init__(self, loader: Any, is_batched: bool, folder: str, reseeded: frozenset[str]):
        """The generators at the paths `reseeded` get a new seed when they are first seen."""
        self.epoch = 0
        self._dataset = loader.dataset
        self._collate_fn = loader.collate_fn
        self._worker_init_fn: Callable[[int], None] | None = loader.worker_init_fn
        self._is_batched = is_batched
        self._folder = Path(folder)
        self._reseeded = reseeded
        self._trace = WorkerTrace(0, 0)

    def init_worker(self, worker: int) -> None:
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)
        self._trace = WorkerTrace(self.epoch, worker)
        self._look()

    def collate(self, samples: Any) -> Any:
        is_list = self._is_batched and isinstance(samples, list)
        self._trace.samples += map(whole, samples if is_list else [samples])
        batch = self._collate_fn(samples)
        self._look()
        unfinished = self._folder / f"{os.getpid()}.new"
        unfinished.write_bytes(pickle.dumps(self._trace))
        unfinished.replace(self._folder / f"{self._trace.epoch}-{self._trace.id}.trace")
        return batch

    def traces(self) -> list[WorkerTrace]:
        """Return what the workers have written so far."""
        return [pickle.loads(file.read_bytes()) for file in sorted(self._folder.glob("*.trace"))]

    def _look(self) -> None:
        for path, generator, find in self._generators():
            if path not in self._trace.generators:
                self._trace.generators[path] = GeneratorTrace(
                    is_transforms=find is not None and _is_transform(find.holder),
                    is_unseeded=find is not None and _is_unseeded(find),
                )
                if path in self._reseeded:
                    generators.seeder(generator)(int(short_hash(path)[:8], 16))
            state = short_hash(generators.stream_mark(generator))
            self._trace.generators[path].states.append(state)

    def _generators(self) -> Iterator[tuple[str, Any, Find | None]]:
        """It looks anew each time, since a dataset may make or replace a generator late."""
        shared = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
        for path, generator in zip(GLOBALS, shared, strict=True):
            yield path, generator, None
        worker = get_worker_info()
        dataset = self._dataset if worker is None else worker.dataset
        in_collate_fn = generators.find(self._collate_fn, "collate_fn", self._is_other)
        seen = set()
        for find in (*generators.find(dataset, enter=self._is_other), *in_collate_fn):
            if id(find.value) not in seen:
                seen.add(id(find.value))
                yield find.path, find.value, find

    def _is_other(self, find: Find) -> bool:
        return find.value is not self


def _is_transform(holder: Any) -> bool:
    is_instance = type(holder).__module__ != "builtins"
    return is_instance and callable(holder) and not isinstance(holder, IterableDataset)


def _is_unseeded(find: Find) -> bool | None:
    """Only NumPy's generators remember their seed, and the system's has 128 bits."""
    generator = find.value
    if isinstance(generator, random.Random):
        # Albumentations makes one of each kind from the same seed.
        held = attributes(find.holder)
        if held.get("py_random") is not generator or "random_generator" not in held:
            return None
        generator = held["random_generator"]
    bits = getattr(generator, "bit_generator", None) or getattr(generator, "_bit_generator", None)
    sequence = getattr(bits, "seed_seq", None)
    entropy = getattr(sequence, "entropy", None)
    if bits is None or not (isinstance(entropy, int) and entropy.bit_length() in range(97, 129)):
        return False
    # A state that was assigned later is no longer that seed's. PCG's increment shows it for good.
    now = bits.state["state"]
    fresh = type(bits)(sequence).state["state"]
    if not (now["inc"] == fresh["inc"] if "inc" in now else whole(now) == whole(fresh)):
        return False
    # NumPy's manual recommends such seeds, and hashes have them too, so it takes a second sign.
    holders = [step.value for step in find.chain()][1:]
    seeds = [held["seed"] for held in map(attributes, holders) if "seed" in held]
    if seeds and all(seed is None for seed in seeds):
        return True
    return any(_leaves_seed_out(type(holder)) for holder in holders) or None


def _leaves_seed_out(kind: type) -> bool:
    """Whether a method of this class calls `default_rng()` with no argument."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    for method in (member for member in members if type(member) is types.FunctionType):
        steps = (s for s in dis.get_instructions(method) if s.opname not in _BEFORE_A_CALL)
        for name, call in itertools.pairwise(steps):
            if (name.argval, call.opname, call.arg) == ("default_rng", "CALL", 0):
                return True
    return False
