"""Tells the sanitizer what torch's operations read, write and copy."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from pinlane.accelerator.fences import fencing
from pinlane.arrays import leaves, ndarrays, tensors
from pinlane.arrays.layout import AddressRange, Extent
from pinlane.sanitizer.reports import module_of
from pinlane.sanitizer.watcher import Sanitizer
from pinlane.system import torch_private
from pinlane.system.mappings import bytes_at
from pinlane.transfers import in_flight, links

# These read a tensor without an operation that a dispatch mode would see.
_READERS = frozenset(
    {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__"}
)
_COPIES = frozenset({"copy_", "_to_copy", "to"})
_SHAPE_ONLY = ("new_", "sym_", "is_", "_has_", "_unsafe_view", "record_stream", "result_type")
_TRANSFER_CODE = ("pinlane.arrays.", "pinlane.pinning.", "pinlane.transfers.")
_MOST_WORK: Any = 100_000  # deciding whether two strided arrays share a byte is NP-hard

_thread = threading.local()


@contextmanager
def watching() -> Iterator[None]:
    """Report the operations of this thread, and every saving of a storage."""
    if getattr(_thread, "watching", False):
        yield
        return
    _thread.watching = True
    # `torch.save` and pickling run no operation, but ask these functions where each storage is.
    tagger = (-sys.maxsize, _before_saving, _claim_no_storage)
    torch_private.storage_taggers.insert(0, tagger)
    try:
        # A compiled function that meets a dispatch mode would stay uncompiled for good.
        with torch.compiler.set_stance("force_eager"), _Functions(), _Operations():
            yield
    finally:
        _thread.watching = False
        torch_private.storage_taggers.remove(tagger)


def _before_saving(storage: torch.UntypedStorage) -> None:
    if (sanitizer := _active()) and sanitizer.copies and storage.device.type == "cpu":
        saved = AddressRange(storage.data_ptr(), storage.nbytes())
        sanitizer.access(saved.overlaps, "torch.save or pickling", write=False)


def _claim_no_storage(storage: Any, location: str) -> None:
    return None


class _Functions(TorchFunctionMode):
    """Sees the methods that read a tensor without an operation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (sanitizer := _active()) and sanitizer.copies and _is_read(name):
            _check(sanitizer, args[:1], f"Tensor.{name}", write=False)
        return func(*args, **(kwargs or {}))


class _Operations(torch_private.TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that checks every torch operation against the copies in flight."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sanitizer = _active()
        if sanitizer is None:
            return func(*args, **kwargs)
        name, names, reads, writes = _effects(func)
        if not (sanitizer.copies or name in _COPIES) or _by_pinlane():
            return func(*args, **kwargs)
        sanitizer.poll()
        sanitizer.report()
        given = dict(zip(names, args, strict=False)) | kwargs
        if name in _COPIES and _crosses(name, given):  # the device does it, in its stream's order
            result = func(*args, **kwargs)
            if given.get("non_blocking"):
                _note_copy(sanitizer, given.get("src", given["self"]), result)
            return result
        _check(sanitizer, [given.get(key) for key in writes], str(func), write=True)
        _check(sanitizer, [given.get(key) for key in reads], str(func), write=False)
        return func(*args, **kwargs)


def _active() -> Sanitizer | None:
    return in_flight.watcher if isinstance(in_flight.watcher, Sanitizer) else None


def _is_read(method: str) -> bool:
    """Whether this call of a tensor's method reads its values."""
    if method == "data_ptr":  # harmless, except that safetensors saves through the address
        return _caller().startswith("safetensors.")
    return method in _READERS and not _by_pinlane()


def _by_pinlane() -> bool:
    """Whether the caller is pinlane's transfer code, which reports its own copies more exactly."""
    return _caller().startswith(_TRANSFER_CODE)


def _caller() -> str:
    """The name of the module that called torch."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and module_of(frame).startswith(("torch.", __name__)):
        frame = frame.f_back
    return "" if frame is None else module_of(frame)


@cache
def _effects(func: Any) -> tuple[str, list[str], list[str], list[str]]:
    """An operation's name, its arguments, and those whose values it reads and writes."""
    if not isinstance(func, torch_private.OpOverload):
        return "", [], [], []
    qualified, _, overload = func.name().partition(".")
    schema = torch_private.op_schema(qualified, overload)
    name = schema.name.partition("::")[2]
    arguments = schema.arguments
    names = [argument.name for argument in arguments]
    if torch.Tag.inplace_view in func.tags:
        return name, names, [], []
    writes = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    if name.startswith(_SHAPE_ONLY) or name.endswith("_like"):
        return name, names, [], [] if name == "record_stream" else writes
    return name, names, [a.name for a in arguments if a.alias_info is None], writes


def _crosses(name: str, given: dict[str, Any]) -> bool:
    """Whether a copy goes between the host and a device."""
    other = given.get("src" if name == "copy_" else "other")
    device = other.device if isinstance(other, torch.Tensor) else given.get("device")
    return device is not None and (device.type == "cpu") != given["self"].is_cpu


def _note_copy(sanitizer: Sanitizer, source: torch.Tensor, target: torch.Tensor) -> None:
    host, other = (source, target) if source.is_cpu else (target, source)
    with torch_private.no_subclass_functions():
        if other.is_meta or not (_has_bytes(host) and _has_bytes(other)):
            return
        link: Any = links.link_from(other)
        # Otherwise torch or the driver goes through a buffer of its own, and is done on return.
        late = host.is_pinned() or (link.hooks.reads_pageable_late and other.is_mps)
        if late and tensors.is_compact(host) and not fencing(link.hooks).is_capturing():
            copy = link.describe(host, other, link.current_stream(), fills_host=host is target)
            same = (host.dtype, host.shape, host.stride()) == (
                other.dtype,
                other.shape,
                other.stride(),
            )
            sanitizer.started_by_torch(copy, exact=same and tensors.is_compact(other))


def _has_bytes(tensor: torch.Tensor) -> bool:
    return bool(tensors.is_strided(tensor) and tensor.numel() and tensor.data_ptr())


def _check(sanitizer: Sanitizer, values: Any, name: str, *, write: bool) -> None:
    with torch_private.no_subclass_functions():
        for tensor in _host_tensors(values):
            sanitizer.access(partial(_touches, tensors.extent(tensor)), name, write=write)


def _host_tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _host_tensors(value)
        elif not isinstance(value, torch.Tensor) or not value.is_cpu or leaves.is_fake(value):
            continue
        elif _has_bytes(value):
            yield value
        elif flatten := getattr(value, "__tensor_flatten__", None):
            yield from _host_tensors([getattr(value, name) for name in flatten()[0]])


def _touches(extent: Extent, host: AddressRange) -> bool:
    """Whether an array shares a byte with `host`. It is exact for strided views too."""
    if not extent.range.overlaps(host):
        return False
    try:
        return bool(np.shares_memory(ndarrays.items(extent), bytes_at(*host), max_work=_MOST_WORK))
    except np.exceptions.TooHardError:
        return False
