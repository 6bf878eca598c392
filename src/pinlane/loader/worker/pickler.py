"""Pickling a dataset by value, where cloudpickle alone would be wrong or wasteful."""

import functools
import io
import marshal
import mmap
import pickle
import sys
import types
from typing import Any

import cloudpickle
import numpy as np
import torch

from pinlane.arrays import tensors
from pinlane.loader.worker.shared_memory import SMALL_BYTES, SharedArrays, is_shared
from pinlane.system.ranges import Ranges
from pinlane.system.sizes import MIB

_PROTOCOL = 4  # as multiprocessing's; protocol 5 would keep read-only arrays read-only
_COPIED_BYTES = 16 * MIB  # of a memmap, whose file the nodes then do not need
_CACHED: Any = type(functools.cache(len))


def dumps(value: Any, shared: SharedArrays | None = None, ranges: Ranges | None = None) -> bytes:
    ShippingPickler(file := io.BytesIO(), shared, ranges).dump(value)
    return file.getvalue()


class ShippingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends each storage once. torch would send all of it again with each of its views."""

    def __init__(
        self,
        file: io.BytesIO,
        shared: SharedArrays | None,
        ranges: Ranges | None,
        names_files: bool = False,
    ) -> None:
        """Arrays in `ranges` get added to `shared`. With `names_files`, tracebacks name scripts."""
        super().__init__(file, _PROTOCOL)
        self.from_main: dict[str, Any] = {}
        self._shared = shared
        self._ranges = ranges
        self._names_files = names_files

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, io.TextIOWrapper) and obj not in (sys.stdout, sys.stderr):
            raise TypeError("it is an open file")  # in cloudpickle's copy, offsets would differ
        if type(obj) in (np.ndarray, np.memmap) and (reopened := _reopened(obj)):
            return reopened
        if self._shared and self._ranges and is_shared(obj, self._ranges):
            self._shared.add(obj)
            if type(obj) is np.ndarray and obj.nbytes <= SMALL_BYTES:
                return _shared_array, (obj.copy(),)
        if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__":
            name = obj.__qualname__.partition(".")[0]
            if "<" not in obj.__qualname__ and hasattr(sys.modules["__main__"], name):
                self.from_main[name] = getattr(sys.modules["__main__"], name)
        elif (ray := sys.modules.get("ray")) and isinstance(obj, ray.ObjectRef):
            return pickle.loads, (ray.cloudpickle.dumps(obj),)  # only that one adds its owner
        elif type(obj) is _CACHED and (obj.__module__ == "__main__" or "<" in obj.__qualname__):
            return _cached, (obj.__wrapped__, obj.cache_parameters())  # pickle sends only its name
        elif type(obj) is types.CodeType and self._names_files:
            return marshal.loads, (marshal.dumps(obj),)
        elif type(obj) is torch.UntypedStorage and obj.device.type == "cpu":
            data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(obj).numpy()
            data.flags.writeable = False  # or it would count as a shared array of its own
            return _storage, (data, obj.is_shared() and obj.nbytes() <= SMALL_BYTES)
        elif tensors.is_dense(obj) and not (
            obj.requires_grad or obj.is_conj() or obj.is_neg() or vars(obj)
        ):
            place = (obj.storage_offset(), tuple(obj.shape), obj.stride())
            return _view, (obj.untyped_storage(), obj.dtype, *place)
        return super().reducer_override(obj)


def _reopened(array: np.ndarray[Any, Any]) -> Any:
    """If the array lies in a large `np.memmap`, return how a worker maps the same file."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and whole.filename and whole.nbytes > _COPIED_BYTES):
        return None
    if whole.mode != "r":
        raise TypeError("a large memmap is opened again on each node, so it needs mode='r'")
    if whole is array:
        order = "C" if whole.flags.c_contiguous else "F"
        return np.memmap, (whole.filename, whole.dtype, "r", whole.offset, whole.shape, order)
    offset = array.ctypes.data - whole.ctypes.data
    return _part, (type(array), array.shape, array.dtype, whole, offset, array.strides)


def _part(kind: Any, shape: Any, dtype: Any, whole: Any, *place: Any) -> Any:
    return np.ndarray(shape, dtype, whole.ravel("K"), *place).view(kind)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _shared_array(data: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Small arrays stay in shared memory, or with `concurrency` each thread would get a copy."""
    array: Any = np.ndarray(data.shape, data.dtype, mmap.mmap(-1, data.nbytes))
    array[...] = data
    return np.asarray(array)


def _storage(data: np.ndarray[Any, Any], stays_shared: bool) -> torch.UntypedStorage:
    copy = torch.tensor(data)  # which is aligned as torch's are
    return (copy.share_memory_() if stays_shared else copy).untyped_storage()


def _view(storage: torch.UntypedStorage, dtype: torch.dtype, *place: Any) -> torch.Tensor:
    view: torch.Tensor = torch.empty(0, dtype=dtype).set_(storage, *place)
    return view
