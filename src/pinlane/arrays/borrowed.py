"""Finding the array or buffer whose memory a tensor borrows.

`torch.from_numpy(a)` and `torch.frombuffer(a)` keep `a` alive, but nothing in Python leads back to
it. So it is read from the C++ storage, whose layout is first tried on tensors with a known source.
Where that trial fails, as with another C++ library than Linux's, every source is `UNKNOWN`.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import torch

from pinlane.system import torch_private

UNKNOWN = object()
"""The source of memory that some library lent, for example through DLPack or a mapped file."""


class _StorageImpl(ctypes.Structure):
    """The start of `c10::StorageImpl`."""

    _fields_ = [
        (name, ctypes.c_size_t) for name in ("vtable", "counts", "data", "deleter", "context")
    ]


class _DeleterContext(ctypes.Structure):
    """`c10::InefficientStdFunctionContext`: the address, and a closure that holds the source."""

    _fields_ = [
        (name, ctypes.c_size_t) for name in ("data", "source", "unused", "manager", "invoker")
    ]


def source_of(storage: torch.UntypedStorage) -> Any:
    """Return the object that lent a storage its memory, None if torch allocated it, or UNKNOWN."""
    if storage.resizable():
        return None
    fields = _fields(storage)
    # `tensor.numpy()` fixes a storage's size too, but torch's own memory is its own context.
    # C++ libraries differ in the order of these two fields.
    if fields.data in (fields.deleter, fields.context):
        return None
    if closures := _known_closures().get(fields.deleter):
        context = _DeleterContext.from_address(fields.context)
        if (context.manager, context.invoker) in closures:
            return ctypes.cast(context.source, ctypes.py_object).value
    return UNKNOWN


def _fields(storage: torch.UntypedStorage) -> _StorageImpl:
    return _StorageImpl.from_address(torch_private.storage_handle(storage))


@cache
def _known_closures() -> dict[int, set[tuple[int, int]]]:
    """By deleter, the code of the closures that were seen to hold their tensor's source."""
    sources: list[Any] = [np.zeros(1, np.float32), bytearray(4)]
    made = [torch.from_numpy(sources[0]), torch.frombuffer(sources[1], dtype=torch.float32)]
    if any(type(tensor) is not torch.Tensor for tensor in made):  # a mode replaced them
        return {}
    first, second = fields = [_fields(tensor.untyped_storage()) for tensor in made]
    # No pointer is followed unless the fields around it are as expected.
    if first.deleter != second.deleter or [f.data for f in fields] != [t.data_ptr() for t in made]:
        return {}
    contexts = [_DeleterContext.from_address(field.context) for field in fields]
    if [(c.data, c.source) for c in contexts] != [
        (field.data, id(source)) for field, source in zip(fields, sources, strict=True)
    ]:
        return {}
    return {first.deleter: {(context.manager, context.invoker) for context in contexts}}
