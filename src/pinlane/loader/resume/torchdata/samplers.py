"""The sampler's position, from what torchdata has saved of it."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import data

from pinlane.loader.options import Options
from pinlane.loader.resume.torchdata.layout import SavedEpoch, damaged, refuse
from pinlane.loader.sampling import torchdata_shuffle
from pinlane.loader.sampling.order import NO_CHECKSUM, SamplerPosition
from pinlane.loader.sampling.parts import sampler_chain
from pinlane.loader.stateful import is_stateful
from pinlane.system.warn import warn

_FIXED_ORDERS = (data.SequentialSampler, data.DistributedSampler, list, tuple, range)
_DRAWN_ORDERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def sampler_position(saved: SavedEpoch, options: Options) -> SamplerPosition:
    """Return where the sampler stands inside the saved epoch."""
    own, sampler = _sampler_states(saved, options)
    name = type(sampler).__name__
    taken = _check_size(saved, options)
    position = saved.main["_sampler_iter_yielded"] + saved.since
    size = getattr(options.batch_sampler, "batch_size", None) or 1
    samples = taken + saved.since * size
    if _is_torchdatas_shuffle(own, sampler):
        state = _shuffle_state(own, samples)
        return SamplerPosition(position, state={"iterator": state}, samples=samples)
    if isinstance(sampler, data.DistributedSampler) and own.get("sampler", {}).keys() == {
        "yielded"
    }:
        own = {}  # StatefulDistributedSampler only counts, and may still count the last epoch
    if not own:
        _check_repeatable(sampler, position)
        return SamplerPosition(position, NO_CHECKSUM)
    checksum = 0
    if own.keys() == {"iterator"} and (_batcher(saved) or {}).keys() == {"samples_yielded"}:
        _check_repeatable(sampler, position)  # torchdata's BatchSampler, which only counts too
        checksum = NO_CHECKSUM
    if "sampler" in own and not is_stateful(sampler):
        refuse(f"it holds a sampler's state, and {name} cannot load one")
    is_plain = isinstance(sampler, _FIXED_ORDERS) or inspect.isgeneratorfunction(sampler.__iter__)
    if "iterator" in own and is_plain:
        refuse(f"it holds the state of a sampler's iterator, and that of {name} cannot load one")
    if "iterator" in own and sampler is not options.index_sampler:
        own["inner iterator"] = own.pop("iterator")
    if sampler is not options.index_sampler and taken % size:
        own["exhausted"] = True  # by a short last batch, after which its state may say anything
    return SamplerPosition(position, checksum, own | {"batches since": saved.since}, samples)


def sampler_after_epoch(saved: SavedEpoch, options: Options) -> SamplerPosition:
    """Return where the sampler begins the epoch after one that has ended."""
    own, sampler = _sampler_states(saved, options)
    if _is_torchdatas_shuffle(own, sampler) and sampler.generator is not None:
        # Take the user's generator past that epoch, or the next would repeat the first.
        torchdata_shuffle.TorchdataShuffle(sampler, _shuffle_state(own, len(sampler)))
    if "sampler" in own and is_stateful(sampler):
        return SamplerPosition(state={"sampler": own["sampler"]})
    return SamplerPosition()


def _sampler_states(saved: SavedEpoch, options: Options) -> tuple[dict[str, Any], Any]:
    """Return the saved states of a "sampler" and its "iterator", and the sampler they are for."""
    sampler = options.index_sampler
    own = saved.main["_index_sampler_state"]
    of_iterator = saved.main["_sampler_iter_state"]
    if type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
        if _batcher(saved) is not None:
            own = of_iterator.get("sampler_state")
            of_iterator = of_iterator.get("sampler_iter_state")
        elif own is not None or of_iterator is not None:
            refuse("it is of a loader with a batch_sampler of its own, or with batch_size=None")
    parts = {"sampler": own, "iterator": of_iterator}
    return {name: part for name, part in parts.items() if part is not None}, sampler


def _batcher(saved: SavedEpoch) -> Mapping[str, Any] | None:
    """Return the state of torchdata's own BatchSampler, if the loader had one."""
    state = saved.main["_sampler_iter_state"]
    return state if isinstance(state, Mapping) and "samples_yielded" in state else None


def _check_size(saved: SavedEpoch, options: Options) -> int:
    """Return how many indices had been taken at the snapshot, if this loader would agree."""
    batches = operator.index(saved.main["_sampler_iter_yielded"])
    size = getattr(options.batch_sampler, "batch_size", None) or 1
    if (batcher := _batcher(saved)) is None:
        return batches * size
    taken = operator.index(batcher["samples_yielded"])
    length = operator.length_hint(getattr(options.batch_sampler, "sampler", None), -1)
    if taken > length >= 0:
        refuse(f"it had taken {taken} samples, and this loader's epoch has only {length}")
    is_last = -(-taken // size) == batches and length in (taken, -1)
    if taken != batches * size and not is_last:
        refuse(f"it had taken {taken} samples in {batches} batches, and batch_size is now {size}")
    return taken


def _check_repeatable(sampler: Any, position: int) -> None:
    """The state has only a count, so the sampler must give the same order by itself."""
    if not position:
        return
    inner = list(sampler_chain(sampler))[-1]
    name = type(inner).__name__
    if isinstance(inner, _DRAWN_ORDERS):
        refuse(f"it does not hold the order that {name} drew, so samples would be repeated")
    if type(inner) not in _FIXED_ORDERS and name != "StatefulDistributedSampler":
        warn(
            f"Resuming skips {position} batches of {name}. The loader checks that it repeats its "
            "order, but torchdata's state cannot prove that its data and seed are as they were."
        )


def _is_torchdatas_shuffle(own: dict[str, Any], sampler: Any) -> bool:
    state = own.get("iterator")
    is_shuffle = isinstance(state, Mapping) and state.keys() == {"yielded", "generator"}
    return is_shuffle and type(sampler) is data.RandomSampler


def _shuffle_state(own: dict[str, Any], taken: int) -> dict[str, Any]:
    state = own["iterator"]["generator"].cpu()
    try:
        torch.Generator().set_state(state)
    except RuntimeError as error:
        raise damaged(error) from error
    return {torchdata_shuffle.KEY: state.numpy().tobytes().hex(), "taken": taken}
