"""`x[...]` and `x[...] = y`, spelt as the aten operators that torch's own indexing calls.

torch's Python indexing first makes the tensor's device current, which a build without that back
end cannot do. The operators themselves need no such step.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten


def getitem(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`, through aten operators that need no device."""
    view, indices = _apply_basic(tensor, index)
    if indices:
        return aten.index.Tensor(view, indices)  # type: ignore[no-any-return]
    return aten.alias.default(view) if view is tensor else view


def setitem(tensor: Tensor, index: Any, value: Any) -> None:
    """`tensor[index] = value`, through aten operators that need no device."""
    view, indices = _apply_basic(tensor, index)
    if not isinstance(value, Tensor):
        value = torch.scalar_tensor(value, dtype=tensor.dtype, device=tensor.device)
    while value.ndim and statically_known_true(value.shape[0] == 1):
        value = value.select(0, 0)  # leading ones may outnumber the dimensions of the target
    if indices:
        aten.index_put_.default(view, indices, value)
    else:
        aten.copy_.default(view, value)


def _apply_basic(tensor: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
    """The view that integers, slices and None select, and the tensor indices left to apply."""
    items = [_normalise(item, tensor.device) for item in _as_tuple(index)]
    consumed = sum(map(_dimensions, items))
    if consumed > tensor.ndim:
        raise IndexError(f"too many indices for tensor of dimension {tensor.ndim}")
    view = tensor
    dim = 0
    indices: list[Tensor | None] = []
    covered = 0  # dimensions of `view` that `indices` accounts for
    for item in items:
        if item is Ellipsis:
            dim += tensor.ndim - consumed
        elif item is None:
            view = view.unsqueeze(dim)
            dim = dim + 1
        elif isinstance(item, slice):
            if any(bound is not None for bound in (item.start, item.stop, item.step)):
                step = 1 if item.step is None else _integer(item.step)
                if step <= 0:
                    raise ValueError("step must be greater than zero")
                view = aten.slice.Tensor(view, dim, _integer(item.start), _integer(item.stop), step)
            dim += 1
        elif isinstance(item, Tensor):
            if item.ndim == 0:  # a lone truth value keeps or drops a new dimension
                view = view.unsqueeze(dim)
                item = item.unsqueeze(0)
            indices += [*[None] * (dim - covered), item]
            covered = dim = dim + _dimensions(item)
        else:
            view = view.select(dim, item)
    return view, indices


def _as_tuple(index: Any) -> tuple[Any, ...]:
    if isinstance(index, tuple):
        return index
    # torch reads a short list that holds more than numbers as a tuple: x[[rows, columns]].
    nested = (Sequence, Tensor, np.ndarray, slice, type(None), type(Ellipsis))
    if isinstance(index, list) and len(index) < 32 and any(isinstance(i, nested) for i in index):
        return tuple(index)
    return (index,)


def _normalise(item: Any, device: torch.device) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, bool | Sequence | np.ndarray):
        item = torch.tensor(item, device="cpu")
        if not item.numel() and item.is_floating_point():  # an empty list has no type of its own
            item = item.long()
        return item.to(device) if item.ndim else _normalise(item, device)
    if isinstance(item, Tensor) and (item.ndim or _is_mask(item)):
        return item
    return _integer(item)


def _integer(item: Any) -> Any:
    if item is None or isinstance(item, torch.SymInt):
        return item
    if isinstance(item, Tensor) and not (item.is_floating_point() or item.is_complex()):
        return aten.item.default(item)
    return operator.index(item)


def _is_mask(item: Tensor) -> bool:
    return item.dtype in (torch.bool, torch.uint8)


def _dimensions(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, Tensor) and _is_mask(item) else 1
