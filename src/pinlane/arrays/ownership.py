"""Which parts of a nest the rest of the program can still reach.

Replacing any other part by a copy cannot be observed. Reference counts tell the two apart, as in
the garbage collector: an object is private if all references to it come from private objects. The
search stops at the others, so it never goes through a dataset that a sample refers to.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from pinlane.arrays import leaves, tensors
from pinlane.arrays.nests import ATOMS
from pinlane.system import torch_private
from pinlane.system.references import references_outside


class Ownership(NamedTuple):
    """The objects that a search met, by id."""

    private: dict[int, Any]
    held: dict[int, Any]
    """Objects that something outside the nest refers to, and arrays whose memory it refers to."""


def find_ownership(box: list[Any], assume_private: Collection[int] = ()) -> Ownership:
    """Sort out the nest in `box`, to which the caller must hold no other reference."""
    found: dict[int, Any] = {}
    references = Counter[int]()
    private: dict[int, Any] = {}
    newest = [box]
    while newest:
        opened = {
            key: found[key]
            for key in _count_parts(newest, found, references)
            if key not in private
            and (key in assume_private or _extra_references(found, key) <= references[key])
        }
        private.update(opened)
        newest = list(opened.values())
    for key in _over_held_memory(found, private):
        private.pop(key, None)
    return Ownership(private, {key: obj for key, obj in found.items() if key not in private})


def _count_parts(objects: list[Any], found: dict[int, Any], references: Counter[int]) -> list[int]:
    """Record what these objects refer to, and return its ids."""
    parts = gc.get_referents(*objects)
    bases = []
    for obj in objects:
        if isinstance(obj, np.ndarray):  # the collector does not look inside arrays
            parts.append(obj.base)
            if obj.dtype == object and obj.base is None:
                parts.extend(np.asarray(obj).flat)
        elif type(obj) is torch.Tensor and torch_private.is_view(obj):
            bases.append(torch_private.view_base(obj))
    parts = [part for part in parts if type(part) not in ATOMS]
    references.update(map(id, parts))
    met = {id(part): part for part in parts + bases}
    found.update(met)
    return list(met)


def _extra_references(found: dict[int, Any], key: int) -> int:
    count = references_outside(found, key)
    if issubclass(type(found[key]), torch.Tensor):
        # torch holds one for all the views of a tensor. Those are counted with the storage.
        count -= torch_private.tensor_use_count(found[key]) > 1
    return count


def _over_held_memory(found: dict[int, Any], private: dict[int, Any]) -> Iterator[int]:
    """The ids of the arrays that share their memory with something outside the nest."""
    by_storage = defaultdict(list)
    for key, obj in found.items():
        if type(obj) is torch.Tensor and tensors.is_dense(obj):
            by_storage[obj.untyped_storage()].append(key)
    for storage, keys in by_storage.items():
        is_elsewhere = storage.is_shared() or leaves.tensors_on(storage) > len(keys)
        if is_elsewhere or not all(key in private for key in keys):
            yield from keys
    for key, obj in found.items():
        if issubclass(type(obj), np.ndarray):
            while id(obj) in private and isinstance(obj, np.ndarray):
                obj = obj.base
            is_own_tensor = id(obj) in private and isinstance(obj, torch.Tensor)
            if not (obj is None or type(obj) is bytes or is_own_tensor):
                yield key
