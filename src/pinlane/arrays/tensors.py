"""Dense CPU tensors as leaves. With tensor_parts.py, the torch adapter."""

import math
from typing import Any

import numpy as np
import torch

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays.layout import Extent, Form
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.memory import foreign
from pinlane.memory.lease import Bytes
from pinlane.system import torch_private
from pinlane.system.sizes import format_size

CONJUGATE, NEGATIVE, REQUIRES_GRAD = 1, 2, 4

_NAMES = {d: str(d)[6:] for d in vars(torch).values() if isinstance(d, torch.dtype)}
_SHARED = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {getattr(torch, n): np.dtype(n) for n in _SHARED}
TORCH_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in NUMPY_DTYPES.items()}
# NumPy is the fastest way to a tensor over given bytes. For bfloat16 and the like it carries
# integers of the same width.
_CARRIERS = {
    name: (
        NUMPY_DTYPES[dtype] if name in _SHARED else np.dtype(f"i{dtype.itemsize}"),
        None if name in _SHARED else dtype,
    )
    for dtype, name in _NAMES.items()
}


def is_dense(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def extent(tensor: torch.Tensor) -> Extent:
    shape, strides, itemsize = tuple(tensor.shape), tensor.stride(), tensor.itemsize
    start, nbytes = tensor.data_ptr(), tensor.nbytes
    if not nbytes:
        start = tensor.untyped_storage().data_ptr()
    elif not start:  # a zero tensor has no memory
        return extent(tensor.clone())
    elif not tensor.is_contiguous():
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        nbytes = (last + 1) * itemsize
    flags = tensor.is_conj() * CONJUGATE | tensor.is_neg() * NEGATIVE
    form = Form(_NAMES[tensor.dtype], shape, strides, flags | tensor.requires_grad * REQUIRES_GRAD)
    return Extent(start, nbytes, start, itemsize, form, tensor)


def view(buffer: Bytes, offset: int, form: Form) -> torch.Tensor:
    """A tensor whose storage covers its own bytes of `buffer` and no others."""
    name, shape, strides, flags = form
    carrier, dtype = _CARRIERS[name]
    if 0 in shape:
        return view_of_storage(storage(buffer[offset : offset + carrier.itemsize]), 0, form)
    width = carrier.itemsize
    tensor = torch.from_numpy(
        np.ndarray(shape, carrier, buffer, offset, [s * width for s in strides])
    )
    if dtype is not None:
        tensor = tensor.view(dtype)
    return _flagged(tensor, flags) if flags else tensor


def as_numpy_arguments(form: Form) -> tuple[Any, ...] | None:
    """Shape, dtype and strides, if `torch.from_numpy` alone can make the tensor from them."""
    name, shape, strides, flags = form
    if type(name) is not str or flags or 0 in shape or _CARRIERS[name][1] is not None:
        return None
    carrier = _CARRIERS[name][0]
    return shape, carrier, tuple([stride * carrier.itemsize for stride in strides])


def contiguous(buffer: Bytes, offset: int, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    """`view` for the common case."""
    carrier, other = _CARRIERS[_NAMES[dtype]]
    if 0 in shape:
        return view(buffer, offset, contiguous_form(shape, dtype))
    tensor = torch.from_numpy(np.ndarray(shape, carrier, buffer, offset))
    return tensor if other is None else tensor.view(other)


def contiguous_form(shape: tuple[int, ...], dtype: torch.dtype) -> Form:
    sizes = [size or 1 for size in shape]
    strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    return Form(_NAMES[dtype], shape, strides, 0)


def storage(buffer: Bytes) -> torch.UntypedStorage:
    return torch.from_numpy(buffer).untyped_storage()


def view_of_storage(source: torch.UntypedStorage, offset: int, form: Form) -> torch.Tensor:
    name, shape, strides, flags = form
    dtype = getattr(torch, name)
    tensor = torch.empty(0, dtype=dtype, device=source.device)
    return _flagged(tensor.set_(source, offset // dtype.itemsize, shape, strides), flags)


def _flagged(tensor: torch.Tensor, flags: int) -> torch.Tensor:
    if flags & CONJUGATE:
        torch_private.set_conj(tensor, True)
    if flags & NEGATIVE:
        torch_private.set_neg(tensor, True)
    return tensor.requires_grad_() if flags & REQUIRES_GRAD else tensor


def from_torch_pool(hooks: AcceleratorHooks, nbytes: int) -> torch.UntypedStorage:
    """Pinned bytes whose copies torch tracks, as long as views are made of this very storage."""

    def allocate() -> torch.UntypedStorage:
        try:
            with hooks.around_torch_pool():
                block = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            return block.untyped_storage()
        except RuntimeError as error:
            raise OutOfPinnedMemoryError(
                f"torch could not pin {format_size(nbytes)} for {hooks.name}: {error}"
            ) from error

    return foreign.adopt(nbytes, allocate)


def as_bytes(source: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=source.device).set_(source)
