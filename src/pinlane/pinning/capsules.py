"""DLPack capsules, through ctypes. NumPy makes ours, so that any thread may call their deleters."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

VERSION = (1, 1)
CPU = (1, 0)
HOST_DEVICE_TYPES = (1, 3, 11)  # kDLCPU, kDLCUDAHost, kDLROCMHost
READ_ONLY = 1
IS_COPIED = 2

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
OPAQUE_TYPES = {"bfloat16": (4, 16), "complex32": (5, 32)} | {
    f"float8_{name}": (code, 8) for code, name in enumerate(_FLOAT8, 7)
}
"""Type code and bits of what NumPy lacks. Its arrays hold them as opaque items."""
_OPAQUE_NAMES = {pair: name for name, pair in OPAQUE_TYPES.items()}
_TYPESTRS = {
    (code, 8 * width): np.dtype(f"{kind}{width}").str
    for code, kind, widths in (
        (0, "i", (1, 2, 4, 8)),
        (1, "u", (1, 2, 4, 8)),
        (2, "f", (2, 4, 8)),
        (5, "c", (8, 16)),
        (6, "b", (1,)),
    )
    for width in widths
} | {(code, bits): f"|V{bits // 8}" for code, bits in _OPAQUE_NAMES}


class _Tensor(ctypes.Structure):
    """DLTensor of dlpack.h."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_OWNERSHIP = (("context", c_void_p), ("deleter", ctypes.PYFUNCTYPE(None, c_void_p)))


class _Legacy(ctypes.Structure):
    """DLManagedTensor of dlpack.h."""

    _fields_ = (("tensor", _Tensor), *_OWNERSHIP)


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned of dlpack.h."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        *_OWNERSHIP,
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


def _api(name: str, result: Any, *arguments: Any) -> Any:
    """A prototype of our own, since `ctypes.pythonapi`'s are shared with other libraries."""
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


_get_name = _api("PyCapsule_GetName", c_char_p)
_set_name = _api("PyCapsule_SetName", ctypes.c_int, c_char_p)
_get_pointer = _api("PyCapsule_GetPointer", c_void_p, c_char_p)
_LAYOUTS: dict[bytes, Any] = {b"dltensor": _Legacy, b"dltensor_versioned": _Versioned}
_USED = {name: b"used_" + name for name in _LAYOUTS}
for _name in _USED.values():
    _api("Py_IncRef", None)(_name)  # a capsule borrows its name, perhaps beyond our own end


def is_capsule(obj: Any) -> bool:
    return type(obj).__name__ == "PyCapsule" and b"dltensor" in (_get_name(obj) or b"")


def _open(capsule: Any) -> Any:
    if not is_capsule(capsule):
        raise BufferError(f"__dlpack__() must return a DLPack capsule; got {capsule!r}")
    if (name := _get_name(capsule)) not in _LAYOUTS:
        raise BufferError("This DLPack capsule has been consumed already. Export a new one.")
    managed = _LAYOUTS[name].from_address(_get_pointer(capsule, name))
    if type(managed) is _Versioned and managed.major != VERSION[0]:
        raise BufferError(
            f"The capsule is DLPack {managed.major}.{managed.minor}, and pinlane reads only "
            f"{VERSION[0]}.x. Export it with max_version={VERSION}."
        )
    return managed


class Imported:
    """A capsule's bytes, for NumPy to view. Until `consume`, the capsule still owns them."""

    _consumed: tuple[Any, int] | None = None

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule
        managed = _open(capsule)
        tensor = managed.tensor
        if tensor.device_type not in HOST_DEVICE_TYPES:
            raise BufferError(
                f"The data is on a device (DLPack type {tensor.device_type}), and only host "
                "memory can be pinned. Copy it to the host first."
            )
        pair = tensor.code, tensor.bits
        if pair not in _TYPESTRS or tensor.lanes != 1:
            raise BufferError(
                f"pinlane cannot carry DLPack's type code {tensor.code} with {tensor.bits} bits "
                f"and {tensor.lanes} lanes. View the data as bytes first."
            )
        self.opaque_type = _OPAQUE_NAMES.get(pair)
        strides = tensor.strides[: tensor.ndim] if tensor.strides else None
        # An empty array may have no address, which NumPy refuses.
        address = (tensor.data or id(self)) + tensor.byte_offset
        self.__array_interface__ = {
            "data": (address, bool(getattr(managed, "flags", 0) & READ_ONLY)),
            "shape": tuple(tensor.shape[: tensor.ndim]),
            "strides": tuple(s * tensor.bits // 8 for s in strides) if strides else None,
            "typestr": _TYPESTRS[pair],
            "version": 3,
        }
        if not tensor.data and 0 not in tensor.shape[: tensor.ndim]:
            raise BufferError("The capsule has a shape and no data. Export a copy of the array.")
        self.base: Any = None
        """The array that was exported, where its views can be counted."""

    def consume(self) -> None:
        managed = _open(self._capsule)
        _set_name(self._capsule, _USED[_get_name(self._capsule)])
        self._consumed = managed.deleter, ctypes.addressof(managed)

    def __del__(self) -> None:
        if self._consumed is not None and self._consumed[0]:
            self._consumed[0](self._consumed[1])


def export(array: NDArray[Any], opaque_type: str | None, *, versioned: bool, copied: bool) -> Any:
    # A view of its own, so that each export counts as one use of the storage.
    view: Any = array.view(f"u{array.itemsize}") if opaque_type else array.view()
    capsule = view.__dlpack__(max_version=VERSION if versioned else None)
    managed = _open(capsule)
    if opaque_type:
        managed.tensor.code = OPAQUE_TYPES[opaque_type][0]
    if versioned:
        managed.flags |= IS_COPIED * copied
        if managed.tensor.code > 6:  # the float8 types came with 1.1
            managed.minor = max(managed.minor, 1)
    return capsule
