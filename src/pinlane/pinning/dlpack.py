"""`PinnedArray` and `from_dlpack`: pinned memory for any framework."""

import sys
from collections.abc import Callable, Sequence
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinlane.accelerator.current import current_accelerator
from pinlane.arrays import leaves, ndarrays
from pinlane.arrays.layout import AddressRange
from pinlane.arrays.nests import Reduction
from pinlane.pinning import capsules, placing
from pinlane.pinning.capsules import CPU, HOST_DEVICE_TYPES, Imported

read_hooks: list[Callable[[Sequence[AddressRange]], None]] = []
"""Called before host memory is read or exported, so that transfers can wait for downloads."""


class PinnedArray:
    """Pinned memory with a shape and a dtype. `from_dlpack` and `pin_memory` make one.

    Compute on it through `np.asarray`, or the `from_dlpack` of any framework.
    """

    __slots__ = ("__weakref__", "_array", "_opaque_type")
    _array: NDArray[Any]
    _opaque_type: str | None

    def __init__(self, *_: object) -> None:
        raise TypeError("Use pinlane.from_dlpack() or pinlane.pin_memory() to get a PinnedArray.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides, in bytes."""
        return self._array.strides

    @property
    def dtype(self) -> np.dtype[Any] | str:
        """A NumPy dtype, or the name of one that NumPy lacks, such as "bfloat16"."""
        return self._opaque_type or self._array.dtype

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    @property
    def readonly(self) -> bool:
        return not self._array.flags.writeable

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._array.__array_interface__

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU  # JAX and torch's CPU build refuse kDLCUDAHost

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Waits for a `to_host` that still fills the memory, unless `stream` is -1."""
        if stream not in (None, -1):
            raise ValueError(
                f"Host memory has no streams: stream must be None or -1, not {stream!r}"
            )
        if dl_device is not None and tuple(dl_device) != CPU:
            raise BufferError(
                f"A PinnedArray exports only to the host, {CPU}, not to {dl_device}. "
                "Use pinlane.to_device() to copy it to a device."
            )
        array = self._array
        versioned = max_version is not None and max_version[0] >= 1
        obstacle = _obstacle(array, versioned)
        if obstacle and copy is False:
            raise BufferError(f"Cannot export with copy=False: {obstacle}.")
        if stream is None:
            _wait_until_filled(array)
        if copied := bool(copy or obstacle):
            array = _pinned_copy(array, array.dtype.newbyteorder("="))
        return capsules.export(array, self._opaque_type, versioned=versioned, copied=copied)

    def __reduce__(self) -> Reduction:
        return _pinned, (self._array, self._opaque_type)

    def __repr__(self) -> str:
        return f"PinnedArray(shape={self.shape}, dtype={self.dtype}, readonly={self.readonly})"


def _obstacle(array: NDArray[Any], versioned: bool) -> str | None:
    """Why a consumer cannot safely be given these very bytes."""
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return "its strides are negative or not whole items, on which consumers crash"
    if not array.dtype.isnative:
        return "DLPack has no other byte order than the machine's"
    if not (versioned or array.flags.writeable):
        return "it is read-only, which a legacy capsule cannot say; pass max_version=(1, 0)"
    return None


def _wrap(array: NDArray[Any], opaque_type: str | None) -> PinnedArray:
    result = object.__new__(PinnedArray)
    result._array = array
    result._opaque_type = opaque_type
    return result


def _pinned(array: NDArray[Any], opaque_type: str | None, copy: bool | None = None) -> PinnedArray:
    hooks = current_accelerator()
    if not copy and placing.covers(hooks, *ndarrays.extent(array).range):
        return _wrap(array, opaque_type)
    if copy is False and array.size:
        raise BufferError(
            f"The data is not pinned for {hooks.name}, and copy=False forbids a pinned copy. "
            "Allow the copy, or call pinlane.pin_in_place() on the data first."
        )
    return _wrap(_pinned_copy(array, array.dtype), opaque_type)


def _pinned_copy(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return a pinned copy that is writable and in C order, whatever the source."""
    _wait_until_filled(array)
    result = np.ndarray(array.shape, dtype, placing.allocate(current_accelerator(), array.nbytes))
    result[...] = array
    return result


def _wait_until_filled(array: NDArray[Any]) -> None:
    for wait in read_hooks:
        wait([ndarrays.extent(array).range])


def from_dlpack(x: Any, *, device: object = None, copy: bool | None = None) -> PinnedArray:
    """A `PinnedArray` of any framework's array. It shares pinned memory, and copies the rest.

    Args:
        x: An object with `__dlpack__`, or a capsule.
        device: None, or the host.
        copy: True always copies, and False never does.

    Returns:
        An array that any framework's `from_dlpack` takes without a copy.

    Raises:
        BufferError: `copy=False` forbids a copy that is needed, or the dtype cannot be carried.
        TypeError: `x` does not speak DLPack.

    Example:
        >>> pinned = pinlane.from_dlpack(jax.numpy.ones(8))
    """
    if device is not None and str(device) not in ("cpu", "cpu:0") and device != CPU:
        raise BufferError(
            f"A PinnedArray lies on the host, so device must be None or 'cpu'; got {device!r}. "
            "Use pinlane.to_device() to copy to a device."
        )
    if type(x) is PinnedArray:
        return _pinned(x._array.view(), x._opaque_type, copy)
    if type(x) is np.ndarray and ndarrays.is_numpys_own(x.dtype):  # it cannot export all strides
        return _pinned(x.view(), None, copy)
    if type(x) is np.ndarray and (name := ndarrays.dtype_name(x.dtype)) in capsules.OPAQUE_TYPES:
        return _pinned(x.view(f"V{x.itemsize}"), name, copy)
    imported = _import(x, copy)
    result = _pinned(np.asarray(imported), imported.opaque_type, copy)
    imported.consume()  # last, so that a refusal leaves the user's capsule usable
    return result


def is_producer(obj: Any) -> bool:
    return hasattr(type(obj), "__dlpack__")


def as_array(x: Any) -> Any:
    """The memory of a DLPack object as a NumPy array, or as a tensor if only torch has its type."""
    if ours := type(x) is PinnedArray:
        array = x._array
        name = x._opaque_type
    else:
        imported = _import(x, None)
        array = np.asarray(imported)
        name = imported.opaque_type
    if name is None:
        return array.view()
    torch = sys.modules.get("torch")
    kind = getattr(sys.modules.get("ml_dtypes"), name, None)
    if hasattr(torch, name) and (ours or kind is None):
        return sys.modules["torch"].from_dlpack(_wrap(array, name))
    return array.view(kind or ndarrays.opaque_number(name, array.itemsize))


def _import(x: Any, copy: bool | None) -> Imported:
    if capsules.is_capsule(x):
        return Imported(x)
    if not hasattr(x, "__dlpack__"):
        raise TypeError(
            f"from_dlpack() takes an object with __dlpack__, or a capsule; got {type(x).__name__}. "
            "pinlane.pin_memory() also takes buffers and nests."
        )
    if tensor := leaves.is_tensor(x):
        if copy is False and (x.is_neg() or x.is_conj()):
            raise BufferError("This tensor is negated or conjugated lazily, so it needs a copy.")
        x = x.resolve_conj().resolve_neg()  # torch would export it without its sign
        x = x if x.requires_grad else x.detach()  # torch's own refusal says what to do
    options: dict[str, Any] = {"max_version": capsules.VERSION}
    if copy is False:
        options["copy"] = False
    if not _on_host(x):
        options["dl_device"] = CPU
    try:
        capsule = x.__dlpack__(**options)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = x.__dlpack__()
    imported = Imported(capsule)
    imported.base = x if tensor else None
    return imported


def _on_host(x: Any) -> bool:
    return not hasattr(x, "__dlpack_device__") or x.__dlpack_device__()[0] in HOST_DEVICE_TYPES


class UnpinnableError(ValueError):
    """An object has array data that pinlane cannot reach."""


def whole(obj: Any) -> Any:
    """Treat `bytes` that are given alone as a buffer. Inside a nest they are a plain value."""
    return memoryview(obj) if type(obj) is bytes else obj


def open_any(obj: Any) -> Reduction | None:
    """`leaves.open_leaf`, and also DLPack and buffer objects, which become `PinnedArray`s."""
    if (reduction := leaves.open_leaf(obj)) or isinstance(obj, _LEFT_ALONE):
        return reduction
    try:
        if capsules.is_capsule(obj) or is_producer(obj):
            if not _on_host(obj):
                raise BufferError("only host memory can be pinned. Copy it to the host first.")
            imported = _import(obj, None)
            return _wrap, (np.asarray(imported), imported.opaque_type)
        array = _buffer(obj.buf if isinstance(obj, SharedMemory) else obj)
        return None if array is None else (_wrap, (array, None))
    except (BufferError, TypeError, ValueError) as error:
        raise UnpinnableError(f"Cannot pin this {type(obj).__name__}: {error}") from error


_LEFT_ALONE = (bytes, str, np.generic, np.ndarray, PinnedArray)


def _buffer(obj: Any) -> NDArray[Any] | None:
    """View an object's buffer. None if it has none, or holds one number or Python objects."""
    try:
        view = memoryview(obj)
    except TypeError:
        return None
    array = np.asarray(view) if view.ndim else None
    return array if array is not None and ndarrays.holds_bytes(array) else None
