"""Sparse, jagged, subclassed and all other tensors, taken apart into dense ones."""

from collections.abc import Callable
from typing import Any

import torch

from pinlane.arrays import tensors
from pinlane.arrays.nests import LEAF, Reduction
from pinlane.system import torch_private

_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_COMPRESSED_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)


def open_tensor(tensor: torch.Tensor) -> Reduction:
    """Take a tensor apart for a copy in this process, which keeps gradients and attributes."""
    if tensor.requires_grad:
        flowing = _Opaque(tensor) if torch.is_grad_enabled() else None
        return _attach, (tensor.detach(), flowing, _Opaque(type(tensor)), dict(vars(tensor)))
    if tensor.layout is torch.jagged:
        return _jagged, (*_jagged_parts(tensor), _Opaque(tensor))
    if tensors.is_dense(tensor):
        return (_with_type, (tensor.detach(), torch.Tensor, vars(tensor))) if vars(tensor) else LEAF
    return parts(tensor)


def parts(tensor: torch.Tensor) -> Reduction:
    """A reduction that can be pickled, for a CPU tensor that is not dense."""
    kind = type(tensor)
    if tensor.layout is torch.jagged:
        return _jagged, _jagged_parts(tensor)
    if kind is not torch.Tensor and not tensors.is_wrapper(tensor):
        with torch_private.no_subclass_functions():
            plain = tensor.detach()
        return _with_type, (plain, kind, vars(tensor), tensor.requires_grad)
    if kind is torch.Tensor and tensor.layout is not torch.strided and not tensor.is_mkldnn:
        return _sparse, (*_sparse_parts(tensor.detach()), tuple(tensor.shape), tensor.requires_grad)
    # Quantized, strided-nested and wrapper tensors: torch's reduction ends in storages or tensors.
    reduction: Reduction = tensor.__reduce_ex__(4)
    return reduction


def open_storage(storage: Any) -> Reduction:
    """Return a reduction that rebuilds a storage, typed or not, from a tensor of bytes."""
    if isinstance(storage, torch.UntypedStorage):
        return _storage, (tensors.as_bytes(storage), None)
    return _storage, (tensors.as_bytes(torch_private.untyped(storage)), storage.dtype)


def _storage(data: torch.Tensor, dtype: torch.dtype | None) -> Any:
    storage = data.untyped_storage()
    return storage if dtype is None else torch_private.typed(storage, dtype)


def stand_in(source: torch.Tensor, copy: torch.Tensor) -> Any:
    """Give a plain copy of `source` the class and the gradient that `copy_` would have."""
    if type(source) is torch.Tensor and not source.requires_grad:
        return copy
    flows = source.requires_grad and torch.is_grad_enabled()
    kind = torch.Tensor if isinstance(source, torch.nn.Parameter) else type(source)
    return _attach(copy, _Opaque(source) if flows else None, _Opaque(kind), {})


class _Opaque:
    """Carries an object through a reduction without its being taken apart."""

    __slots__ = ("get",)

    def __init__(self, obj: Any) -> None:
        self.get: Callable[[], Any] = lambda: obj

    def __reduce__(self) -> str:
        return "opaque"


class _PinBackward(torch.autograd.Function):
    """Makes a finished copy the result of an operation on its source."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, pinned: _Opaque) -> Any:
        ctx.device = source.device
        return pinned.get()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients[0].to(ctx.device), None


def _attach(pinned: Any, source: _Opaque | None, kind: _Opaque, attributes: dict[str, Any]) -> Any:
    if source is not None:
        pinned = _PinBackward.apply(source.get(), _Opaque(pinned))  # type: ignore[no-untyped-call]
    elif type(pinned) is not kind.get():
        pinned = _with_type(pinned, kind.get(), {})
    # As with torch, the result of an operation on a Parameter is a plain tensor.
    if type(pinned) is not kind.get() and not issubclass(kind.get(), torch.nn.Parameter):
        pinned = pinned.as_subclass(kind.get())
    for name, value in attributes.items():
        vars(pinned).setdefault(name, value)
    return pinned


def _with_type(
    plain: Any, kind: Any, attributes: dict[str, Any], requires_grad: bool = False
) -> Any:
    tensor = torch_private.make_subclass(kind, plain, requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _sparse_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.layout in _COMPRESSED_ROWS:
        return tensor.layout, (tensor.crow_indices(), tensor.col_indices(), tensor.values()), None
    if tensor.layout in _COMPRESSED_COLUMNS:
        return tensor.layout, (tensor.ccol_indices(), tensor.row_indices(), tensor.values()), None
    arrays = (torch_private.coo_indices(tensor), torch_private.coo_values(tensor))
    return tensor.layout, arrays, tensor.is_coalesced()


def _sparse(layout: Any, arrays: Any, coalesced: bool | None, shape: Any, grad: bool) -> Any:
    options = {"size": shape, "device": arrays[0].device, "check_invariants": False}
    if layout is torch.sparse_coo:
        tensor = torch.sparse_coo_tensor(*arrays, is_coalesced=coalesced, **options)
    else:
        tensor = torch.sparse_compressed_tensor(*arrays, layout=layout, **options)
    return tensor.requires_grad_(grad)


def _jagged_parts(tensor: Any) -> tuple[Any, ...]:
    axis = next(axis for axis, size in enumerate(tensor.shape) if not isinstance(size, int))
    details = (axis, torch_private.jagged_min(tensor), torch_private.jagged_max(tensor))
    return tensor.values().detach(), tensor.offsets(), tensor.lengths(), details


def _jagged(
    values: Any, offsets: Any, lengths: Any, details: Any, like: _Opaque | None = None
) -> Any:
    if like is not None:
        # torch names a jagged size after the tensor that defines it; keep the name, so that the
        # copy's shape equals the original's.
        size = like.get().shape[details[0]]
        torch_private.jagged_sizes[offsets if lengths is None else lengths] = size
    return torch_private.jagged_view(values, offsets, lengths, *details)
