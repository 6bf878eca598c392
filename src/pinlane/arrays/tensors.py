"""Inspecting, copying and viewing dense CPU tensors. tensor_parts.py handles all others."""

import ctypes
from typing import Any

import numpy as np
import torch

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays.layout import Extent, Form
from pinlane.errors import OutOfPinnedMemoryError
from pinlane.memory import foreign
from pinlane.memory.lease import Bytes
from pinlane.system import torch_private
from pinlane.system.sizes import KIB, format_size

CONJUGATE = 1
NEGATIVE = 2
REQUIRES_GRAD = 4

_MEMMOVE_BYTES = 32 * KIB  # for less, calling memmove from Python costs more than it saves
_CPU = torch.device("cpu")
_is_tracing: Any = torch.jit.is_tracing  # type: ignore[attr-defined]
_SHARED = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {getattr(torch, n): np.dtype(n) for n in _SHARED}
TORCH_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in NUMPY_DTYPES.items()}
TYPESTRS = {dtype: numpy_dtype.str for dtype, numpy_dtype in NUMPY_DTYPES.items()}
from_numpy = torch.from_numpy
# NumPy is the fastest way to a tensor over given bytes. For bfloat16 and the like it carries
# integers of the same width.
_CARRIERS = {
    dtype: np.dtype(f"i{dtype.itemsize}")
    for dtype in list(vars(torch).values())
    if type(dtype) is torch.dtype and dtype not in NUMPY_DTYPES
} | NUMPY_DTYPES


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that keeps its data in other tensors."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether its values are items in a storage, on any device and of any class."""
    return tensor.layout is torch.strided and not (
        tensor.is_nested or tensor.is_quantized or is_wrapper(tensor)
    )


def is_dense(tensor: Any) -> bool:
    """Whether it is strided, on the host, and of no subclass. Only such a tensor is a leaf."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def is_plain(obj: Any) -> bool:
    """Whether it is a host tensor of no subclass that is nothing but contiguous bytes."""
    return type(obj) is torch.Tensor and obj.is_cpu and is_only_bytes(obj)


def is_only_bytes(tensor: torch.Tensor) -> bool:
    """Whether a tensor of no subclass, on any device, is nothing but contiguous bytes.

    So it has no gradient, lazy sign or attributes, and no mode would make it fake.
    """
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg() or tensor.__dict__)
        and not torch_private.dispatch_depth()
        and tensor.data_ptr() != 0
    )


def copy_plain(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Fill a new contiguous tensor from a plain one, and give it the very same strides.

    `copy_` wins by using all of torch's threads. With one, as in a worker, memmove is faster.
    """
    if target.stride() != source.stride():  # those of axes of size 1 are arbitrary
        target.as_strided_(source.shape, source.stride())
    if source.nbytes < _MEMMOVE_BYTES or torch.get_num_threads() > 1 or _is_tracing():
        return target.copy_(source)
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    return target


def is_compact(tensor: torch.Tensor) -> bool:
    """Whether the bytes that a strided tensor spans are just its values, in any order."""
    return not (tensor.is_conj() or tensor.is_neg()) and (
        tensor.is_contiguous() or extent(tensor, 0).is_gapless
    )


def assign(target: torch.Tensor, source: torch.Tensor) -> None:
    """`copy_` without a gradient, so that `target` may be a Parameter."""
    with torch.no_grad():
        target.copy_(source)


def extent(tensor: torch.Tensor, start: int | None = None) -> Extent:
    """Where a strided tensor lies. `start` replaces its address, which a device may not have."""
    shape = tuple(tensor.shape)
    strides = tensor.stride()
    itemsize = tensor.itemsize
    nbytes = tensor.nbytes
    if start is None:
        start = tensor.data_ptr() if nbytes else tensor.untyped_storage().data_ptr()
        if nbytes and not start:  # a zero tensor has no memory
            return extent(tensor.clone())
    if nbytes and not tensor.is_contiguous():
        last = sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])
        nbytes = (last + 1) * itemsize
    flags = tensor.is_conj() * CONJUGATE | tensor.is_neg() * NEGATIVE
    form = Form(True, tensor.dtype, shape, strides, flags | tensor.requires_grad * REQUIRES_GRAD)
    return Extent(start, nbytes, start, itemsize, form, tensor)


def view(buffer: Bytes, offset: int, form: Form) -> torch.Tensor:
    """A tensor whose storage covers its own bytes of `buffer` and no others."""
    _, dtype, shape, strides, flags = form
    width = dtype.itemsize
    if 0 in shape:
        return view_of_storage(storage(buffer[offset : offset + width]), 0, form)
    tensor = torch.from_numpy(
        np.ndarray(shape, _CARRIERS[dtype], buffer, offset, [s * width for s in strides])
    )
    if dtype not in NUMPY_DTYPES:
        tensor = tensor.view(dtype)
    return _flagged(tensor, flags) if flags else tensor


def as_numpy_arguments(form: Form) -> tuple[Any, ...] | None:
    """Shape, dtype and strides, if `torch.from_numpy` alone can make the tensor from them."""
    is_tensor, dtype, shape, strides, flags = form
    if not is_tensor or flags or 0 in shape or dtype not in NUMPY_DTYPES:
        return None
    return shape, NUMPY_DTYPES[dtype], tuple([stride * dtype.itemsize for stride in strides])


def contiguous(buffer: Bytes, offset: int, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    """Return a contiguous tensor over the bytes of `buffer` at `offset`."""
    if 0 in shape:
        return view(buffer, offset, contiguous_form(shape, dtype))
    tensor = torch.from_numpy(np.ndarray(shape, _CARRIERS[dtype], buffer, offset))
    return tensor if dtype in NUMPY_DTYPES else tensor.view(dtype)


def contiguous_form(shape: tuple[int, ...], dtype: torch.dtype) -> Form:
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return Form(True, dtype, shape, tuple(strides[::-1]))


def storage(buffer: Bytes) -> torch.UntypedStorage:
    """A storage over these very bytes, which keeps them alive."""
    return torch.from_numpy(buffer).untyped_storage()


def view_of_storage(source: torch.UntypedStorage, offset: int, form: Form) -> torch.Tensor:
    """A tensor in `source`, on any device. `offset` is in bytes."""
    _, dtype, shape, strides, flags = form
    tensor = torch.empty(0, dtype=dtype, device=source.device)
    return _flagged(tensor.set_(source, offset // dtype.itemsize, shape, strides), flags)


def _flagged(tensor: torch.Tensor, flags: int) -> torch.Tensor:
    if flags & CONJUGATE:
        torch_private.set_conj(tensor, True)
    if flags & NEGATIVE:
        torch_private.set_neg(tensor, True)
    return tensor.requires_grad_() if flags & REQUIRES_GRAD else tensor


def from_torch_pool(hooks: AcceleratorHooks, nbytes: int) -> torch.UntypedStorage:
    """Allocate in torch's pinned pool. torch tracks the copies of this very storage's views."""
    return empty_in_torch_pool(hooks, (nbytes,), torch.uint8, nbytes).untyped_storage()


def empty_in_torch_pool(
    hooks: AcceleratorHooks, shape: tuple[int, ...], dtype: torch.dtype, nbytes: int
) -> torch.Tensor:
    """A tensor of torch's own pinned pool, counted against the limit. `nbytes` is its size."""
    made: list[torch.Tensor] = []

    def allocate() -> torch.UntypedStorage:
        try:
            with hooks.around_torch_pool():
                made.append(
                    torch_private.unpatched_empty(shape, dtype=dtype, device=_CPU, pin_memory=True)
                )
            return made[-1].untyped_storage()
        except RuntimeError as error:
            raise OutOfPinnedMemoryError(
                f"torch could not pin {format_size(nbytes)} for {hooks.name}: {error}"
            ) from error

    foreign.adopt(nbytes, allocate)
    return made.pop()


def without_wide_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a dense tensor so that each gap between its items is only one item wide.

    The gaps stay because they decide whether `reshape` and `contiguous` copy, and which kernels
    run. A tensor whose items overlap each other is returned as it is.
    """
    old = tensor.stride()
    new = list(old)
    reach = 0  # of the axes so far, in the original
    old_end = new_end = 1
    for axis in sorted(range(tensor.ndim), key=old.__getitem__):
        if (size := tensor.shape[axis]) > 1:
            if old[axis] <= reach:
                return tensor
            new[axis] = new_end + (old[axis] != old_end)
            reach += old[axis] * (size - 1)
            old_end = old[axis] * size
            new_end = new[axis] * size
    copy = torch.empty_strided(tensor.shape, new, dtype=tensor.dtype, device=_CPU)
    return copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def as_bytes(source: torch.UntypedStorage) -> torch.Tensor:
    """A whole storage as a tensor of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=source.device).set_(source)
