"""NumPy arrays as leaves."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from pinlane.arrays.layout import Extent, Form
from pinlane.arrays.nests import LEAF, Reduction
from pinlane.memory.lease import Bytes, address_of
from pinlane.system.mappings import bytes_at


def is_numpys_own(dtype: np.dtype[Any]) -> bool:
    """Whether it is a numeric dtype that is built into NumPy."""
    return dtype.kind in "biufc" and dtype.type.__module__ == "numpy"


def holds_numbers(array: NDArray[Any]) -> bool:
    """Whether a device can take it. JAX's bfloat16 and float8 come from the package ml_dtypes."""
    dtype = array.dtype
    tagged = "number" in (dtype.metadata or ())
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes" or tagged


def opaque_number(name: str, itemsize: int) -> np.dtype[Any]:
    """A dtype for numbers that no loaded package has a type for."""
    return np.dtype(f"V{itemsize}", metadata={"number": name})


def dtype_name(dtype: Any) -> str:
    """A name that is the same for NumPy's dtype and for torch's."""
    metadata = getattr(dtype, "metadata", None) or {}
    return str(metadata.get("number", dtype)).removeprefix("torch.")


def holds_bytes(array: NDArray[Any]) -> bool:
    """False for arrays of Python objects or variable-width strings, whose items are pointers."""
    return not array.dtype.hasobject and array.dtype.itemsize > 0


def open_array(array: NDArray[Any]) -> Reduction | None:
    """A plain array is a leaf, and an instance of a subclass is a plain array with attributes."""
    if not holds_bytes(array):
        return None
    kind = type(array)
    if kind is np.ndarray:
        return LEAF
    # A copy of a memory map has no file.
    attributes = {} if isinstance(array, np.memmap) else getattr(array, "__dict__", {})
    return _as_subclass, (np.asarray(array), kind, attributes)


def _as_subclass(array: NDArray[Any], kind: Any, attributes: dict[str, Any]) -> NDArray[Any]:
    result: NDArray[Any] = array.view(kind)
    if attributes:
        vars(result).update(attributes)
    return result


def extent(array: NDArray[Any]) -> Extent:
    """Return where an array lies. NumPy can view bytes at any offset, so it needs no alignment."""
    origin = address_of(array)
    if array.flags.c_contiguous:
        start = origin
        end = origin + array.nbytes
    else:
        start, end = byte_bounds(array)
    form = Form(False, array.dtype, array.shape, array.strides)
    return Extent(start, end - start, origin, 1, form, array)


def storage_of(array: NDArray[Any]) -> object:
    """The object that all views of the same memory share."""
    return array if array.base is None else array.base


def view(buffer: Bytes, offset: int, form: Form) -> NDArray[Any]:
    return np.ndarray(form.shape, form.dtype, buffer, offset, form.strides)


def items(extent: Extent) -> NDArray[Any]:
    """A host array of either framework as opaque items. It does not keep its memory alive."""
    start, nbytes, origin, _, form, _ = extent
    dtype = f"V{form.dtype.itemsize}"
    return np.ndarray(form.shape, dtype, bytes_at(start, nbytes), origin - start, form.byte_strides)
