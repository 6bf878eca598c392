"""Which kinds of object threads may share, and which have a position that they would fight over."""

import array
import collections
import enum
import functools
import io
import itertools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch

from pinlane.loader.contents.walk import attributes, is_installed

F = TypeVar("F", bound=Callable[..., Any])

CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
CACHED_FUNCTION = type(functools.cache(int))
CALLABLES = (
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType),
    *(functools.partial, CACHED_FUNCTION),
)
WRAPPERS = (types.FunctionType, staticmethod, classmethod, CACHED_FUNCTION)

LMDB_ENVIRONMENT = ("builtins.Environment", "lmdb.cffi.Environment")

_CONSTANT: tuple[Any, ...] = (
    *(type(None), type(...), int, float, complex, str, bytes, range, slice, enum.Enum),
    *(np.generic, np.dtype, np.ufunc, torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(type, types.ModuleType, types.CodeType, types.MappingProxyType, property, BaseException),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GenericAlias, types.UnionType),
    *(weakref.ref, *weakref.ProxyTypes),
)
# Each entry is the beginning of the full name of a class, or of one of its bases.
_FOR_SHARING = (
    # Values
    *("pathlib.", "re.", "datetime.", "decimal.", "fractions.", "uuid.", "zoneinfo.", "typing."),
    *(
        "operator.",
        "itertools.count",
        "builtins.ImagingCore",
        "_struct.",
        "numpy._ArrayFunctionDispatcher",
        "torch.finfo",
        "torch.iinfo",
    ),
    # Made for threads
    *("threading.", "_thread.", "queue.", "_queue.", "asyncio.", "_asyncio.", "concurrent."),
    *("multiprocessing.", "_contextvars.", "logging.", "ctypes.", "_ctypes.", "os._Environ"),
    *("random.SystemRandom", "ssl.SSLContext", "tempfile.TemporaryDirectory", "weakref."),
    # Clients. HDF5 has one lock for all its calls.
    *("requests.sessions.", "urllib3.poolmanager.", "urllib3.connectionpool.", "aiohttp.client."),
    *("aiohttp.connector.", "httpx.Client", "httpx.AsyncClient", "botocore.client.", "grpc."),
    *("boto3.", "google.cloud.", "azure.", "redis.", "pymongo.", "ray.", "obstore.", "h5py."),
    *("fsspec.spec.AbstractFileSystem", *LMDB_ENVIRONMENT, "builtins._Database"),
    # Tables and models that a read does not change
    *("pinlane.loader.shared_list.", "pandas.", "polars.", "scipy.sparse.", "scipy.spatial."),
    *("pyarrow.lib.", "pyarrow._fs.", "datasets.table.", "sentencepiece.", "tiktoken."),
    *("torch.jit.", "torch._ops.", "torch.Script", "numba.", "onnxruntime."),
)
_WITH_POSITION = (
    *("socket.socket", "sqlite3.", "cv2.VideoCapture", "av.container.", "decord."),
    *("builtins.Transaction", "builtins.Cursor", "lmdb.cffi.Transaction", "lmdb.cffi.Cursor"),
    *("builtins.generator", "builtins.async_generator", "builtins.coroutine"),
    *("pyarrow.lib.NativeFile", "pyarrow.lib.RecordBatchReader", "pandas.io."),
    *(
        "aiohttp.client_reqrep.",
        "asyncio.streams.",
        "http.client.HTTPResponse",
        "urllib3.response.",
    ),
    *("fsspec.implementations.http.HTTPStreamFile", "soundfile.SoundFile"),
)
_LOCKS = (
    *("_thread.lock", "_thread.RLock", "threading.Condition", "asyncio.locks.Lock"),
    *("asyncio.locks.Condition", "multiprocessing.synchronize.Lock"),
    "multiprocessing.synchronize.RLock",
)
# A call stores its random draws or its settings on the object, and reads them back.
_KEEP_THEIR_DRAWS = (
    *("monai.transforms.traits.ThreadUnsafe", "albumentations.", "audiomentations.", "imgaug."),
    *("kornia.augmentation.", "transformers.tokenization_utils_tokenizers."),
    "transformers.tokenization_utils_fast.",
)
# These hold a lock, but also a position or a user's transforms.
_NOT_CLIENTS = ("zipfile.", "torch.", "monai.", "pinlane.", "types.", "argparse.", "builtins.dict")
_SAMPLE = 16
_OBJECT_BYTES = 64  # about what a small Python object takes


def remembered(function: F) -> F:
    """Cache a function of a class. Type checkers do not take classes for hashable."""
    return cast(F, functools.lru_cache(4096)(function))


@remembered
def is_named(kind: type, prefixes: tuple[str, ...]) -> bool:
    """Whether the full name of this class, or of a base, begins with one of these."""
    bases = (base for base in kind.__mro__ if base.__name__ not in ("Generic", "Protocol"))
    return any(f"{base.__module__}.{base.__qualname__}".startswith(prefixes) for base in bases)


def is_library(code: Any) -> bool:
    """Whether a class, function or module belongs to Python or to an installed package."""
    if isinstance(code, types.FunctionType):  # `functools.wraps` changes `__module__`
        module = code.__globals__.get("__name__")
    else:
        module = code.__name__ if isinstance(code, types.ModuleType) else code.__module__
    return is_installed(str(module).partition(".")[0])


def is_lock(value: object) -> bool:
    """Whether this lets one thread or task in at a time."""
    return is_named(type(value), _LOCKS)


def has_position(value: object) -> bool:
    """Whether this is a stream or a cursor that pinlane cannot open a second time."""
    return is_named(type(value), _WITH_POSITION)


def is_stream(value: Any) -> bool:
    """Whether this is a file written in Python whose copy would not be a file of its own."""
    if is_named(type(value), ("fsspec.spec.AbstractBufferedFile",)):  # it asks for ranges of bytes
        return not (value.mode == "rb" and value.fs.async_impl)
    is_wrapper = is_named(type(value), ("fsspec.implementations.local.", "tarfile."))
    return issubclass(type(value), io.IOBase) and is_library(type(value)) and not is_wrapper


def keeps_its_draws(value: object) -> bool:
    return is_named(type(value), _KEEP_THEIR_DRAWS)


def is_constant(value: object) -> bool:
    return issubclass(type(value), _CONSTANT) or type(value) is object


def is_for_sharing(value: object) -> bool:
    """Whether this is a value, a client, or a library's object that has a lock of its own."""
    kind = type(value)
    if is_constant(value):
        return True
    if has_position(value) or issubclass(kind, (io.IOBase, torch.utils.data.Dataset)):
        return False
    if is_named(kind, _FOR_SHARING):
        return True
    if kind in CONTAINERS or not is_library(kind) or is_named(kind, _NOT_CLIENTS):
        return False
    return not callable(value) and any(map(is_lock, attributes(value).values()))


def length_of(container: Any) -> int:
    kind: Any = next(base for base in CONTAINERS if issubclass(type(container), base))
    return int(kind.__len__(container))


def items_of(container: Any) -> list[Any]:
    """Return a container's items, or a dict's values, without running a subclass's code."""
    kind: Any = next(base for base in CONTAINERS if issubclass(type(container), base))
    return list(dict.values(container) if kind is dict else kind.__iter__(container))


def data_bytes(
    value: Any, is_passive: Callable[[Any], bool] = lambda record: True, depth: int = 0
) -> int | None:
    """Estimate the size of records, numbers and arrays. None if it holds anything else.

    `is_passive` says whether an instance that holds only such data counts as a record.
    """
    kind = type(value)
    if issubclass(kind, np.ndarray) and value.dtype == object:
        return _items_bytes(value.flat, value.size, is_passive, depth)
    if issubclass(kind, np.ndarray | torch.Tensor):
        return _OBJECT_BYTES + int(value.nbytes if not getattr(value, "is_sparse", 0) else 0)
    if kind in (bytes, bytearray, str):
        return _OBJECT_BYTES + len(value)
    if is_for_sharing(value) or issubclass(kind, array.array) or depth > 6:
        return _OBJECT_BYTES
    if is_loaded_image(value):
        return _OBJECT_BYTES + 4 * int(value.width * value.height)
    if issubclass(kind, dict):
        return _items_bytes(dict.values(value), dict.__len__(value), is_passive, depth)
    if base := next((base for base in CONTAINERS if issubclass(kind, base)), None):
        return _items_bytes(base.__iter__(value), base.__len__(value), is_passive, depth)
    acts = callable(value) or has_position(value) or issubclass(kind, torch.utils.data.Dataset)
    if (
        acts
        or issubclass(kind, io.IOBase)
        or builtin_base(kind) not in (object, types.SimpleNamespace)
    ):
        return None
    if not is_passive(value):
        return None
    held = attributes(value)
    return _items_bytes(held.values(), len(held), is_passive, depth)


def _items_bytes(
    items: Any, length: int, is_passive: Callable[[Any], bool], depth: int
) -> int | None:
    """Judge by the first few items, and by one of each type among the first few thousand."""
    head = list(itertools.islice(items, 4096 >> 3 * min(depth, 2)))
    chosen = head
    if len(head) > _SAMPLE:
        chosen = head[: _SAMPLE >> min(depth, 2)] + list(
            dict(zip(map(type, head), head, strict=True)).values()
        )
    total = 0
    for item in chosen:
        if (size := data_bytes(item, is_passive, depth + 1)) is None:
            return None
        total += size
    return _OBJECT_BYTES + total * length // max(len(chosen), 1)


def is_loaded_image(value: object) -> bool:
    """Whether this is a Pillow image that needs its file no more."""
    return is_named(type(value), ("PIL.Image.Image",)) and attributes(value).get("fp") is None


@remembered
def builtin_base(kind: type) -> Any:
    """Return the nearest base that is written in C and keeps state of its own, or `object`."""
    pointer = sys.maxsize.bit_length() // 8 + 1
    for base in kind.__mro__[:-1]:
        members = vars(base).values()
        if "__slots__" in vars(base) or (
            base.__module__ == "_io" and base.__name__.endswith("IOBase")
        ):
            continue
        # A class that is written in Python adds at most a dict and a list of weak references.
        parent: Any = base.__base__
        added = base.__basicsize__ - parent.__basicsize__
        added -= pointer * (base.__weakrefoffset__ > 0 and not parent.__weakrefoffset__)
        added -= pointer * (base.__dictoffset__ > 0 and not parent.__dictoffset__)
        if added > 0 or any(
            type(member) is types.BuiltinFunctionType and member.__name__ == "__new__"
            for member in members
        ):
            return base
    return object
