"""Whether threads share what a name refers to, given what the dataset's code does with it."""

import collections
import enum
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from pinlane.loader.contents import generators
from pinlane.loader.contents.per_thread import buffers, kinds
from pinlane.loader.contents.per_thread.acts import Act
from pinlane.loader.contents.per_thread.usage import Uses
from pinlane.loader.contents.walk import walk

REBINDS = Act.STORE | Act.FILL | Act.COUNT
SCRATCH = Act.STORE | Act.EDIT | Act.ITEM | Act.WRITE
"""Acts whose effect a later line of the same fetch may rely on."""
CHANGES = REBINDS | SCRATCH | Act.OWN_ITEM | Act.REMEMBER
READS = Act.READ | Act.LOOKUP | Act.ASK
_LOOKS = Act.PEEK | Act.LOOKUP | Act.ASK


class Verdict(enum.Enum):
    """What each thread gets."""

    COPY = "a copy, as far as the value's kind and size call for one"
    SHARE = "the same object, and the same name"
    WATCH = "the same, for as long as nothing with a position turns up in it"
    CACHE = "a `SplitCache` in front of the same dict"


def verdict(uses: Uses, value: Any, lengths: Collection[int], shares_fills: bool) -> Verdict:
    """`lengths` are the datasets'. With `shares_fills`, what is made on first use is shared."""
    free = uses.free & ~Act.WHILE_FILLING
    locked = uses.locked & ~Act.WHILE_FILLING
    both = free | locked
    if locked and free in Act.PEEK:
        # A generator must be the thread's own if it is to follow the seed.
        draws = any(not find.is_static for find in walk(value, generators.is_generator))
        return Verdict.COPY if draws else Verdict.SHARE
    is_number = issubclass(type(value), numbers.Number)
    is_data = is_number or issubclass(type(value), kinds.CONTAINERS + buffers.KINDS)
    if Act.COUNT in both and free in Act.COUNT | Act.PEEK and is_data:
        return Verdict.SHARE
    if is_number and Act.COUNT in locked and not free & CHANGES and Act.STORE not in locked:
        return Verdict.SHARE
    if shares_fills and both & CHANGES == Act.FILL:
        return Verdict.WATCH
    if issubclass(type(value), dict):
        fills = Act.REMEMBER | Act.OWN_ITEM
        if both & fills and both in fills | _LOOKS and type(value) is dict and _is_data(value):
            return Verdict.CACHE
        if locked & CHANGES and not locked & Act.WRITE and free in _LOOKS and _is_data(value):
            return Verdict.WATCH
    elif is_data and is_table(value, lengths) and _is_data(value):
        by_row = Act.OWN_ITEM | Act.ITEM | Act.REMEMBER
        if both & by_row and both & CHANGES in by_row:
            return Verdict.SHARE
    return Verdict.COPY


def is_table(value: Any, lengths: Collection[int]) -> bool:
    """Whether this is an array or a list with an item for each sample."""
    if issubclass(type(value), np.ndarray | torch.Tensor):
        return bool(value.ndim) and len(value) in lengths
    return type(value) in (*kinds.CONTAINERS, bytearray) and len(value) in lengths


def _is_data(value: Any) -> bool:
    return kinds.data_bytes(value) is not None


class SplitCache(collections.ChainMap[Any, Any]):
    """One thread's view of a dict that fetches fill. Data is shared; an open file is not."""

    def __setitem__(self, key: Any, value: Any) -> None:
        own, shared = self.maps
        if kinds.data_bytes(value, is_passive=lambda record: False) is None:
            own[key] = value
        else:
            shared[key] = value
            own.pop(key, None)

    def __getitem__(self, key: Any) -> Any:
        own, shared = self.maps
        return own[key] if key in own else shared[key]

    def __len__(self) -> int:
        return sum(map(len, self.maps))
