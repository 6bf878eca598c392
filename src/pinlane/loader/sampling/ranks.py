"""Whether the ranks of a job each take a part of one order, or each need an order of their own."""

import copy
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from pinlane.loader.contents.walk import Find, attributes, walk
from pinlane.loader.sampling.parts import sampler_chain
from pinlane.system.weak_map import WeakIdentityMap

_UNSHARDED = tuple(
    kind.__iter__
    for kind in (
        *(data.BatchSampler, data.SequentialSampler, data.RandomSampler),
        *(data.SubsetRandomSampler, data.WeightedRandomSampler, list, tuple, range),
    )
)
_PAIRS = (("num_replicas", "rank"), ("num_processes", "process_index"), ("world_size", "rank"))
_DEPTH = 5
_answers = WeakIdentityMap[bool]()


class _AskedForRank(BaseException):
    """Ends a trial run of a sampler. Its own `except Exception` does not catch this."""


def is_torchs_unsharded(sampler: Any) -> bool:
    """Whether this is made only of those samplers of torch's that know nothing of ranks."""
    return all(getattr(type(p), "__iter__", None) in _UNSHARDED for p in sampler_chain(sampler))


def shards(sampler: Any, dataset: Any, size: int, rank: int) -> bool:
    """Whether the sampler takes this rank's part of an order that all ranks must agree on.

    To do that it has to know the rank. So it counts as sharding if it holds the rank and the world
    size, or asks for the rank while a copy of it gives its first batch. That copy draws from the
    global generators. The ranks cannot compare their batches: not all need run the loader.
    """
    if is_torchs_unsharded(sampler):
        return False
    for part in sampler_chain(sampler):
        if any(all(hasattr(part, name) for name in pair) for pair in _PAIRS):
            return True

    def find_out() -> bool:
        return {size, rank} <= _integers_in(sampler, dataset) or _asks_for_rank(sampler, dataset)

    try:
        return _answers.get_or_add(sampler, find_out)
    except TypeError:  # it takes no weak reference
        return find_out()


def _integers_in(sampler: Any, dataset: Any) -> set[int]:
    """The integers in its attributes and settings, and in the variables that its code uses."""

    def enter(find: Find) -> bool:
        return find.value is not dataset and sum(1 for _ in find.chain()) <= _DEPTH

    found: list[tuple[Any, Any]] = []
    for find in walk(sampler, lambda value: type(value) not in (list, tuple), enter=enter):
        value = find.value
        if type(value) is types.FunctionType:
            found += [(name, value.__globals__.get(name)) for name in value.__code__.co_names]
            cells = (cell for cell in value.__closure__ or () if cell != types.CellType())
            found += [("", cell.cell_contents) for cell in cells]
        elif type(value) is dict:
            found += [pair for pair in value.items() if type(pair[0]) is str][:64]
        elif value is not dataset:
            found += attributes(value).items()
    steps = {n for _, v in found if type(v) is range and v.step > 1 for n in (v.start, v.step)}
    return steps | {value for name, value in found if type(value) is int and name != "epoch"}


def _asks_for_rank(sampler: Any, dataset: Any) -> bool:
    """True as well where there is no way to tell, since a common order then loses no sample."""

    def on_call(frame: types.FrameType, event: str, argument: Any) -> None:
        if event != "call":
            return
        name = frame.f_code.co_name
        if frame.f_code is type(os.environ).__getitem__.__code__:
            name = str(frame.f_locals["key"]).lower()
        # Any other call into the package may be a collective, which only this rank would make.
        is_distributed = str(frame.f_globals.get("__name__")).startswith("torch.distributed")
        asks_nothing = name in ("is_available", "is_initialized", "WORLD", "default_pg")
        if name.endswith(("rank", "procid")) or (is_distributed and not asks_nothing):
            raise _AskedForRank

    if sys.getprofile() is not None or any(isinstance(p, Iterator) for p in sampler_chain(sampler)):
        return True
    try:
        trial = copy.deepcopy(sampler, {id(dataset): dataset})
        sys.setprofile(on_call)
        next(iter(trial), None)
    except (_AskedForRank, Exception):
        return True
    finally:
        sys.setprofile(None)
    return False
