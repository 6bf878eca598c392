"""The parts of a batch that torch's loader pins, each of which gets memory of its own.

torch copies a tensor each time that it meets it, so pinning takes aliases apart. Programs rely on
that when they edit `labels` in place after `labels = input_ids`.
"""

import copy
import operator
from collections import UserDict, UserList, deque
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from pickle import PickleBuffer
from typing import Any

import torch

from pinlane.arrays import leaves, tensors
from pinlane.arrays.nests import ATOMS, Nest, Reduction
from pinlane.system.ranges import Ranges

Convert = Callable[[Any], Any]

_UNCHANGED = ATOMS - {range} | {PickleBuffer}  # the last stands for a leaf that is in its slot
_COLLECTIONS = (dict, list, tuple, deque, UserDict, UserList)
_STATE_DEPTH = 8  # an object's attributes may form a cycle


def map_like_torch(
    data: Any, on_tensor: Convert, on_other: Convert, flush: Callable[[], None] | None = None
) -> Any:
    """Go through a batch as torch's pinning does, which makes every container anew.

    `on_other` gets the objects that torch does not look into. That includes any object with a
    `pin_memory` method, even if it is a container. `flush` is called before the code of a
    container's class sees the new tensors.
    """
    kind = type(data)
    if kind is torch.Tensor:
        return on_tensor(data)
    if kind in _UNCHANGED:
        return data
    if kind is dict:
        if _UNCHANGED.issuperset(map(type, data.values())):
            return data.copy()
        return {
            key: map_like_torch(value, on_tensor, on_other, flush) for key, value in data.items()
        }
    if kind is list or kind is tuple:
        if _UNCHANGED.issuperset(map(type, data)):
            return kind(data)
        return kind([map_like_torch(item, on_tensor, on_other, flush) for item in data])
    if isinstance(data, torch.Tensor):
        return on_tensor(data)
    if isinstance(data, str | bytes):
        return data
    if pins_itself(data) or not isinstance(data, Mapping | Sequence):
        return on_other(data)
    plain = dict(data.items()) if isinstance(data, Mapping) else list(data)
    plain = map_like_torch(plain, on_tensor, on_other, flush)
    if flush is not None:
        flush()
    return _container_like(data, plain)


def _container_like(original: Any, plain: Any) -> Any:
    """A container of the original's class if possible, with the contents of a dict or list."""
    kind = type(original)
    if kind is type(plain):
        return plain
    if isinstance(original, tuple):
        return kind(*plain) if hasattr(original, "_fields") else kind(plain)
    try:
        if not isinstance(original, MutableMapping | MutableSequence):
            return kind(plain)
        clone: Any = copy.copy(original)
        if isinstance(plain, dict):
            _update(clone, plain)
        else:
            for index, item in enumerate(plain):
                clone[index] = item
    except TypeError:  # as for a range
        return plain
    return clone


def _update(mapping: Any, items: dict[Any, Any]) -> None:
    try:
        mapping.update(items)
    except TypeError:
        raise
    except Exception:  # a ModelOutput of Transformers forbids it, and torch fails there
        for key, value in items.items():
            mapping[key] = value


def pins_itself(obj: Any) -> bool:
    """Whether an object that is no tensor has a `pin_memory` method for torch's loader to call."""
    return hasattr(type(obj), "pin_memory") and not isinstance(obj, torch.Tensor)


def unchanged(obj: Any) -> Any:
    return obj


class Separator:
    """Marks the tensors of one batch that need memory of their own, without copying them."""

    def __init__(self) -> None:
        self.marked: dict[int, torch.Tensor] = {}
        """The marked tensors by id. Each occurs once in the batch."""
        self.self_pinning: set[int] = set()
        """The ids of the objects whose `pin_memory()` torch would call. See `mark_inside`."""
        self._taken: Ranges | None = None

    def meet(self, obj: Any) -> Any:
        """Return what takes the place of an object that torch does not look into."""
        if pins_itself(obj):
            if id(obj) in self.self_pinning:  # torch would call its method a second time
                obj = copy.copy(obj)
            self.self_pinning.add(id(obj))
        return obj

    def mark(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return what takes this tensor's place in the batch.

        A tensor that is more than its bytes, such as one of a subclass, cannot be marked. It is
        cloned if it overlaps an earlier one of that kind, or lies in shared memory.
        """
        if tensors.is_dense(tensor) and not tensor.requires_grad:
            alias = tensor.detach()
            self.marked[id(alias)] = alias
            return alias
        if leaves.locate(tensor) is not leaves.HOST:
            return tensor
        parts = Nest(tensor, leaves.open_leaf).leaves
        # Jagged tensors must go on sharing their offsets, which define their shape.
        parts = parts[:1] if tensor.layout is torch.jagged else parts
        return tensor if all(map(self._claim, filter(tensors.is_dense, parts))) else tensor.clone()

    def mark_inside(self, reduction: Reduction) -> Reduction:
        """Mark the tensors in the reduction of an object that pins itself, as its method would."""
        create, arguments, state, items, pairs, *rest = (*reduction, None, None, None)[:6]
        arguments, state, items, pairs = self._mark_state(
            [arguments, state, items and list(items), pairs and list(pairs)], _STATE_DEPTH
        )
        items = None if items is None else iter(items)
        pairs = None if pairs is None else iter(pairs)
        return create, arguments, state, items, pairs, *rest

    def _mark_state(self, value: Any, depth: int) -> Any:
        """Mark the tensors in an object's state. A container without any stays the same object."""
        if isinstance(value, torch.Tensor):
            return self.mark(value)
        if pins_itself(value):
            self.self_pinning.add(id(value))
            return value
        if not depth or not isinstance(value, _COLLECTIONS):
            return value
        old = list(value.values() if isinstance(value, Mapping) else value)
        if ATOMS.issuperset(map(type, old)):
            return value
        new = [self._mark_state(item, depth - 1) for item in old]
        if all(map(operator.is_, new, old)):
            return value
        return _container_like(
            value, dict(zip(value, new, strict=True)) if isinstance(value, Mapping) else new
        )

    def _claim(self, part: torch.Tensor) -> bool:
        """Record the bytes of a dense tensor. Returns False if something else may use them."""
        self._taken = self._taken or Ranges()
        start, nbytes = tensors.extent(part).range
        if part.untyped_storage().is_shared() or self._taken.find(start, nbytes):
            return False
        self._taken.add(start, nbytes)
        return True
