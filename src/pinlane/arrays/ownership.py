"""Which parts of a nest the rest of the program can still reach.

Replacing any other part by a copy cannot be observed. Reference counts tell the two apart, as in
the garbage collector: an object is private if all references to it come from private objects. The
search stops at the others, so it never goes through a dataset that a sample refers to.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from pinlane.arrays import borrowed, leaves, tensors
from pinlane.arrays.nests import ATOMS, Nest
from pinlane.system import torch_private
from pinlane.system.references import references_outside

# Any other lender, such as a mapped file, may lead to memory that others see.
_OWNERS = (np.ndarray, torch.Tensor, memoryview, bytearray)


class Ownership(NamedTuple):
    """The objects that a search met, by id."""

    private: dict[int, Any]
    held: dict[int, Any]
    """Objects that something outside the nest refers to, and arrays whose memory it refers to."""
    held_storages: set[torch.UntypedStorage]
    """The storages of the held tensors."""


def find_ownership(box: list[Any], assume_private: Collection[int] = ()) -> Ownership:
    """Sort out the nest in `box`, to which the caller must hold no other reference."""
    found: dict[int, Any] = {}
    references = Counter[int]()
    private: dict[int, Any] = {}
    opened_storages: set[torch.UntypedStorage] = set()
    newest = [box]
    while newest:
        opened = {
            key: found[key]
            for key in _count_parts(newest, found, references, opened_storages)
            if key not in private
            and (key in assume_private or _extra_references(found, key) <= references[key])
        }
        private.update(opened)
        newest = list(opened.values())
    for key in _over_held_memory(found, private):
        private.pop(key, None)
    held = {key: obj for key, obj in found.items() if key not in private}
    return Ownership(private, held, {each for obj in held.values() for each in _storages(obj)})


def _count_parts(
    objects: list[Any],
    found: dict[int, Any],
    references: Counter[int],
    opened_storages: set[torch.UntypedStorage],
) -> list[int]:
    """Record what these objects refer to, and return its ids."""
    parts = gc.get_referents(*objects)
    bases = []
    for obj in objects:  # the collector does not look inside arrays and tensors
        if isinstance(obj, np.ndarray):
            parts.append(obj.base)
            if obj.dtype == object and obj.base is None:
                parts.extend(np.asarray(obj).flat)
        elif storages := _storages(obj):
            with torch_private.no_subclass_functions():
                bases.append(torch_private.view_base(obj))
            parts.extend(map(borrowed.source_of, storages - opened_storages))
            opened_storages |= storages
    parts = [part for part in parts if type(part) not in ATOMS]
    references.update(map(id, parts))
    met = {id(part): part for part in parts + bases if part is not None}
    found.update(met)
    return list(met)


def _storages(obj: Any) -> set[torch.UntypedStorage]:
    """Where a host tensor's values lie. A wrapper has none: its attributes are tensors."""
    if tensors.is_dense(obj):
        return {obj.untyped_storage()}
    if not issubclass(type(obj), torch.Tensor) or tensors.is_wrapper(obj):
        return set()
    with torch_private.no_subclass_functions():
        if not obj.is_cpu:
            return set()
        dense = [obj] if tensors.is_strided(obj) else Nest(obj.detach(), leaves.open_leaf).leaves
        return {tensor.untyped_storage() for tensor in dense}


def _extra_references(found: dict[int, Any], key: int) -> int:
    count = references_outside(found, key)
    if issubclass(type(found[key]), torch.Tensor):
        # torch holds one for all the views of a tensor. Those are counted with the storage.
        count -= torch_private.tensor_use_count(found[key]) > 1
    return count


def _over_held_memory(found: dict[int, Any], private: dict[int, Any]) -> list[int]:
    """The ids of the arrays that share their memory with something outside the nest."""
    storages = {key: _storages(obj) for key, obj in found.items()}
    tensors_met = Counter(storage for each in storages.values() for storage in each)
    arrays_over = defaultdict(list)  # by the id of what owns the memory
    held_owners = set()
    for key, obj in found.items():
        for start in [obj] if issubclass(type(obj), np.ndarray) else storages[key]:
            chain = _lenders(start)
            arrays_over[id(chain[-1])].append(key)
            is_private = key in private and all(
                not link.is_shared() and leaves.tensors_on(link) <= tensors_met[link]
                if isinstance(link, torch.UntypedStorage)
                else type(link) is bytes or (id(link) in private and isinstance(link, _OWNERS))
                for link in chain
            )
            if not is_private:
                held_owners.add(id(chain[-1]))
    return [key for owner in held_owners for key in arrays_over[owner]]


def _lenders(link: Any) -> list[Any]:
    """An array or a storage, and then each object that lent the one before it its memory."""
    chain = []
    while link is not None:
        chain.append(link)
        if isinstance(link, np.ndarray):
            link = link.base
        elif isinstance(link, memoryview):
            link = borrowed.UNKNOWN if link.obj is None else link.obj
        elif isinstance(link, torch.UntypedStorage):
            link = borrowed.source_of(link)
        else:
            link = next(iter(_storages(link)), None)
    return chain
